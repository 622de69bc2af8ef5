"""What is known of a model without its weights: enough to plan a run. Imports without torch."""

from dataclasses import dataclass
from typing import Any

from halu.models.config import ModelConfig

TYPICAL_TEXT_TOKENS = 48


@dataclass(frozen=True)
class ModelInfo:
    model_type: str
    n_layers: int
    hidden: int
    parameters: int
    sees_images: bool = False
    has_image_tokens: bool = False
    batchable: bool = True
    layer_parameters: int = 0
    """Of one decoder layer."""
    cache_values: int = 0
    """Keys and values of one token in one layer."""
    prompt_tokens: int = TYPICAL_TEXT_TOKENS
    """Of a typical prompt, with a 640 by 480 photo."""
    vision_flops: int = 0

    @property
    def unbatchable_reason(self) -> str | None:
        """Return why halu cannot run further tokens on this model's KV cache in batches, or None if it can."""
        if self.batchable:
            return None
        return f"halu cannot batch the KV cache of a model of type {self.model_type!r}, which this method needs."

    @property
    def paper_layers(self) -> list[int]:
        return sorted({max(1, self.n_layers * quarter // 4) for quarter in range(5)})

    @property
    def middle(self) -> int:
        return max(1, self.n_layers // 2)

    @property
    def upper(self) -> int:
        return max(1, 3 * self.n_layers // 4)

    def flops(self, tokens: float, depth: int | None = None) -> float:
        """Of the decoder's matrix products for this many tokens."""
        return 2 * self.layer_parameters * (self.n_layers if depth is None else depth) * tokens

    def weight_bytes(self, dtype: str, depth: int | None = None) -> int:
        unloaded = 0 if depth is None else (self.n_layers - depth) * self.layer_parameters
        return (self.parameters - unloaded) * value_bytes(dtype)

    def cache_bytes(self, dtype: str, tokens: int, depth: int | None = None) -> int:
        return self.cache_values * (depth or self.n_layers) * tokens * value_bytes(dtype)


def value_bytes(dtype: str) -> int:
    return 4 if dtype == "float32" else 2


def read_model_info(config: ModelConfig) -> ModelInfo:
    """Builds the model with no storage. Refuses a model or a processor setting that would fail later."""
    import torch
    import transformers
    from PIL import Image

    from halu.models.families import family_of
    from halu.models.model import Model, load_processor, read_config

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
        tokens, vision_flops = len(prompt.ids), 2 * patches * _count(model.family.vision_encoder(module))
    return ModelInfo(
        model_type=architecture.model_type,
        n_layers=model.n_layers,
        hidden=text.hidden_size,
        parameters=_count(module),
        sees_images=family.sees_images,
        has_image_tokens=family.has_image_tokens,
        batchable=model.batchable,
        layer_parameters=_count(model.layers) // model.n_layers,
        cache_values=2 * head_size * (getattr(text, "num_key_value_heads", None) or heads),
        prompt_tokens=tokens,
        vision_flops=vision_flops,
    )


def _count(module: Any) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
