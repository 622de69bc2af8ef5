"""Training through the model on Ray Train. A worker that restarts resumes from the checkpoint in the store."""

import contextlib
import io
import os
import signal
import uuid
from collections.abc import Iterator
from typing import Any

from halu.cluster.logs import capture_logger, captured_stdout
from halu.cluster.outcomes import outcome_of
from halu.cluster.runtime import connect, worker_errors
from halu.cluster.training_plan import TrainingPlan
from halu.cluster.tunable import Tunable
from halu.detectors.base import Settings
from halu.errors import HaluError
from halu.store.files import Location
from halu.store.records import encode_record, fingerprint, read_record

RETRIES = 3


def train_on_ray(sweep: Tunable, settings: Settings, plan: TrainingPlan, final: bool) -> dict[str, Any]:
    """Train, and return the trial's outcome. A `final` fit also stores the sweep's finalist."""
    connect()
    from ray.train import RunConfig, ScalingConfig, WorkerGroupError
    from ray.train.torch import TorchTrainer

    # The optimiser's state is in one part per worker, so it resumes on the same number only.
    folder = sweep.folder.shared / "training" / f"{fingerprint(settings)}-{plan.pool.workers}"
    request = {"CPU": plan.pool.cpus, "GPU": plan.pool.gpus}
    if group := os.environ.get("HALU_TRAIN_RESOURCE"):
        request[group] = 1
    scaling = ScalingConfig(num_workers=plan.pool.workers, use_gpu=bool(plan.pool.gpus), resources_per_worker=request)
    job = {"job": (sweep, settings, plan, folder, final)}
    capture_logger("ray.train")
    # An error on any rank makes Ray Train end them all. Its own retries cannot tell which errors are worth one.
    for retries_left in reversed(range(RETRIES + 1)):
        run = RunConfig(name=uuid.uuid4().hex[:8], storage_path=folder.path, storage_filesystem=folder.filesystem)
        try:
            with captured_stdout(), worker_errors(), _own_interrupts():
                TorchTrainer(_work, train_loop_config=job, scaling_config=scaling, run_config=run).fit()
            break
        except WorkerGroupError as failure:
            for error in failure.worker_failures.values():
                if isinstance(error, HaluError):
                    raise HaluError(str(error)) from None
            if not retries_left:
                raise
    return read_record(folder / "outcome.json") or {}


@contextlib.contextmanager
def _own_interrupts() -> Iterator[None]:
    """Make Ctrl-C raise KeyboardInterrupt, where Ray Train would keep its handler and exit with status 0."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit:
        raise KeyboardInterrupt from None
    finally:
        if signal.getsignal(signal.SIGINT) is not handler:
            signal.signal(signal.SIGINT, handler)


def _work(config: dict[str, Any]) -> None:
    """Run `_train` on one Ray Train worker, from the config that Ray passes."""
    _train(*config["job"])


def _train(sweep: Tunable, settings: Settings, plan: TrainingPlan, folder: Location, final: bool) -> None:
    """Train on this rank, checkpoint at each validation check, and for a `final` fit store the finalist."""
    import torch

    from halu.cluster.zero import load_training_context
    from halu.training.context import TrainingContext

    torch.set_num_threads(plan.pool.cpus)
    detector = sweep.make(settings)
    setup, depth = sweep.setup, detector.depth
    if plan.zero:
        detector.training = load_training_context(setup, depth, plan)
    else:
        detector.training = TrainingContext.load(setup.model, setup.prompting, depth, plan.cache_gb)
    strategy, file = detector.training.strategy, folder / "checkpoint.pt"
    # One rank reads it, so that all resume from the same one.
    saved = strategy.gather(file.read() if strategy.rank == 0 and file.is_file() else None)[0]
    resume = saved and torch.load(io.BytesIO(saved), map_location="cpu", weights_only=True)
    for progress in detector.train(sweep.rows("train"), sweep.rows("validation"), resume):
        checkpoint = detector.checkpoint(progress)
        if strategy.rank == 0:
            torch.save(checkpoint, content := io.BytesIO())
            file.write(content.getvalue())
    outcome = outcome_of(detector, progress) | {"resumed_at": resume["progress"]["steps"] if resume else None}
    if final:
        if outcome["auroc"] is None:
            raise HaluError(f"The final fit of {sweep.title} {outcome['state']}. Try a lower learning_rate.")
        sweep.finalise(detector, detector.adopt(progress), strategy.size, save=strategy.rank == 0)
    if strategy.rank == 0:
        (folder / "outcome.json").write(encode_record(outcome))
