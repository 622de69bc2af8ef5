"""This module saves the prefixes of rows that are being decoded, so that a kill does not lose their prefill."""

import io
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch

from halu.features.taps import PromptStates
from halu.inference.cache import KeyValues
from halu.inference.prefill import Prefix
from halu.models.model import Prompt
from halu.store.files import Location


@dataclass(frozen=True)
class SavedPrefixes:
    """This class keeps a batchable model's prefixes in files, until their caller deletes them.

    Args:
        file_of: A function that gives the file of a prompt's id. Its name must cover the model and the tap groups.
        on_ready: A function that is told the id of each prefix once it is in its file.
    """

    file_of: Callable[[str], Location]
    on_ready: Callable[[str], None]

    def read_or_prefill(
        self, prompts: Iterable[Prompt], prefill: Callable[[Iterable[Prompt]], Iterator[Prefix]]
    ) -> Iterator[Prefix]:
        """Yield each prompt's prefix, in any order. Those without a readable file are prefilled and saved."""
        restored: list[Prefix] = []

        def unsaved() -> Iterator[Prompt]:
            for prompt in prompts:
                if prefix := self._read(prompt.id):
                    restored.append(prefix)
                    self.on_ready(prompt.id)
                else:
                    yield prompt

        for prefix in prefill(unsaved()):
            # A row's KV cache is a view, and torch would save its whole batch.
            torch.save(replace(prefix, past=prefix.past.map(torch.clone)), content := io.BytesIO())
            self.file_of(prefix.id).write(content.getvalue())
            self.on_ready(prefix.id)
            yield prefix
        yield from restored

    def _read(self, id: str) -> Prefix | None:
        """Return a saved prefix, or None if its file is missing or damaged. Reading it runs no code."""
        try:
            with torch.serialization.safe_globals([Prefix, KeyValues, PromptStates]):
                return torch.load(io.BytesIO(self.file_of(id).read()), weights_only=True)
        except (OSError, EOFError, RuntimeError, ValueError, pickle.UnpicklingError):
            return None
