"""Each stated limit refuses by name, in a process with a cap on its memory and its CPU time."""

import gzip
import io
import json
import resource
import struct
import sys
import zlib

import pytest
from PIL import Image

import halu
from tests import servers, tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the memory cap")

FEW_THREADS = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
}


@pytest.fixture
def capped(tmp_path, monkeypatch):
    for name, value in FEW_THREADS.items():
        monkeypatch.setenv(name, value)

    def run(*arguments, gigabytes, seconds):
        def cap():
            resource.setrlimit(resource.RLIMIT_DATA, (gigabytes << 30,) * 2)
            resource.setrlimit(resource.RLIMIT_CPU, (seconds,) * 2)

        done = servers.halu(*arguments, preexec_fn=cap, cwd=tmp_path)
        assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
        return done

    return run


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 12))
FILES = {
    "deep.yaml": (lambda: b"a: " + b"[" * 500_000, "limit of 16 levels"),
    "aliases.yaml": (ALIASES.encode, "20,000 values"),
    "cell.csv": (lambda: b"caption,objects\n" + b"dog " * 5_000_000 + b",dog", "row 2: field larger than field limit"),
    "cell.jsonl": (
        lambda: b'{"objects": [], "caption": "' + b"a" * 20_000_000 + b'"}',
        "limit of 1,000,000 characters",
    ),
    "deep.json": (lambda: b"[" * 5_000_000, "line 1: not valid JSON"),
    "endless.csv.gz": (lambda: gzip.compress(bytes(64 << 20)) * 200, "past the limit of 1,073,741,824 bytes"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_past_a_limit(capped, tmp_path, name):
    content, cause = FILES[name]
    (tmp_path / name).write_bytes(content())
    command = "run" if name.endswith(".yaml") else "chair"
    assert cause in capped(command, name, gigabytes=3 if name.endswith(".gz") else 1, seconds=30).stderr


def png_that_claims(side):
    Image.new("1", (8, 8)).save(file := io.BytesIO(), "PNG")
    content = file.getvalue()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


def test_a_picture_or_a_text_past_a_limit_fails_alone(capped, caption_run, tmp_path):
    halu.export("captions", tmp_path / "detector", caption_run[1], "linear")
    (tmp_path / "huge.png").write_bytes(png_that_claims(100_000))
    (tmp_path / "fine.png").write_bytes(tiny.picture(0))
    rows = [
        {"image": "huge.png"},
        {"id": "long", "image": "fine.png", "output": "dog " * 200_000},
        {"image": "fine.png"},
    ]
    (tmp_path / "table.json").write_text(json.dumps(rows))
    done = capped("score", "detector", "table.json", "--format", "json", gigabytes=3, seconds=90)
    huge, long, fine = json.loads(done.stdout)
    assert "250,000,000 pixels" in huge["error"] and "past the model's context of 512" in long["error"]
    assert 0 < fine["risk"] < 1
