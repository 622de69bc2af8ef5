import errno
import subprocess
import sys
from pathlib import Path

import pytest

import halu
from halu.cli import main
from halu.progress import bar
from halu.store.run_record import RunRecord
from halu.store.runs import write_run
from halu.store.store import Store


@pytest.mark.parametrize("options", [[], ["--trials"], ["--grid"], ["--paper"], ["--format", "json"]])
@pytest.mark.parametrize(
    ("state", "cause"), [("collecting", "failed"), ("sweeping", "failed"), ("collected", "only collected")]
)
def test_results_of_a_run_without_any_is_an_error(tmp_path, capsys, state, cause, options):
    run = RunRecord("mine", state, halu.__version__, {})
    write_run(Store.open(tmp_path, write=True), run)
    assert main(["results", "mine", "--store", str(tmp_path), *options]) == 1
    out, err = capsys.readouterr()
    assert not out and cause in err and "`halu run`" in err
    with pytest.raises(halu.HaluError) as error:
        halu.results("mine", tmp_path, trials="--trials" in options, grid="--grid" in options)
    assert err == f"halu: {error.value}\n"


def test_help_and_results_import_no_heavy_library():
    code = """
import sys
from halu.cli import _parser, main
_parser()[0].format_help()
assert not {"numpy", "pyarrow", "yaml"} & set(sys.modules)
assert main(["results", "tiny", "--store", sys.argv[1]]) == 0
import halu.evaluation.calibration, halu.evaluation.metrics
assert not {"sklearn", "optuna", "torch", "ray"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code, Path(__file__).parent / "stored/format-1/store"], check=True)


def test_a_bar_without_a_total_shows_a_count_and_no_percentage(capsys):
    with bar("score", None) as progress:
        progress.update(3)
    err = capsys.readouterr().err
    assert "score: 3 rows" in err and "%" not in err and "?" not in err


def test_an_os_error_is_a_message(tmp_path, capsys, monkeypatch):
    def refuse(store):
        raise OSError(errno.EROFS, "Read-only file system", str(tmp_path / "sweeps"))

    Store.open(tmp_path, write=True)
    monkeypatch.setattr("halu.store.upkeep.unused", refuse)
    assert main(["gc", "--delete", "--store", str(tmp_path)]) == 1
    assert f"halu: cannot use {tmp_path / 'sweeps'}: Read-only file system." in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_under_standard_output_is_one_message(tmp_path):
    Store.open(tmp_path, write=True)
    command = [sys.executable, "-m", "halu", "ls", "--store", tmp_path, "--format", "json"]
    with Path("/dev/full").open("wb") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    [message] = done.stderr.splitlines()
    assert done.returncode == 1 and message.startswith("halu: ") and "No space left on device" in message
