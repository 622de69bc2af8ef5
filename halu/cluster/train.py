"""This module trains through the model on Ray Train, which is told the metrics and a checkpoint at each check.

Each attempt is a Ray Train run of its own, and resumes from the furthest checkpoint of any other. Attempts do not share
a run, because a kill can leave Ray's list of its checkpoints half written, and two jobs would delete each other's.
"""

import contextlib
import io
import os
import re
import signal
import uuid
from collections.abc import Iterator
from typing import Any

from halu.cluster.logs import capture_logger, captured_stdout
from halu.cluster.outcomes import checks_of, outcome_of
from halu.cluster.runtime import connect, worker_errors
from halu.cluster.training_plan import TrainingPlan
from halu.cluster.tunable import Tunable
from halu.detectors.base import Settings
from halu.errors import HaluError
from halu.store.files import Location
from halu.store.records import encode_record, fingerprint, read_record

RETRIES = 3
CHECKPOINT_FILE = re.compile(r"[^/]+/checkpoint_(\d+)/checkpoint\.pt")


def train_on_ray(sweep: Tunable, settings: Settings, plan: TrainingPlan, final: bool) -> dict[str, Any]:
    """Train, and return the trial's outcome. A `final` fit also stores the sweep's finalist."""
    connect()
    from ray.train import CheckpointConfig, RunConfig, ScalingConfig, TrainingFailedError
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
        run = RunConfig(
            name=_new_run_name(),
            storage_path=folder.path,
            storage_filesystem=folder.filesystem,
            checkpoint_config=CheckpointConfig(num_to_keep=1),
        )
        try:
            with captured_stdout(), worker_errors(), _own_interrupts():
                TorchTrainer(_work, train_loop_config=job, scaling_config=scaling, run_config=run).fit()
            break
        except TrainingFailedError as failure:
            for error in getattr(failure, "worker_failures", {}).values():
                if isinstance(error, HaluError):
                    raise HaluError(str(error)) from None
            if not retries_left:
                raise
    return read_record(folder / "outcome.json") or {}


def _new_run_name() -> str:
    """Return a name for one attempt's Ray Train run, which no other attempt or job has."""
    return f"run-{uuid.uuid4().hex[:8]}"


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
    """Train on this rank, report at each validation check, and for a `final` fit store the finalist."""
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
    strategy = detector.training.strategy
    # One rank reads it, so that all resume from the same one.
    saved = strategy.gather(_read_furthest_checkpoint(folder) if strategy.rank == 0 else None)[0]
    resume = saved and torch.load(io.BytesIO(saved), map_location="cpu", weights_only=True)
    for progress in detector.train(sweep.rows("train"), sweep.rows("validation"), resume):
        state = detector.checkpoint(progress)
        _report(folder, checks_of(outcome_of(detector, progress))[-1], state if strategy.rank == 0 else None)
    outcome = outcome_of(detector, progress) | {"resumed_at": resume["progress"]["steps"] if resume else None}
    if final:
        if outcome["auroc"] is None:
            raise HaluError(f"The final fit of {sweep.title} {outcome['state']}. Try a lower learning_rate.")
        sweep.finalise(detector, detector.adopt(progress), strategy.size, save=strategy.rank == 0)
    if strategy.rank == 0:
        (folder / "outcome.json").write(encode_record(outcome))


def _report(folder: Location, metrics: dict[str, Any], state: dict[str, Any] | None) -> None:
    """Report a check to Ray Train, with `state` as its checkpoint. Every rank calls it, and one gives the state."""
    import torch
    from ray import train

    name, checkpoint = f"checkpoint_{metrics['check']:06d}", None
    if state is not None:
        place = folder / train.get_context().get_experiment_name() / name
        torch.save(state, content := io.BytesIO())
        # The store's write appears whole or not at all, and waits for S3 to come back. Ray's upload does neither.
        (place / "checkpoint.pt").write(content.getvalue())
        checkpoint = train.Checkpoint(place.path, place.filesystem)
    train.report(metrics, checkpoint, name, checkpoint_upload_mode=train.CheckpointUploadMode.NO_UPLOAD)


def _read_furthest_checkpoint(folder: Location) -> bytes | None:
    """Return the checkpoint of the latest check that any run in the folder reached, or None if there is none."""
    names = {int(found[1]): name for name in folder.files(recursive=True) if (found := CHECKPOINT_FILE.fullmatch(name))}
    return (folder / names[max(names)]).read() if names else None
