"""Reading states out of stock modules as they run."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from halu.errors import HaluError
from halu.models.model import Model

# Not cuDNN's, which makes a new plan for every length that it meets.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass
class Recording:
    states_BLD: dict[int, Tensor] = field(default_factory=dict)
    patches: Any = None
    pooled: Any = None
    patch_mask: Tensor | None = None
    position_ids: Tensor | None = None


class _DeepEnough(Exception):
    pass


@contextmanager
def record(model: Model, layers: Iterable[int], depth: int | None = None) -> Iterator[Recording]:
    """Keep these layers' states from the forward pass inside the block.

    With `depth`, the pass ends, and the block with it, once that many layers have run. A model loaded to
    exactly that depth runs to its end, since DeepSpeed's ZeRO-3 hooks do not survive an exception.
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
            raise _DeepEnough

    def keep_positions(_module: Any, _args: Any, kwargs: dict[str, Any]) -> None:
        recording.position_ids = kwargs.get("position_ids")

    def stop(_module: Any, _args: Any) -> None:
        raise _DeepEnough

    with ExitStack() as hooks:
        if model.device.type == "cuda":
            hooks.enter_context(sdpa_kernel(ATTENTION_KERNELS))
        for layer in layers:
            if not 1 <= layer <= len(model.layers):
                raise HaluError(f"layer {layer} is out of range: the model has layers 1 to {len(model.layers)}")
            module = model.decoder if layer == model.n_layers else model.layers[layer - 1]
            hooks.enter_context(module.register_forward_hook(keep_layer(layer)))
        hooks.enter_context(model.decoder.register_forward_pre_hook(keep_positions, with_kwargs=True))
        if model.family.sees_images:
            encoder = model.family.vision_encoder(model.module)
            hooks.enter_context(encoder.register_forward_hook(keep_vision, with_kwargs=True))
        if depth is not None and depth < len(model.layers):
            hooks.enter_context(model.layers[depth].register_forward_pre_hook(stop))
        with suppress(_DeepEnough):
            yield recording
