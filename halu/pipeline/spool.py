"""A data set's examples in a temporary file, so that the driver can go over them often without holding them."""

import dataclasses
import itertools
import pickle
import tempfile
from collections.abc import Iterable, Iterator

from halu.datasets.example import Example

BATCH_ROWS = 2048
FIELDS = [field.name for field in dataclasses.fields(Example)]


class ExampleSpool:
    """Reads the examples once. Every later pass sees the same ones, even if the user's file is still growing."""

    def __init__(self, examples: Iterable[Example]) -> None:
        # The file has no name, and only this process writes or reads it.
        self._file, self._offsets, self._count = tempfile.TemporaryFile(), [], 0  # noqa: SIM115
        waiting = iter(examples)
        while batch := list(itertools.islice(waiting, BATCH_ROWS)):
            self._offsets.append(self._file.tell())
            self._count += len(batch)
            pickle.dump([[getattr(example, name) for name in FIELDS] for example in batch], self._file)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Example]:
        return itertools.chain.from_iterable(self.batches())

    def batches(self) -> Iterator[list[Example]]:
        """Yield the examples in order, a few thousand at a time."""
        for offset in self._offsets:
            self._file.seek(offset)
            yield [Example(*values) for values in pickle.load(self._file)]
