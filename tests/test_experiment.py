import pytest

from halu.config.experiment import PRESETS, load_experiment
from halu.config.experiment_file import read_settings
from halu.errors import HaluError


def saved(tmp_path, text):
    (tmp_path / "my-run.yaml").write_text(text)
    return tmp_path / "my-run.yaml"


@pytest.mark.parametrize("preset", sorted(file.stem for file in PRESETS.glob("*.yaml")))
def test_every_preset_loads_under_its_name(preset):
    assert load_experiment(preset).name == preset


def test_paths_are_relative_to_the_file_and_changes_to_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "weights").mkdir()
    file = saved(
        tmp_path,
        "model: weights\ndata: photos/images.jsonl\nsweep: {halp: {settings: {learning_rate: 1e-4}}}",
    )
    monkeypatch.chdir("/")
    experiment = load_experiment(file, ["labels.vocabulary=words.txt", "data.limit=5", "prompt=Say: {x} #1"])
    assert (experiment.name, experiment.model[0].name) == ("my-run", str(tmp_path / "weights"))
    assert (experiment.data[0].path, experiment.data[0].limit) == (str(tmp_path / "photos/images.jsonl"), 5)
    assert (experiment.labels.vocabulary, experiment.prompt) == ("/words.txt", "Say: {x} #1")
    assert experiment.sweep["halp"].settings == {"learning_rate": 0.0001}


def test_a_label_rule_in_a_file_is_found_like_a_detector(tmp_path, monkeypatch):
    file = saved(tmp_path, "model: m\ndata: t.csv\nlabels: {rule: mine.py:Rule}\ndetectors: [mine.py:Probe]")
    monkeypatch.chdir("/")
    settings = read_settings(str(file))
    assert settings["labels"] == {"rule": f"{tmp_path}/mine.py:Rule"}
    assert settings["detectors"] == [f"{tmp_path}/mine.py:Probe"]
    assert load_experiment(file, ["labels.rule=match"]).labels.rule == "match"


def test_changes_reach_every_entry_of_a_list_or_one(monkeypatch):
    monkeypatch.setenv("HALU_EXPERIMENT", "ssp-paper")
    monkeypatch.setenv("HALU_SET", "resources.max_workers=8 seed=1")
    experiment = load_experiment(None, ["data.limit=7", "data.1.path=/t.csv", "seed=2", "detectors=halp,ssp"])
    assert [data.limit for data in experiment.data] == [7] * 4
    assert [data.source for data in experiment.data[:2]] == ["truthfulqa", None]
    assert (experiment.resources.max_workers, experiment.seed, experiment.detectors) == (
        8,
        2,
        ["halp", "ssp"],
    )


def test_seeds_take_the_place_of_seed_until_a_change_names_one_seed(tmp_path):
    file = saved(tmp_path, "model: m\ndata: t.csv\nseed: 7\nseeds: [2, 0]")
    assert load_experiment(file).all_seeds == load_experiment(file, ["data.seed=1"]).all_seeds == [2, 0]
    assert load_experiment(file, ["seed=5"]).all_seeds == [5]
    assert load_experiment(file, ["seeds=null"]).all_seeds == [7]


def test_columns_are_set_by_the_name_as_typed(tmp_path):
    file = saved(tmp_path, "model: m\ndata: {path: t.csv, columns: {id: 2024}}")
    changes = ["data.columns.output=no", "data.0.columns.hallucinated=Bad: y/n", "data.columns.context=null"]
    columns = load_experiment(file, changes).data[0].columns
    assert columns == {"id": "2024", "output": "no", "hallucinated": "Bad: y/n", "context": None}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("max_new_token=3", "unknown key max_new_token. Did you mean max_new_tokens?"),
        ("data.limt=3", "unknown key data.limt. Did you mean data.limit?"),
        ("limit=3", "Did you mean data.limit?"),
        ("sweep.halp.trails=3", "Did you mean sweep.halp.trials?"),
        ("data.limit=many", "data.limit: Input should be a valid integer"),
        ("task=captions", "task: Input should be 'caption', 'qa' or 'vqa'"),
        ("name=../x", "name: String should match"),
        ("split.test=2", "between 0 and 1"),
        ("seed", "KEY=VALUE"),
        ("seeds=[1, 2, 1]", "hold one twice"),
        ("seeds=[]", "seeds: List should have at least 1 item"),
        ("seeds=[0, -1]", "seeds: Input should be greater than or equal to 0"),
        ("seeds=3", "seeds: Input should be a valid list"),
    ],
)
def test_a_bad_setting_is_named(change, message):
    with pytest.raises(HaluError) as error:
        load_experiment("demo", [change])
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modle: x\ndata: y", "Did you mean model?"),
        ("model: x", "data is missing"),
        ("model: x\nmodel: y", "given twice"),
        ("model: [", "not valid YAML"),
        ("- a list", "keys and values"),
        ("#" * 2_000_000, "limit of 1 MiB"),
    ],
    ids=lambda text: text[:12],
)
def test_a_bad_file_is_refused_by_its_cause(tmp_path, text, message):
    with pytest.raises(HaluError) as error:
        load_experiment(saved(tmp_path, text))
    assert message in str(error.value)
