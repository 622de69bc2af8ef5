"""This module describes a model without its weights, which is enough to plan a run. It imports without torch."""

from dataclasses import dataclass
from typing import Any

from halu.models.config import ModelConfig

TYPICAL_TEXT_TOKENS = 48


@dataclass(frozen=True)
class ModelInfo:
    """A model's info holds its sizes and abilities, from which detectors and resources are planned."""

    model_type: str
    n_layers: int
    hidden: int
    parameters: int
    sees_images: bool = False
    has_image_tokens: bool = False
    batchable: bool = True
    """Whether halu can batch the model's KV cache, as `Model.batchable` found."""
    layer_parameters: int = 0
    """The number of parameters in one decoder layer."""
    cache_values: int = 0
    """The number of KV cache elements for one token in one layer."""
    prompt_tokens: int = TYPICAL_TEXT_TOKENS
    """The length of a typical prompt, with a 640 by 480 photo if the model sees images."""
    vision_flops: int = 0
    """The floating-point operations that the vision encoder spends on that photo."""

    @property
    def unbatchable_reason(self) -> str | None:
        """Return why halu cannot run further tokens on this model's KV cache in batches, or None if it can."""
        if self.batchable:
            return None
        return f"halu cannot batch the KV cache of a model of type {self.model_type!r}, which this method needs."

    @property
    def paper_layers(self) -> list[int]:
        """Return the layers that the HALP paper probes: the first, and those at each quarter of the depth."""
        return sorted({max(1, self.n_layers * quarter // 4) for quarter in range(5)})

    @property
    def middle(self) -> int:
        """Return the layer at half of the decoder's depth."""
        return max(1, self.n_layers // 2)

    @property
    def upper(self) -> int:
        """Return the layer at three quarters of the decoder's depth."""
        return max(1, 3 * self.n_layers // 4)

    def flops(self, tokens: float, depth: int | None = None) -> float:
        """Return the operations in the decoder's matrix products for `tokens` tokens, through `depth` layers or all."""
        return 2 * self.layer_parameters * (self.n_layers if depth is None else depth) * tokens

    def weight_bytes(self, dtype: str, depth: int | None = None) -> int:
        """Return the memory that the weights take when `depth` decoder layers, or all, are loaded."""
        unloaded = 0 if depth is None else (self.n_layers - depth) * self.layer_parameters
        return (self.parameters - unloaded) * value_bytes(dtype)

    def cache_bytes(self, dtype: str, tokens: int, depth: int | None = None) -> int:
        """Return the memory that the KV cache of `tokens` tokens takes, in `depth` layers or all."""
        return self.cache_values * (depth or self.n_layers) * tokens * value_bytes(dtype)


def value_bytes(dtype: str) -> int:
    """Return the size in bytes of one number of this data type. Any type but float32 counts as 16 bits."""
    return 4 if dtype == "float32" else 2


def read_model_info(config: ModelConfig) -> ModelInfo:
    """Return a model's info, by building the model on the meta device, where no weights are read.

    Raises:
        HaluError: The model is not supported, or a processor setting is unknown.
    """
    import torch
    import transformers
    from PIL import Image

    from halu.models.families import family_of
    from halu.models.loading import load_processor, read_config
    from halu.models.model import Model

    architecture = read_config(config)
    family, text = family_of(architecture), architecture.get_text_config()
    with torch.device("meta"):
        auto_class = getattr(transformers, family.auto_class)
        module = auto_class.from_config(architecture, trust_remote_code=config.trust_remote_code)
    model = Model(module, load_processor(config, family.sees_images))
    heads = getattr(text, "num_attention_heads", 1)
    head_size = getattr(text, "head_dim", None) or text.hidden_size // heads
    tokens, vision_flops = TYPICAL_TEXT_TOKENS, 0
    if family.sees_images:
        prompt = model.encode("", "Describe this image in detail.", Image.new("RGB", (640, 480)))
        patch, pixels = architecture.vision_config.patch_size, prompt.inputs["pixel_values"]
        side = patch if isinstance(patch, int) else patch[0]
        patches = len(pixels) if pixels.dim() == 2 else pixels.numel() // (3 * side * side)
        tokens, vision_flops = len(prompt.ids), 2 * patches * _count_parameters(model.family.vision_encoder(module))
    return ModelInfo(
        model_type=architecture.model_type,
        n_layers=model.n_layers,
        hidden=text.hidden_size,
        parameters=_count_parameters(module),
        sees_images=family.sees_images,
        has_image_tokens=family.has_image_tokens,
        batchable=model.batchable,
        layer_parameters=_count_parameters(model.layers) // model.n_layers,
        cache_values=2 * head_size * (getattr(text, "num_key_value_heads", None) or heads),
        prompt_tokens=tokens,
        vision_flops=vision_flops,
    )


def _count_parameters(module: Any) -> int:
    """Return the number of parameters in a torch module."""
    return sum(parameter.numel() for parameter in module.parameters())
