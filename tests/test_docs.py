"""The manual's examples, taken from its pages."""

import re
import shlex
from pathlib import Path

import pytest

import halu
from halu.cli import _parser
from halu.config.experiment import load_experiment
from halu.detectors.registry import find
from halu.store.rows import HeldColumns, Rows

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_parse(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        if line.startswith("halu "):
            _, command, *arguments = shlex.split(line.partition(" > ")[0], comments=True)
            assert _parser()[1][command].parse_intermixed_args(arguments).command


def test_the_experiment_file_loads(tmp_path):
    (tmp_path / "e.yaml").write_text(blocks("docs/experiments.md", "yaml")[0])
    assert load_experiment(tmp_path / "e.yaml").data[0].limit == 500


def test_the_example_detector_learns(tmp_path):
    (tmp_path / "mine.py").write_text(blocks("docs/architecture.md", "python")[0])
    rows = Rows(HeldColumns([{"id": str(i), "query_1": [i, 0], "hallucinated": i > 1} for i in range(4)]), "0123")
    assert list(find(f"{tmp_path}/mine.py:MeanDifference")(None).fit(rows, rows)) == [0, 2, 4, 6]


def test_the_deploying_example_runs(caption_run, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    halu.export("captions", "detector", caption_run[1])
    for name in ("photo.jpg", "other.jpg"):
        (tmp_path / name).write_bytes((photos.parent / "0.png").read_bytes())
    exec(blocks("docs/deploying.md", "python")[0], names := {})
    assert 0 < names["guard"].score("photo.jpg")[0]["risk"] < 1
