"""Running a sweep's trials with Ray Tune, and its finalist's fit as a Ray task."""

import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from halu.cluster.data import run_functions
from halu.cluster.logs import capture_logger, captured_stdout
from halu.cluster.resources import Cluster, Pool
from halu.cluster.runtime import connect, worker_errors
from halu.cluster.train import outcome_of, train_on_ray
from halu.cluster.training_plan import TrainingPlan
from halu.cluster.tunable import Tunable
from halu.progress import bar

RETRIES = 3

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


def run_trials(cluster: Cluster, sweeps: Sequence[Tunable], plan: TrainingPlan | None) -> None:
    """Run the trials that the store lacks, for all these sweeps in one Tune run.

    `plan` is given for a sweep that trains through the model, and is None for those that read stored columns.
    """
    if not sweeps:
        return
    connect()
    from ray import tune

    from halu.cluster.searcher import StopPoorTrials, SweepSearcher

    searcher = SweepSearcher(sweeps)
    if not (count := len(searcher.todo)):
        return
    pool, request = _trial_resources(cluster, sweeps[0], plan, count)
    total = sum(len(sweep.search.grid) + sweep.search.trials for sweep in sweeps)
    progress = bar(f"sweep {', '.join(sweep.title for sweep in sweeps)}", total, total - count, "trial")

    class Progress(tune.Callback):
        def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
            progress.update()

        def __reduce__(self) -> Any:
            return tune.Callback, ()

        def __deepcopy__(self, memo: Any) -> Any:
            return self

    name, state = uuid.uuid4().hex[:8], sweeps[0].folder.location / "tune"
    trainable = tune.with_parameters(_trial, name=name, sweeps=sweeps, plan=plan)
    tuner = tune.Tuner(
        tune.with_resources(trainable, tune.PlacementGroupFactory([request])),
        tune_config=tune.TuneConfig(
            search_alg=searcher,
            scheduler=StopPoorTrials() if plan else None,
            num_samples=count,
            max_concurrent_trials=pool.workers,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name=name,
            storage_path=state.path,
            storage_filesystem=state.filesystem,
            failure_config=tune.FailureConfig(max_failures=RETRIES),
            callbacks=[Progress()],
            verbose=0,
        ),
    )
    capture_logger("ray.tune")
    with progress, captured_stdout(), worker_errors():
        for error in tuner.fit().errors:
            raise error


def _trial_resources(
    cluster: Cluster, sweep: Tunable, plan: TrainingPlan | None, count: int
) -> tuple[Pool, dict[str, float]]:
    """Return how many of these `count` trials run at once, and the resources that each reserves."""
    if plan is None:
        return cluster.light_pool(count), {"CPU": 1}
    if plan.zero == 3:
        # The trial only starts Ray Train's workers, and must leave them every CPU.
        return Pool(1), {"memory": 1e6}
    # Every actor computes the prefixes for itself, so one with few trials would be waste.
    pool = cluster.model_pool(plan.weight_bytes, max(1, count // 4), plan.pool.gpus)
    return pool, {"CPU": pool.cpus, "GPU": pool.gpus}


def _trial(config: dict[str, Any], name: str, sweeps: Sequence[Tunable], plan: TrainingPlan | None) -> None:
    """Run one trial in a Tune actor, and report its validation AUROC at each check."""
    from ray import tune

    if _actor_state.get("name") != name:
        _actor_state.clear()
        _actor_state.update(name=name, sweeps=sweeps)
    sweep, start = _actor_state["sweeps"][config["sweep"]], time.monotonic()
    for outcome in _outcomes(sweep, config["settings"], plan):
        # In a list, which Tune does not flatten.
        timed = [outcome | {"seconds": round(time.monotonic() - start, 2)}]
        tune.report({"auroc": outcome["auroc"] or 0.0, "outcome": timed})


def _outcomes(sweep: Tunable, settings: dict[str, Any], plan: TrainingPlan | None) -> Iterator[dict[str, Any]]:
    """Yield a trial's outcome after each check of the validation rows. A detector that reads columns has one."""
    if plan is None:
        yield sweep.run_trial(settings)
    elif plan.zero == 3:
        yield train_on_ray(sweep, settings, plan, final=False)
    else:
        from halu.training.context import TrainingContext

        if "training" not in _actor_state:
            _actor_state["training"] = TrainingContext.load(
                sweep.setup.model, sweep.setup.prompting, sweep.depth, plan.cache_gb
            )
        detector = sweep.make(settings)
        detector.training = _actor_state["training"]
        for progress in detector.train(sweep.rows("train"), sweep.rows("validation")):
            yield outcome_of(detector, progress)
