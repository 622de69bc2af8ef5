"""Storing a worker's rows while it goes on computing, so that a kill loses only the last few seconds."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from halu.store.artifact import Artifact

REPORT_SECONDS = 0.5


class SegmentWriter:
    """A context manager whose thread appends the finished rows to their artifacts.

    Args:
        artifacts: The artifacts by role. The first is written last, so an example that has a row there has them all.
        tag: Marks the segments, for `Artifact.keys_tagged`.
        report: Is told how many more examples have finished.
    """

    def __init__(self, artifacts: Mapping[str, Artifact], tag: str, report: Callable[[int], None]) -> None:
        self.artifacts, self.tag, self.report = artifacts, tag, report
        self.flush_seconds = 10.0
        """The longest that a finished row waits to be stored. It may be changed at any time."""
        self._waiting: deque[tuple[float, Mapping[str, Mapping[str, Any]]]] = deque()
        self._finished = 0.0
        self._closing = threading.Event()
        self._thread = ThreadPoolExecutor(1)

    def __enter__(self) -> "SegmentWriter":
        self._writing = self._thread.submit(self._write_until_closed)
        return self

    def __exit__(self, *_error: object) -> None:
        """Store what has finished, even after an error."""
        self._closing.set()
        self._thread.shutdown()
        self._writing.result()

    def add(self, rows: Mapping[str, Mapping[str, Any]]) -> None:
        """Take one example's rows, by role. Raises the error of an earlier write that failed."""
        if self._writing.done():
            self._writing.result()
        self._waiting.append((time.monotonic(), rows))
        self._finished += 1

    def credit(self, share: float) -> None:
        """Count part of a row as done, because that work is saved. Take the share back before the row is added."""
        self._finished += share

    def _write_until_closed(self) -> None:
        """Report progress twice a second, and flush whenever the oldest finished row has waited long enough."""
        reported, closing = 0, False
        while not closing:
            closing = self._closing.wait(REPORT_SECONDS)
            if (finished := int(self._finished + 1e-6)) > reported:
                self.report(finished - reported)
                reported = finished
            if self._waiting and (closing or time.monotonic() - self._waiting[0][0] >= self.flush_seconds):
                self._flush([self._waiting.popleft()[1] for _ in range(len(self._waiting))])

    def _flush(self, examples: list[Mapping[str, Mapping[str, Any]]]) -> None:
        """Append one segment to each artifact that these examples have rows for."""

        def append(role: str) -> None:
            if rows := [example[role] for example in examples if role in example]:
                self.artifacts[role].append(rows, self.tag)

        last, *others = self.artifacts
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(append, others))
        append(last)
