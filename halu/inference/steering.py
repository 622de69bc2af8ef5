"""This module runs only a decoder's upper layers, from hidden states that the caller may have steered."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from halu.inference.continuation import last_states
from halu.inference.prefill import Prefix
from halu.models.model import Model


class _SkippedLayer(nn.Module):
    """This module takes a layer's place in the decoder's loop, and returns a fixed output without computing."""

    def __init__(self, layer: nn.Module, output: Tensor) -> None:
        super().__init__()
        vars(self).update(layer=layer, output=output)

    def __getattr__(self, name: str) -> Any:
        # Some decoders ask each layer which mask it takes.
        return getattr(vars(self)["layer"], name)

    def forward(self, *_args: Any, **_kwargs: Any) -> Tensor:
        return vars(self)["output"]


def finish_from(model: Model, prefixes: Sequence[Prefix], states_QD: Sequence[Tensor], layer: int) -> Tensor:
    """Run the layers above `layer`, and return the final hidden state of each row's last token.

    `states_QD` holds, for each row, the hidden states at `layer` of the tokens that follow its prefix. Gradients pass
    back to them.
    """
    states_BQD = pad_sequence(list(states_QD), batch_first=True)
    dummy_embeds = [states_BQD.new_zeros(len(states), model.embeddings.embedding_dim) for states in states_QD]
    lower = list(model.layers[:layer])
    # The states enter by a hook, since a decoder that expects tuples from its layers would pass on only the first row.
    entry = model.layers[layer].register_forward_pre_hook(lambda _, args: (states_BQD, *args[1:]))
    try:
        for at, module in enumerate(lower):
            model.layers[at] = _SkippedLayer(module, states_BQD)
        return last_states(model, prefixes, dummy_embeds, model.n_layers)
    finally:
        entry.remove()
        for at, module in enumerate(lower):
            model.layers[at] = module
