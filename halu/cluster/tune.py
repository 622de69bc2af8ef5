"""Running a sweep's trials with Ray Tune, and its finalist's fit as a Ray task."""

import re
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from halu.cluster.data import run_functions
from halu.cluster.logs import capture_logger, captured_stdout
from halu.cluster.outcomes import RUNNING, Outcome, checks_of, outcome_of
from halu.cluster.resources import Cluster, Pool
from halu.cluster.runtime import connect, worker_errors
from halu.cluster.train import train_on_ray
from halu.cluster.training_plan import TrainingPlan
from halu.cluster.tunable import Tunable
from halu.detectors.base import Settings
from halu.progress import bar

RETRIES = 3
# A probe's trial takes less time than its worker needs to start, and SSP's less than computing the prefixes.
LEAST_TRIALS_PER_WORKER = 4

_actor_state: dict[str, Any] = {}
"""What a reused actor keeps from trial to trial: the columns that it has read, and its loaded model."""


def send_by_value(kind: type) -> None:
    """Have a user's class pickled with its code, since the workers cannot import the file that it came from."""
    connect().cloudpickle.register_pickle_by_value(sys.modules[kind.__module__])


def fit_finalists(cluster: Cluster, sweeps: Sequence[Tunable]) -> None:
    """Fit the finalists of detectors that read stored columns, side by side."""
    pool = cluster.light_pool(len(sweeps))
    with bar("finalists", len(sweeps), unit="detector") as progress:
        for _ in run_functions([(sweep.fit_finalist, pool) for sweep in sweeps]):
            progress.update()


def run_trials(cluster: Cluster, sweep: Tunable, plan: TrainingPlan | None, callbacks: Sequence[Any] = ()) -> None:
    """Run a sweep as one Tune experiment, in the folder `tune` of the sweep.

    A trial whose outcome the store has is not run again. It reports its stored metrics, so the experiment is whole.

    Args:
        plan: How to train through the model. It is None for a detector that reads stored columns.
        callbacks: Further Tune callbacks.
    """
    connect()
    from ray import tune
    from ray.tune.logger import CSVLoggerCallback, JsonLoggerCallback, TBXLoggerCallback

    from halu.cluster.searcher import MedianPruner, SweepSearcher

    searcher, (pool, request) = SweepSearcher(sweep), _trial_resources(cluster, sweep, plan)
    progress = bar(f"sweep {sweep.title}", sweep.search.size, unit="trial")

    class Progress(tune.Callback):
        def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
            progress.update()

        def __reduce__(self) -> Any:
            return tune.Callback, ()

        def __deepcopy__(self, memo: Any) -> Any:
            return self

    def name_of(trial: Any) -> str:
        return _trial_name(searcher.number_of[trial.trial_id], trial.config, sweep.search.varied)

    trainable = tune.with_parameters(_trial, token=uuid.uuid4().hex, sweep=sweep, plan=plan)
    tuner = tune.Tuner(
        tune.with_resources(trainable, tune.PlacementGroupFactory([request])),
        tune_config=tune.TuneConfig(
            search_alg=searcher,
            scheduler=MedianPruner(searcher),
            num_samples=sweep.search.size,
            max_concurrent_trials=pool.workers,
            reuse_actors=True,
            trial_name_creator=name_of,
            trial_dirname_creator=name_of,
        ),
        run_config=tune.RunConfig(
            name="tune",
            storage_path=sweep.folder.location.path,
            storage_filesystem=sweep.folder.location.filesystem,
            failure_config=tune.FailureConfig(max_failures=RETRIES),
            callbacks=[Progress(), CSVLoggerCallback(), JsonLoggerCallback(), TBXLoggerCallback(), *callbacks],
            verbose=0,
        ),
    )
    capture_logger("ray.tune")
    with progress, captured_stdout(), worker_errors():
        for error in tuner.fit().errors:
            raise error


def _trial_name(number: int, settings: Settings, varied: Sequence[str]) -> str:
    """Return a name such as `003-layer=15,mu=0.5`, which TensorBoard shows and any file system takes."""
    shown = {key: f"{value:.3g}" if isinstance(value := settings[key], float) else value for key in varied}
    words = ",".join(f"{key}={value}" for key, value in shown.items() if value is not None)
    return re.sub(r"[^\w=,.-]+", "_", f"{number:03d}-{words}")[:120].rstrip(".")


def _trial_resources(cluster: Cluster, sweep: Tunable, plan: TrainingPlan | None) -> tuple[Pool, dict[str, float]]:
    """Return how many of the sweep's trials run at once, and the resources that each reserves."""
    workers = max(1, sweep.search.size // LEAST_TRIALS_PER_WORKER)
    if plan is None:
        return cluster.light_pool(workers), {"CPU": 1}
    if plan.zero == 3:
        # The trial only starts Ray Train's workers, and must leave them every CPU.
        return Pool(1), {"memory": 1e6}
    pool = cluster.model_pool(plan.weight_bytes, workers, plan.pool.gpus)
    return pool, {"CPU": pool.cpus, "GPU": pool.gpus}


def _trial(settings: Settings, token: str, sweep: Tunable, plan: TrainingPlan | None) -> None:
    """Run one trial in a Tune actor, and report its metrics at each check. `token` tells one sweep from the next."""
    from ray import tune

    if _actor_state.get("token") != token:
        _actor_state.clear()
        _actor_state.update(token=token, sweep=sweep)
    reported = 0
    for outcome in _stored_then_new(_actor_state["sweep"], settings, plan):
        for metrics in checks_of(outcome)[reported:]:
            tune.report(metrics)
            reported += 1


def _stored_then_new(sweep: Tunable, settings: Settings, plan: TrainingPlan | None) -> Iterator[Outcome]:
    """Yield the stored outcome of these settings. Unless it is final, run the trial, and store each later outcome."""
    known = 0
    if stored := sweep.folder.cached_outcome(settings):
        yield stored
        if stored["state"] != RUNNING:
            return
        known = len(checks_of(stored))
    start = time.monotonic()
    for outcome in _outcomes(sweep, settings, plan):
        if len(checks_of(outcome)) > known:
            sweep.folder.cache_outcome(settings, outcome := outcome | {"seconds": round(time.monotonic() - start, 2)})
            yield outcome


def _outcomes(sweep: Tunable, settings: Settings, plan: TrainingPlan | None) -> Iterator[Outcome]:
    """Yield a trial's outcome after each check of the validation rows. A detector that reads columns has one."""
    if plan is None:
        yield sweep.run_trial(settings)
    elif plan.zero == 3:
        yield train_on_ray(sweep, settings, plan, final=False)
    else:
        from halu.training.context import TrainingContext

        if "training" not in _actor_state:
            model, prompting = sweep.setup.model, sweep.setup.prompting
            _actor_state["training"] = TrainingContext.load(model, prompting, sweep.depth, plan.cache_gb)
        detector = sweep.make(settings)
        detector.training = _actor_state["training"]
        for progress in detector.train(sweep.rows("train"), sweep.rows("validation")):
            yield outcome_of(detector, progress)
