"""Reading a model's shape in a child process, so that a driver neither waits for torch nor holds its 700 MB."""

import contextlib
import gc
import os
import pickle
import subprocess
import sys
from collections.abc import Callable

from halu.errors import HaluError
from halu.models.config import ModelConfig
from halu.models.info import ModelInfo, read_model_info


def read_model_info_during(config: ModelConfig, meanwhile: Callable[[], object]) -> ModelInfo:
    """`meanwhile` runs while the child works. A process that has torch already needs neither."""
    if "torch" in sys.modules:
        return read_model_info(config)
    command = [sys.executable, "-P", "-m", __name__, pickle.dumps(config).hex()]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    # A session of its own leaves Ctrl-C to this process.
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, start_new_session=True) as child:
        try:
            meanwhile()
            output, _ = child.communicate()
        finally:
            child.kill()
    if child.returncode:
        raise HaluError(f"reading the shape of {config.name} ended with status {child.returncode}")
    if isinstance(found := pickle.loads(output), HaluError):
        raise found
    return found


if __name__ == "__main__":
    gc.disable()
    answer: ModelInfo | HaluError
    with contextlib.redirect_stdout(sys.stderr):
        try:
            answer = read_model_info(pickle.loads(bytes.fromhex(sys.argv[1])))
        except HaluError as error:
            answer = error
    os.write(sys.stdout.fileno(), pickle.dumps(answer))
    # Taking torch down in order costs a second.
    os._exit(0)
