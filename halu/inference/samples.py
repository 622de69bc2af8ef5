"""The `samples` pass draws other outputs that the model might have given. This module imports without torch."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import pyarrow as pa

from halu.features.columns import VECTOR
from halu.inference.interfaces import Request, Row
from halu.inference.passes import OutputPass

if TYPE_CHECKING:
    from halu.features.taps import Trace
    from halu.inference.engine import Engine
    from halu.models.model import Prompt

SAMPLES, TEMPERATURE = 10, 0.5


class SamplesPass(OutputPass):
    """This pass samples ten outputs from one prefill of each prompt, seeded by the request's id and their number.

    It keeps each sample's text, length, log-probability at temperature 1, and last and mean state at the middle layer.
    """

    name = "samples"
    schema = pa.schema(
        {
            "samples": pa.list_(pa.string()),
            "sample_lengths": pa.list_(pa.int32()),
            "sample_logprobs": VECTOR,
            "sample_last": pa.list_(VECTOR),
            "sample_mean": pa.list_(VECTOR),
        }
    )
    hidden_vectors = 2 * SAMPLES

    def run(self, engine: "Engine", requests: Sequence[Request]) -> list[Row]:
        import torch

        from halu.inference.decode import Job
        from halu.inference.engine import checked_row

        limit, layer = engine.prompting.max_new_tokens, self.model_info.middle

        def columns(traces: list["Trace"]) -> Row:
            return {
                "samples": [engine.model.detokenize(trace.ids)[0] for trace in traces],
                "sample_lengths": [len(trace.ids) for trace in traces],
                "sample_logprobs": torch.tensor([float(sum(trace.logprobs)) for trace in traces]),
                "sample_last": torch.stack([trace.last_D[layer] for trace in traces]),
                "sample_mean": torch.stack([trace.mean_D[layer] for trace in traces]),
            }

        def work(prompts: Iterable["Prompt"]) -> Iterator[Row]:
            jobs = (
                Job((prefix.id, number), prefix, limit, TEMPERATURE, seed=f"{prefix.id} {number}")
                for prefix in engine.prefill(prompts)
                for number in range(SAMPLES)
            )
            drawn: dict[str, dict[int, Trace]] = defaultdict(dict)
            for (id, number), trace in engine.decode(jobs, SAMPLES * len(requests), [layer]):
                drawn[id][number] = trace
                if len(drawn[id]) == SAMPLES:
                    by_number = drawn.pop(id)
                    yield checked_row(id, columns([by_number[at] for at in range(SAMPLES)]))

        # The outputs are dropped, so that the context is checked for room for a sample of full length.
        return engine.run([replace(request, output=None, token_ids=None) for request in requests], work)
