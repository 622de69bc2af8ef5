"""A sweep's folder in the store: a file for each finished trial, and last of all the finalist."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from halu.store import format1
from halu.store.files import Location
from halu.store.parquet import read_parquet, to_parquet
from halu.store.records import encode_record, fingerprint, read_record


@dataclass(frozen=True)
class SweepFolder:
    """The stored trials and finalist of one detector's sweep. A file that another run wrote first is kept."""

    location: Location
    cache: Location | None = None
    """A folder for the work that does not depend on the search, which all searches on the same rows then share."""

    @property
    def shared(self) -> Location:
        """The folder of the trials' outcomes, grid scores and training checkpoints."""
        return self.cache or self.location

    def cached_outcome(self, settings: dict[str, Any]) -> dict[str, Any] | None:
        """Return the furthest that any search has taken a trial with these settings, or None if none has tried them."""
        return read_record(self.shared / "outcomes" / f"{fingerprint(settings)}.json")

    def cache_outcome(self, settings: dict[str, Any], outcome: dict[str, Any]) -> None:
        """Store a trial's outcome so far, in place of any earlier one."""
        (self.shared / "outcomes" / f"{fingerprint(settings)}.json").write(encode_record(outcome))

    def trials(self) -> list[dict[str, Any]]:
        """Return the finished trials in order, each with its `number`, `settings`, validation `auroc` and `state`."""
        folder = self.location / "trials"
        with ThreadPoolExecutor(16) as pool:
            found = pool.map(read_record, [folder / name for name in folder.files() if name.endswith(".json")])
            return sorted(filter(None, found), key=lambda trial: trial["number"])

    def trial_count(self) -> int:
        """Return how many trials have finished, without reading them."""
        return sum(name.endswith(".json") for name in (self.location / "trials").files())

    def write_trial(self, trial: dict[str, Any]) -> None:
        """Store a finished trial under its `number`."""
        (self.location / "trials" / f"{trial['number']:04d}.json").create(encode_record(trial))

    def grid_scores(self, settings: dict[str, Any]) -> pa.Table:
        """Return the test rows' `id` and `score` under these settings of the fixed grid."""
        return read_parquet(self._grid_file(settings))

    def write_grid_scores(self, settings: dict[str, Any], scores: pa.Table) -> None:
        """Store the test rows' scores under these settings of the fixed grid."""
        self._grid_file(settings).create(to_parquet(scores))

    def finalist(self) -> dict[str, Any] | None:
        """Return the finalist's record, with its `settings` and `validation_auroc`, or None if there is none yet."""
        return read_record(self.location / "finalist.json")

    @property
    def detector(self) -> Location:
        """The folder of the finalist's saved detector."""
        return self.location / (self.finalist() or {})["files"]

    def scores(self) -> pa.Table:
        """Return the finalist's `id`, `split`, `group`, `label`, `score` and `risk`, and any `spans`."""
        return format1.finalist_scores(read_parquet(self.detector / "scores.parquet"))

    def write_finalist(self, record: dict[str, Any], scores: pa.Table) -> None:
        """Store the finalist's scores and then its record, which marks the sweep as finished."""
        (self.location / record["files"] / "scores.parquet").write(to_parquet(scores))
        (self.location / "finalist.json").create(encode_record(record))

    def has_transfer(self, upstream_digest: str) -> bool:
        """Return whether the finalist has been scored on the test rows of the splits with this digest."""
        return self._transfer_file(upstream_digest).is_file()

    def transfer(self, upstream_digest: str) -> pa.Table:
        """Return the finalist's scores on the test rows of the splits with this digest."""
        return read_parquet(self._transfer_file(upstream_digest))

    def write_transfer(self, upstream_digest: str, scores: pa.Table) -> None:
        """Store the finalist's scores on the test rows of the splits with this digest."""
        self._transfer_file(upstream_digest).create(to_parquet(scores))

    def _transfer_file(self, upstream_digest: str) -> Location:
        return self.location / "transfer" / f"{upstream_digest}.parquet"

    def _grid_file(self, settings: dict[str, Any]) -> Location:
        return self.shared / "grid" / f"{fingerprint(settings)}.parquet"
