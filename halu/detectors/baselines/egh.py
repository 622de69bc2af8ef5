"""EGH (Hu et al., 2024) probes what the prompt changes in the output's states and predictions."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from halu.detectors.base import DetectorContext, Settings, UsesKvCache
from halu.detectors.baselines.ridge_probe import RidgeProbe
from halu.features.columns import VECTOR
from halu.inference.interfaces import Row
from halu.inference.passes import FollowUpPass
from halu.store.rows import Rows

if TYPE_CHECKING:
    from halu.inference.follow_ups import FollowUpBatch


class UnpromptedPass(FollowUpPass):
    """This pass teacher-forces the output with and without its prompt, and averages two vectors over its tokens.

    `prompt_shift` is the difference between the final states. `prompt_gradient` is the gradient of KL(p || q) at the
    final state, where p is the prediction with the prompt and q without. That is W'(q - p) for the unembedding W, so
    it needs no backward pass.
    """

    name = "unprompted"
    schema = pa.schema({"prompt_shift": VECTOR, "prompt_gradient": VECTOR})
    hidden_vectors = 2

    def compute(self, batch: "FollowUpBatch") -> list[Row]:
        import torch

        from halu.inference.blank import empty_prefix, or_line_break
        from halu.inference.continuation import append
        from halu.inference.forcing import teacher_force

        model, outputs, max_tokens = batch.engine.model, batch.outputs, batch.engine.prefill_tokens
        start = or_line_break(model, [id for id in [model.tokenizer.bos_token_id] if id is not None])
        unprompted = append(model, [empty_prefix(model)], [start]) * len(outputs)
        weight_VD = model.family.head(model.module).weight
        shift_BD = torch.zeros(len(outputs), model.text_config.hidden_size, device=model.device)
        gap_BV = torch.zeros(len(outputs), len(weight_VD), device=weight_VD.device)
        for sign, starts in ((1, batch.prompts), (-1, unprompted)):
            for chunk in teacher_force(model, starts, outputs, [model.n_layers], True, max_tokens):
                assert chunk.logits_TV is not None
                share = sign / len(outputs[chunk.row])
                shift_BD[chunk.row] += share * chunk.states_TD[model.n_layers].float().sum(0)
                gap_BV[chunk.row] -= share * chunk.logits_TV.float().softmax(-1).sum(0).to(gap_BV.device)
        return [
            {"prompt_shift": shift_D, "prompt_gradient": gap_V.to(weight_VD) @ weight_VD}
            for shift_D, gap_V in zip(shift_BD, gap_BV, strict=True)
        ]


@dataclass
class Egh(RidgeProbe, UsesKvCache):
    """EGH fits a ridge probe to a mix of the two vectors of `UnpromptedPass`."""

    mix: float | None = 0.2
    """The paper's λ, the states' weight against the gradient's. None puts the two side by side."""

    name = "egh"

    @classmethod
    def grid(cls, setup: DetectorContext) -> list[Settings]:
        return [kernel | {"mix": mix} for kernel in RidgeProbe.grid(setup) for mix in (0.0, 0.2, 1.0, None)]

    def needs(self) -> list[str]:
        return ["prompt_shift", "prompt_gradient"]

    def features(self, rows: Rows) -> np.ndarray:
        if self.mix is None:
            return super().features(rows)
        return self.mix * rows.matrix("prompt_shift") + (1 - self.mix) * rows.matrix("prompt_gradient")
