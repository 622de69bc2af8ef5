"""Runs of several seeds, on the outputs and states that `caption_run` has collected."""

import io
import json
import re
import shutil

import pandas as pd
import pytest

import halu
from halu.cli import main
from halu.store.runs import read_run
from halu.store.store import Store
from tests.report.test_page import words


@pytest.fixture(scope="module")
def seeded(caption_run, tmp_path_factory):
    """The experiment without its seeds, its store, and its results. Seed 0 is the one that the store already has."""
    store = shutil.copytree(caption_run[1], tmp_path_factory.mktemp("seeds") / "store")
    data = [{"path": caption_run[0]["data"], "name": name} for name in ("photos", "again")]
    experiment = caption_run[0] | {"data": data, "transfer": True, "detectors": ["objects"], "sweep": {}}
    return experiment, store, halu.run(experiment, store, name="seeded", seeds=[1, 0])


@pytest.fixture
def printed(capsysbinary):
    def run(*arguments):
        capsysbinary.readouterr()
        assert not main([str(argument) for argument in arguments])
        return capsysbinary.readouterr().out

    return run


def test_a_seed_has_the_rows_and_the_sweeps_of_a_run_with_it_alone(caption_run, seeded, tmp_path):
    experiment, store, results = seeded
    now, before = ({file.name for file in each.glob("artifacts/**/*.parquet")} for each in (store, caption_run[1]))
    assert now == before != set()
    files = set((store / "sweeps").rglob("*"))
    for seed in (0, 1):
        alone = halu.run(experiment, store, name=f"alone-{seed}", seed=seed)
        own = results[results.seed == seed].reset_index(drop=True)
        pd.testing.assert_frame_equal(own[alone.columns], alone, check_dtype=False)
        assert halu.table("seeded", store)["split" if seed else "split_seed_0"].equals(
            halu.table(f"alone-{seed}", store).split
        )
    assert set((store / "sweeps").rglob("*")) == files
    record = json.loads((store / "runs/alone-1/run.json").read_text())
    keys = {*record, *record["sweeps"][0], *record["results"][0]}
    assert not keys & {"seed", "mean_results", "mean_grid"} and "seeds" not in record["experiment"]

    choice = {"store": store, "data": "photos", "detector": "objects"}
    exported = halu.export("seeded", tmp_path / "first", **choice)
    assert exported == halu.export("alone-1", tmp_path / "alone", **choice) | {"seed": 1}
    for file in (tmp_path / "alone").iterdir():
        assert file.read_bytes() == (tmp_path / "first" / file.name).read_bytes()


def test_every_table_and_the_report_give_the_mean_and_the_spread(seeded, printed):
    _, store, results = seeded
    keys = ["data", "trained_on", "detector", "when"]
    means = results[results.seed.isna()].set_index(keys).sort_index()
    expected = results.dropna(subset="seed").groupby(keys).auroc.agg(auroc="mean", auroc_sd="std")
    pd.testing.assert_frame_equal(means[["auroc", "auroc_sd"]], expected)
    mean = means.loc["photos", "photos", "objects", "after"]
    figure = f"{mean.auroc:.3f} ± {mean.auroc_sd:.3f} [{mean.auroc_low:.3f}, {mean.auroc_high:.3f}]"

    command = ("results", "seeded", "--store", store)
    assert figure in printed(*command).decode() and figure in printed(*command, "--paper").decode()
    latex = printed(*command, "--format", "latex").decode()
    assert figure.replace("±", r"$\pm$") in latex and latex.count(r"\begin{tabular}") == 2
    assert all(line.isascii() or line.startswith("%") for line in latex.splitlines())
    assert {row["seed"] for row in json.loads(printed(*command, "--format", "json"))} == {None, 0, 1}
    assert len(pd.read_parquet(io.BytesIO(printed(*command, "--format", "parquet")))) == len(results)
    assert {row["seed"] for row in json.loads(printed(*command, "--trials", "--format", "json"))} == {0, 1}
    report = words((store / "runs/seeded/report.html").read_text("utf-8"))
    assert all(text in report for text in (figure, "Seed 0", "Seed 1", "Leaderboard of seed 1", "Mean of 2 seeds"))


@pytest.mark.slow
def test_a_three_seed_ssp_grid_gives_a_latex_table_with_one_command(caption_run, tmp_path, printed):
    store = shutil.copytree(caption_run[1], tmp_path / "store")
    ssp = {"space": {"layer": [2], "mu": [0, 1]}, "settings": {"max_steps": 2}}
    (file := tmp_path / "e.yaml").write_text(json.dumps(caption_run[0] | {"detectors": ["ssp"], "sweep": {"ssp": ssp}}))
    command = ("run", file, "seeds=[0,1,2]", "sweep.ssp.search=grid", "--store", store, "--format", "latex")
    assert b"for each of 3 seeds" in printed(*command, "--dry-run")
    means, seeds, _ = printed(*command).decode().split(r"\end{tabular}")
    assert re.search(r" ssp .* 0\.\d{3} \$\\pm\$ 0\.\d{3} \[", means) and seeds.count(" ssp ") == 3
    assert list(halu.results("captions", store).query("detector == 'ssp'").capped_at_steps) == [2] * 4
    assert "trials capped at 2 steps" in (store / "runs/captions/report.html").read_text("utf-8")
    assert (
        len({sweep.folder for sweep in read_run(Store.open(store), "captions").sweeps if sweep.detector == "ssp"}) == 3
    )
