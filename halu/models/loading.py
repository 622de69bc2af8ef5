"""This module loads a checkpoint's config, weights and processor with transformers."""

from typing import Any

import torch
import transformers

from halu.errors import HaluError
from halu.models.config import ModelConfig, checkpoint_folder
from halu.models.families import family_of
from halu.models.model import Model


def read_config(config: ModelConfig) -> Any:
    """Return a checkpoint's transformers config, without reading its weights."""
    try:
        return transformers.AutoConfig.from_pretrained(config.name, **config.hub_arguments)
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise HaluError(
                f"{config.name} needs to run code of its own. To allow that, set model.trust_remote_code=true."
            ) from error
        # If the hub is the cause, this raises an error that says why.
        checkpoint_folder(config)
        raise HaluError(f"halu cannot read the model {config.name}. Check model.name. The cause is: {error}") from error


def load_model(config: ModelConfig, depth: int | None = None, device: str | None = "auto") -> Model:
    """Load a checkpoint with frozen weights.

    Args:
        config: The checkpoint and its settings.
        depth: The number of decoder layers to load. None loads them all.
        device: "auto" spreads the model over the visible GPUs, or uses the CPU if there are none. None leaves the
            placement to DeepSpeed.
    """
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    architecture = read_config(config)
    family, text = family_of(architecture), architecture.get_text_config()
    n_layers = text.num_hidden_layers
    if depth is not None and depth < n_layers:
        text.num_hidden_layers = depth
        if getattr(text, "layer_types", None):
            text.layer_types = text.layer_types[:depth]
    gpus = torch.cuda.device_count()
    if device == "auto" and gpus < 2:
        device = "cuda" if gpus else "cpu"
    dtype = config.dtype if config.dtype != "auto" else "bfloat16" if gpus and device != "cpu" else "float32"
    module, found = getattr(transformers, family.auto_class).from_pretrained(
        config.name,
        config=architecture,
        dtype=dtype,
        device_map=device,
        output_loading_info=True,
        **config.hub_arguments,
    )
    if missing := sorted(found["missing_keys"]):
        raise HaluError(
            f"{config.name} lacks {len(missing)} weights of {type(module).__name__}, such as {missing[0]}. "
            "Use a complete checkpoint of a model that generates text."
        )
    if {"cpu", "disk"} & set(getattr(module, "hf_device_map", {}).values()) and device == "auto":
        raise HaluError(f"{config.name} does not fit {gpus} GPUs. Raise resources.gpus_per_worker.")
    return Model(module.requires_grad_(False), load_processor(config, family.sees_images), n_layers)


def load_processor(config: ModelConfig, sees_images: bool) -> Any:
    """Load a checkpoint's processor, or its tokenizer if the model is text-only, and reject unknown settings."""
    loader = transformers.AutoProcessor if sees_images else transformers.AutoTokenizer
    try:
        processor = loader.from_pretrained(config.name, **config.hub_arguments, **config.processor)
    except ImportError as error:
        raise HaluError(f"{config.name} needs another package: {str(error).strip()}") from error
    # transformers silently ignores a setting that it does not know.
    parts = [processor, getattr(processor, "image_processor", None), getattr(processor, "tokenizer", None)]
    for key in config.processor:
        if key not in ("min_pixels", "max_pixels") and not any(hasattr(part, key) for part in parts):
            raise HaluError(
                f"model.processor.{key} is not a setting of {type(processor).__name__}. Correct or remove it."
            )
    return processor
