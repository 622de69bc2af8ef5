"""The README's commands as they are written, with tiny models in place of those that it names."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

import halu
from halu.cli import main
from tests import servers, tiny
from tests.labels.test_object_finder import save_detector
from tests.test_docs import ROOT, blocks

_, RESEARCHER, ENGINEER, ANALYST = blocks("README.md", "sh")


@pytest.fixture
def follow(tmp_path, monkeypatch, capsys):
    """Run a block's commands, all but the server, and return what the last one printed."""
    monkeypatch.chdir(tmp_path)

    def follow(block, *settings):
        monkeypatch.setenv("HALU_SET", shlex.join([*settings, "trials=0", "resources.max_workers=1"]))
        for line in block.splitlines():
            command, _, file = line.partition(" > ")
            if (arguments := shlex.split(command, comments=True)[1:])[0] != "serve":
                assert main(arguments) == 0, capsys.readouterr().err
                (tmp_path / (file or "printed")).write_text(capsys.readouterr().out)
        return (tmp_path / "printed").read_text()

    return follow


def small(checkpoint):
    return f"model={checkpoint('llava')}", "max_new_tokens=8", "taps.layers=[4]", "sweep.halp.settings.epochs=1"


def test_a_researcher_takes_tables_and_figures_away(follow, checkpoint, photos, tmp_path):
    (tmp_path / "mine.py").write_text(blocks("docs/architecture.md", "python")[0])
    follow(RESEARCHER, *small(checkpoint), f"data.path={photos}")
    tables = (tmp_path / "tables.tex").read_text()
    assert r"mean\_difference (before)" in tables and tables.count(r"\begin{tabular}") == 5
    assert {file.suffix for file in (tmp_path / "figures").iterdir()} == {".svg", ".pdf"}


def test_an_engineer_gets_a_guard_from_bare_photos(follow, checkpoint, photos, tmp_path):
    shutil.copytree(photos.parent, tmp_path / "photos", ignore=shutil.ignore_patterns("*.jsonl"))
    shutil.copy(photos.parent / "0.png", tmp_path / "photo.jpg")
    save_detector(tmp_path / "finder", tiny.OBJECTS[:5])
    (tmp_path / "words.txt").write_text("\n".join(tiny.OBJECTS[:5]))
    labels = "labels={object_detector: finder, object_threshold: 0.99, vocabulary: words.txt}"
    printed = follow(ENGINEER, *small(checkpoint), labels)
    assert "photo.jpg" in printed and "risk" in printed
    assert "model-labelled" in json.loads((tmp_path / "detector/detector.json").read_text())["labels"]


def test_a_spreadsheet_gives_a_leaderboard_after_ctrl_c(follow, checkpoint, tmp_path):
    answers = [tiny.sentence(i, 20) for i in range(140)]
    lines = [f"{tiny.sentence(i, 5)};{text};{'Yes' if 'dog' in text else 'No'}" for i, text in enumerate(answers)]
    (tmp_path / "log.csv").write_text("\r\n".join(["\ufeffSupport log;;", "Question;Output;Hallucinated", *lines]))
    (tmp_path / "log.yaml").write_text(blocks("README.md", "yaml")[0])
    settings = [f"model={checkpoint('llama')}", "detectors=halp,linear", "taps.layers=[2,4]"]
    settings.append("sweep.halp.settings.epochs=2")
    command = [servers.BIN / "halu", "run", "log.yaml", *settings]
    first = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal)
    servers.wait_for(lambda: list(tmp_path.glob("halu-store/sweeps/*/trials/*.json")) or first.poll())
    family = servers.family(first)
    os.killpg(first.pid, signal.SIGINT)
    said = first.communicate()[1]
    assert first.returncode == 130 and "The same command goes on" in said and "Traceback" not in said
    servers.wait_for(lambda: not any(map(is_alive, family)), seconds=30)
    kept = {file: file.stat().st_mtime_ns for file in tmp_path.glob("halu-store/**/*.parquet")}
    assert "linear" in follow(ANALYST, *settings) and len(halu.results("log")) == 5
    assert all(file.stat().st_mtime_ns == stamp for file, stamp in kept.items())


def as_in_a_terminal():
    """Ctrl-C goes to a whole process group. Tests that run as a background job inherit it as ignored."""
    os.setsid()
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_the_wheel_brings_its_presets_spaces_and_templates(checkpoint, photos, tmp_path):
    subprocess.check_call([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), site := tmp_path / "site", "zip")
    command = [sys.executable, "-m", "halu", "run", "coco", *small(checkpoint), f"data.path={photos}", "--dry-run"]
    printed = subprocess.check_output(command, cwd=site, text=True)
    assert "trials: 34" in printed and (site / "halu/report/templates/page.html").is_file()
    assert (site / "halu/tune_spaces/halp.yaml").is_file()
