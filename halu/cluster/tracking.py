"""Sending a sweep's trials to Weights & Biases or MLflow, through Ray Tune's own callbacks."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from halu.cluster.runtime import connect
from halu.errors import HaluError


@dataclass(frozen=True)
class Tracking:
    """The experiment's `tracking`. Each key holds the arguments of Tune's callback, and `{}` takes their defaults."""

    wandb: dict[str, Any] | None = None
    mlflow: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        for package, secret, variable in (
            ("wandb", "api_key", "WANDB_API_KEY"),
            ("mlflow", "tracking_token", "MLFLOW_TRACKING_TOKEN"),
        ):
            if (arguments := getattr(self, package)) is not None and not find_spec(package):
                raise HaluError(f"tracking.{package} needs that package. Install it with `pip install {package}`.")
            if secret in (arguments or ()):
                raise HaluError(
                    f"The experiment is stored, so tracking.{package} may hold no {secret}. Set {variable}."
                )

    def callbacks(self, run: str, sweep: str) -> list[Any]:
        """Return the callbacks for one sweep. By default the run names the project, and the sweep names the group."""
        connect()
        callbacks = []
        if self.wandb is not None:
            from ray.air.integrations.wandb import WandbLoggerCallback

            callbacks.append(WandbLoggerCallback(**{"project": run, "group": sweep} | self.wandb))
        if self.mlflow is not None:
            from ray.air.integrations.mlflow import MLflowLoggerCallback

            callbacks.append(MLflowLoggerCallback(**{"experiment_name": run, "tags": {"sweep": sweep}} | self.mlflow))
        return callbacks
