"""Refusing a model or a processor that is not the one that a detector was trained for."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors import safe_open

from halu.detectors.base import DetectorContext
from halu.errors import HaluError
from halu.models.config import ModelConfig, checkpoint_folder, resolve_revision
from halu.models.loading import load_processor
from halu.models.model import Model

SAMPLED_ROWS = 8


def located(setup: DetectorContext, name: str | None, trust_remote_code: bool) -> ModelConfig:
    """Return the config of the detector's model, after checking that the checkpoint is the one it was trained for.

    `name` is where the model lies now, if it has moved. Only the caller can allow remote code, never a detector's file.
    """
    config = replace(setup.model, name=name or setup.model.name, trust_remote_code=trust_remote_code)
    if Path(config.name).is_absolute() and not config.is_folder:
        raise HaluError(f"The detector's model was the folder {config.name}. Say where it is now, with --model.")
    if config.is_folder or config.name != setup.model.name:
        _check_revision(setup, config.name, resolve_revision(config))
    return config


def adopted(setup: DetectorContext, module: Any, processor: Any, trust_remote_code: bool) -> Model:
    """Wrap a model that the caller has loaded, if it has the checkpoint, type and weights of the detector's."""
    name = module.name_or_path
    if not name:
        raise HaluError(
            "The model was not loaded from a checkpoint, so it cannot be the detector's. "
            "Load it with from_pretrained, or leave out `model`."
        )
    config = ModelConfig(name, getattr(module.config, "_commit_hash", None))
    _check_revision(setup, name, resolve_revision(config))
    expected = replace(setup.model, name=name, trust_remote_code=trust_remote_code)
    model = Model(module, load_processor(expected, setup.model_info.sees_images))
    _check_type(setup, model)
    _check_weights(module, config)
    if processor is not None:
        picture = Image.effect_mandelbrot((640, 480), (-2, -1, 1, 1), 40).convert("RGB")
        probe = ("", "What is this?", picture if setup.model_info.sees_images else None)
        ours, theirs = model.encode(*probe).inputs, Model(module, processor).encode(*probe).inputs
        if ours.keys() != theirs.keys() or not all(torch.equal(ours[key], theirs[key]) for key in ours):
            raise HaluError(
                f"This processor makes other inputs than the detector was trained for, with {setup.model.processor}. "
                "Give it those settings, or leave out `processor`."
            )
    return model


def _check_type(setup: DetectorContext, model: Model) -> None:
    """Refuse a model that is quantised, or is in another dtype than the detector was trained on."""
    trained = setup.model.dtype
    found = (
        "a quantised type" if getattr(model.module, "is_quantized", False) else str(model.dtype).removeprefix("torch.")
    )
    if found != trained:
        raise HaluError(
            f"The detector was trained on this model's states in {trained}, and the model is loaded in {found}, "
            f'which gives other states. Load it with dtype="{trained}" and no quantisation, or leave out `model`.'
        )


def _check_weights(module: Any, config: ModelConfig) -> None:
    """Refuse a model with an adapter, or one that was fine-tuned after it was loaded.

    transformers renames weights as it loads them, so each matrix is looked for among the checkpoint's matrices of
    its shape, by a sample of its rows. One that transformers fused or split has no match to look for.
    """
    advice = "Train a detector on a saved copy of the changed model, or leave out `model`."
    if getattr(module, "peft_config", None):
        raise HaluError(f"The loaded model has an adapter, and the detector was trained without it. {advice}")
    stored = defaultdict(list)
    for file in checkpoint_folder(config).glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            for part in map(tensors.get_slice, tensors.keys()):
                if len(shape := tuple(part.get_shape())) == 2:
                    stored[shape].append(_sampled(part, shape[0]))
    loaded: dict[tuple[int, ...], dict[str, torch.Tensor]] = defaultdict(dict)
    for name, weight in module.named_parameters():
        if weight.dim() == 2 and not weight.is_meta:
            loaded[tuple(weight.shape)][name] = _sampled(weight.detach(), len(weight)).cpu()
    for shape, samples in loaded.items():
        for name, sample in samples.items() if len(samples) <= len(stored[shape]) else ():
            if not any(torch.equal(sample, other.to(sample.dtype)) for other in stored[shape]):
                raise HaluError(f"The loaded model's {name} is not the one in the detector's checkpoint. {advice}")


def _sampled(matrix: Any, rows: int) -> torch.Tensor:
    """Return about `SAMPLED_ROWS` evenly spaced rows of a tensor or a safetensors slice that has `rows` rows."""
    return torch.cat([matrix[row : row + 1] for row in range(0, rows, max(1, rows // SAMPLED_ROWS))])


def _check_revision(setup: DetectorContext, name: str, revision: str) -> None:
    """Refuse a checkpoint whose revision is not the one that the detector was trained for."""
    if revision != setup.model.revision:
        raise HaluError(
            f"The detector was trained for {setup.model.name} at {setup.model.revision}, not for {name} at {revision}. "
            "Use that checkpoint, or train a detector for this one."
        )
