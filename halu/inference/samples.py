"""Other outputs that the model might have given."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch

from halu.features.taps import Trace
from halu.inference.decode import Job
from halu.inference.engine import Engine, checked_row
from halu.inference.interfaces import Request, Row
from halu.models.model import Prompt

SAMPLES, TEMPERATURE = 10, 0.5


def draw_samples(engine: Engine, requests: Sequence[Request]) -> list[Row]:
    """A prompt runs once for all its samples. Log-probabilities are the model's own, at temperature 1."""
    model, limit = engine.model, engine.prompting.max_new_tokens
    middle = max(1, model.n_layers // 2)
    # Sharing a slot is tested on a CPU only.
    together = 1 if engine.on_gpu else SAMPLES

    def columns(traces: list[Trace]) -> Row:
        return {
            "samples": [model.detokenize(trace.ids)[0] for trace in traces],
            "sample_lengths": [len(trace.ids) for trace in traces],
            "sample_logprobs": torch.tensor([float(sum(trace.logprobs)) for trace in traces]),
            "sample_last": torch.stack([trace.last_D[middle] for trace in traces]),
            "sample_mean": torch.stack([trace.mean_D[middle] for trace in traces]),
        }

    def work(prompts: Iterable[Prompt]) -> Iterator[Row]:
        jobs = (
            Job(prefix.id, prefix, limit, TEMPERATURE, _seeds(prefix.id)[at : at + together])
            for prefix in engine.prefill(prompts)
            for at in range(0, SAMPLES, together)
        )
        drawn: dict[str, dict[str, Trace]] = defaultdict(dict)
        for id, trace in engine.decode(jobs, SAMPLES * len(requests), [middle]):
            drawn[id] |= dict.fromkeys(trace.seeds, trace)
            if len(drawn[id]) == SAMPLES:
                by_seed = drawn.pop(id)
                yield checked_row(id, columns([by_seed[seed] for seed in _seeds(id)]))

    # Without their outputs, so that the context is checked for a sample of full length.
    return engine.run([replace(request, output=None, token_ids=None) for request in requests], work)


def _seeds(id: str) -> list[str]:
    return [f"{id} {number}" for number in range(SAMPLES)]
