"""This module records hidden states from unmodified transformers modules, with forward hooks."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from halu.errors import HaluError
from halu.models.model import Model

# cuDNN's kernel is left out, since it builds a new plan for every sequence length that it meets.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass
class Recording:
    """A recording holds what the hooks saw during one forward pass."""

    states_BLD: dict[int, Tensor] = field(default_factory=dict)
    """The decoder's hidden states, by layer."""
    patches: Any = None
    """The vision encoder's last hidden state."""
    pooled: Any = None
    """The vision encoder's `pooler_output`, if it has one."""
    patch_mask: Tensor | None = None
    """This is true for the patches that are not padding, if the model pads images."""
    position_ids: Tensor | None = None
    """The positions that the decoder was given."""


class _StopForward(Exception):
    """A hook raises this to end a forward pass early, once every state that is needed has been recorded."""


@contextmanager
def record(model: Model, layers: Iterable[int], depth: int | None = None) -> Iterator[Recording]:
    """Record the hidden states at `layers`, and the vision encoder's output, from the forward pass in the block.

    With `depth`, the pass and the block both end once that many layers have run. A model loaded to exactly that depth
    runs to its end, since DeepSpeed's ZeRO-3 hooks do not survive an exception.
    """
    recording = Recording()

    def keep_layer(layer: int) -> Any:
        def hook(_module: Any, _args: Any, output: Any) -> None:
            recording.states_BLD[layer] = (output if isinstance(output, Tensor) else output[0]).to(model.device)

        return hook

    def keep_vision(_module: Any, _args: Any, kwargs: dict[str, Any], output: Any) -> None:
        # The model goes on to overwrite this output's fields.
        recording.patches, recording.pooled = output.last_hidden_state, getattr(output, "pooler_output", None)
        recording.patch_mask = kwargs.get("patch_attention_mask")
        if depth == 0:
            raise _StopForward

    def keep_positions(_module: Any, _args: Any, kwargs: dict[str, Any]) -> None:
        recording.position_ids = kwargs.get("position_ids")

    def stop(_module: Any, _args: Any) -> None:
        raise _StopForward

    with ExitStack() as hooks:
        hooks.enter_context(sdpa_kernel(ATTENTION_KERNELS))
        for layer in layers:
            if not 1 <= layer <= len(model.layers):
                raise HaluError(
                    f"The requested layer {layer} is out of range. The model has layers 1 to {len(model.layers)}."
                )
            module = model.decoder if layer == model.n_layers else model.layers[layer - 1]
            hooks.enter_context(module.register_forward_hook(keep_layer(layer)))
        hooks.enter_context(model.decoder.register_forward_pre_hook(keep_positions, with_kwargs=True))
        if model.family.sees_images:
            encoder = model.family.vision_encoder(model.module)
            hooks.enter_context(encoder.register_forward_hook(keep_vision, with_kwargs=True))
        if depth is not None and depth < len(model.layers):
            hooks.enter_context(model.layers[depth].register_forward_pre_hook(stop))
        with suppress(_StopForward):
            yield recording
