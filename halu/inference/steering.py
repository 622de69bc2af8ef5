"""Running a decoder's upper layers alone, from states that the caller may have changed."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from halu.inference.prefill import Prefix, last_states
from halu.models.model import Model


class _Skipped(nn.Module):
    """Holds a layer's place in the stock decoder's loop, and computes nothing."""

    def __init__(self, layer: nn.Module, output: Tensor) -> None:
        super().__init__()
        vars(self).update(layer=layer, output=output)

    def __getattr__(self, name: str) -> Any:
        # Some loops ask a layer which mask it takes.
        return getattr(vars(self)["layer"], name)

    def forward(self, *_args: Any, **_kwargs: Any) -> Tensor:
        return vars(self)["output"]


def finish_from(model: Model, prefixes: Sequence[Prefix], states_QD: Sequence[Tensor], layer: int) -> Tensor:
    """Each row's last state at the final layer, given its tokens' states at `layer`. It is differentiable."""
    states_BQD = pad_sequence(list(states_QD), batch_first=True)
    unread = [states_BQD.new_zeros(len(states), model.embeddings.embedding_dim) for states in states_QD]
    lower = list(model.layers[:layer])
    # A loop that expects tuples from its layers would hand on only the first row.
    entry = model.layers[layer].register_forward_pre_hook(lambda _, args: (states_BQD, *args[1:]))
    try:
        for at, module in enumerate(lower):
            model.layers[at] = _Skipped(module, states_BQD)
        return last_states(model, prefixes, unread, model.n_layers)
    finally:
        entry.remove()
        for at, module in enumerate(lower):
            model.layers[at] = module
