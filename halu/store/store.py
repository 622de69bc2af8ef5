"""The store's layout: what lies where under one folder or `s3://` prefix."""

import os
import re
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from halu.errors import HaluError
from halu.store import s3
from halu.store.artifact import RECIPE, Artifact
from halu.store.files import Location, locate
from halu.store.records import fingerprint, read_record

DEFAULT_STORE = "./halu-store"


@dataclass(frozen=True)
class Store:
    """The folder or S3 prefix that holds everything that runs produce."""

    root: Location

    @staticmethod
    def open(uri: str | os.PathLike[str] | None = None, write: bool = False) -> "Store":
        """Open the store at `uri`, else at `$HALU_STORE`, else `./halu-store`. On S3, check access first."""
        root = locate(uri or os.environ.get("HALU_STORE") or DEFAULT_STORE)
        if root.on_s3:
            s3.check_access(root.path, write)
        elif root.is_file():
            raise HaluError(f"The store {root} is a file. Give a folder or an s3:// prefix.")
        return Store(root)

    @property
    def artifacts(self) -> Location:
        """The folder of the artifacts, which hold inputs, outputs, states and labels."""
        return self.root / "artifacts"

    @property
    def indexes(self) -> Location:
        """The folder of the runs' indexes, which say which stored row each example uses."""
        return self.root / "indexes"

    @property
    def sweeps(self) -> Location:
        """The folder of the sweeps, with their trials and finalists."""
        return self.root / "sweeps"

    @property
    def runs(self) -> Location:
        """The folder of the runs' records, reports and logs."""
        return self.root / "runs"

    @property
    def downloads(self) -> Location:
        """The folder of the data sets that presets have fetched."""
        return self.root / "downloads"

    def artifact(self, kind: str, version: Any, schema: pa.Schema, **settings: Any) -> Artifact:
        """Return the artifact of a recipe, whether or not it holds any rows yet.

        Args:
            kind: The readable start of its name.
            version: The version of the code that computes its rows. Raise it whenever they would come out otherwise.
            schema: Its columns.
            settings: The rest of the recipe. A setting of None is left out, so that adding one renames nothing.
        """
        recipe = {"version": version} | {name: value for name, value in settings.items() if value is not None}
        return Artifact(self.artifacts / fingerprinted_name(kind, recipe), recipe, schema)

    def model_info_file(self, identity: dict[str, Any]) -> Location:
        """Return the file that remembers a model's sizes, so that a rerun need not import torch."""
        return self.root / "models" / f"{fingerprint(identity)}.json"

    def changed_settings(self, artifact: Artifact) -> list[str]:
        """Return the settings in which this recipe differs from the most similar stored one of its kind."""
        kind = artifact.name.rpartition("-")[0]
        others = [
            name for name in self.artifacts.folders() if name.rpartition("-")[0] == kind and name != artifact.name
        ]
        recipes = [record["recipe"] for name in others[:8] if (record := read_record(self.artifacts / name / RECIPE))]
        changes = [
            [key for key in artifact.recipe | old if fingerprint(old.get(key)) != fingerprint(artifact.recipe.get(key))]
            for old in recipes
        ]
        return min(changes, key=len, default=[])


def fingerprinted_name(kind: str, recipe: dict[str, Any]) -> str:
    """Return a folder name that starts with `kind` and ends in the recipe's fingerprint."""
    return f"{re.sub(r'[^A-Za-z0-9_.-]+', '-', kind)}-{fingerprint(recipe)}"
