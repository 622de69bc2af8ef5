"""The store's layout: what lies where under one folder or `s3://` prefix."""

import os
import re
from dataclasses import dataclass
from typing import Any

from halu.errors import HaluError
from halu.store import s3
from halu.store.artifact import PLAN, Artifact
from halu.store.files import Location, locate
from halu.store.records import fingerprint, read_record

DEFAULT_STORE = "./halu-store"


@dataclass(frozen=True)
class Store:
    root: Location

    @staticmethod
    def open(uri: str | os.PathLike[str] | None = None, write: bool = False) -> "Store":
        root = locate(uri or os.environ.get("HALU_STORE") or DEFAULT_STORE)
        if root.on_s3:
            s3.check_access(root.path, write)
        elif root.is_file():
            raise HaluError(f"the store {root} is a file, not a folder")
        return Store(root)

    @property
    def artifacts(self) -> Location:
        return self.root / "artifacts"

    @property
    def sweeps(self) -> Location:
        return self.root / "sweeps"

    @property
    def runs(self) -> Location:
        return self.root / "runs"

    @property
    def downloads(self) -> Location:
        return self.root / "downloads"

    def artifact(self, kind: str, spec: dict[str, Any]) -> Artifact:
        return Artifact(self.artifacts / named(kind, spec), spec)

    def artifact_named(self, name: str) -> Artifact:
        return Artifact(self.artifacts / name)

    def model_info_file(self, identity: dict[str, Any]) -> Location:
        return self.root / "models" / f"{fingerprint(identity)}.json"

    def changed_settings(self, artifact: Artifact) -> list[str]:
        """The settings in which this differs from the nearest stored artifact of its kind."""
        kind = artifact.name.rpartition("-")[0]
        others = [name for name in self.artifacts.folders() if name.rpartition("-")[0] == kind]
        plans = (read_record(self.artifacts / name / PLAN) for name in others[:8] if name != artifact.name)
        changes = [
            [key for key, value in artifact.spec.items() if fingerprint(plan["spec"].get(key)) != fingerprint(value)]
            for plan in plans
            if plan
        ]
        return min(changes, key=len, default=[])


def named(kind: str, spec: dict[str, Any]) -> str:
    """A readable name that ends in the fingerprint."""
    return f"{re.sub(r'[^A-Za-z0-9_.-]+', '-', kind)}-{fingerprint(spec)}"
