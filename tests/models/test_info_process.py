"""These tests read a model's info in a child process."""

import subprocess
import sys
from dataclasses import asdict

from halu.models.config import ModelConfig
from halu.models.info import read_model_info


def test_model_info_read_in_a_child_is_the_same_and_so_are_its_errors(checkpoint, tmp_path):
    script = """
import dataclasses, sys
from halu.errors import HaluError
from halu.models.config import ModelConfig
from halu.models.info_process import read_model_info_during

for processor in ({}, {"tiles": 2}):
    try:
        info = read_model_info_during(ModelConfig(sys.argv[1], processor=processor), lambda: print("now"))
        print(dataclasses.asdict(info))
    except HaluError as error:
        print(error)
print("torch" in sys.modules)
"""
    # A user's folder may hold anything.
    (tmp_path / "transformers.py").write_text("raise SystemExit(3)")
    command = [sys.executable, "-P", "-c", script, checkpoint("llava")]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).splitlines() == [
        "now",
        str(asdict(read_model_info(ModelConfig(checkpoint("llava"))))),
        "now",
        "model.processor.tiles is not a setting of LlavaProcessor. Correct or remove it.",
        "False",
    ]
