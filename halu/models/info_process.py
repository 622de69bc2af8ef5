"""This module reads a model's info in a child process, so the driver neither waits for torch nor holds its memory."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import asdict

from halu.errors import HaluError
from halu.models.config import ModelConfig
from halu.models.info import ModelInfo, read_model_info


def read_model_info_during(config: ModelConfig, meanwhile: Callable[[], object]) -> ModelInfo:
    """Return the model's sizes, and call `meanwhile` while a child process reads them.

    A process that has already imported torch reads them itself.
    """
    if "torch" in sys.modules:
        return read_model_info(config)
    command = [sys.executable, "-P", "-m", __name__, json.dumps(asdict(config))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    # The child gets its own process group, so that Ctrl-C reaches only this process.
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, start_new_session=True) as child:
        try:
            meanwhile()
            output, _ = child.communicate()
        finally:
            child.kill()
    if child.returncode:
        raise HaluError(
            f"The process that reads the sizes of {config.name} ended with status {child.returncode}. "
            "Its own messages, if any, are above. If there are none, check that the machine has memory free."
        )
    if "error" in (answer := json.loads(output)):
        raise HaluError(answer["error"])
    return ModelInfo(**answer)


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        try:
            answer = asdict(read_model_info(ModelConfig(**json.loads(sys.argv[1]))))
        except HaluError as error:
            answer = {"error": str(error)}
    print(json.dumps(answer))
