"""This module checks that a checkpoint can be loaded, without downloading its weights. It imports without torch."""

import json
from pathlib import Path
from typing import Any

from halu.errors import HaluError
from halu.models.config import ModelConfig, checkpoint_folder
from halu.models.hub_errors import hub_error, is_refusal

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
"""The files that transformers looks for, in its order."""


def check_checkpoint(config: ModelConfig) -> None:
    """Raise HaluError if the hub withholds a checkpoint, or if its quantisation needs a package that is missing.

    A hub that cannot be reached is no fault once the checkpoint's config is cached, since a run whose work is all
    stored loads no weights.
    """
    folder = checkpoint_folder(config)
    try:
        settings = dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, TypeError, ValueError):
        # `read_config` reports a config that is missing or broken.
        return
    if not config.is_folder:
        own = settings.get("transformers_weights")
        _check_weights(config.name, folder, (own,) if own else WEIGHT_FILES)
    text_settings = settings.get("text_config") or {}
    if quantisation := settings.get("quantization_config") or text_settings.get("quantization_config"):
        _check_quantiser(config.name, quantisation)


def _check_weights(name: str, snapshot: Path, candidates: tuple[str, ...]) -> None:
    """Ask the hub for the headers of one weight file, unless the cache's `snapshot` folder already has weights.

    Getting the config proves nothing: a gated repository may serve it, and huggingface_hub falls back on a cached
    copy when the hub refuses.
    """
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

    if any(file.suffix in (".safetensors", ".bin") for file in snapshot.iterdir()):
        return
    for file in candidates:
        try:
            if file.endswith(".index.json"):
                index = Path(hf_hub_download(name, file, revision=snapshot.name))
                file = min(json.loads(index.read_bytes())["weight_map"].values())
            get_hf_file_metadata(hf_hub_url(name, file, revision=snapshot.name))
        except errors.RemoteEntryNotFoundError:
            continue
        except Exception as error:
            if is_refusal(error):
                raise hub_error(name, snapshot.name, error) from error
        return
    raise HaluError(
        f"The model {name} has no weights that transformers can load, such as {candidates[0]}. "
        "Choose a checkpoint in its format."
    )


def _check_quantiser(name: str, quantisation: dict[str, Any]) -> None:
    """Refuse a checkpoint whose quantiser lacks a package. Hardware is not judged, as the workers' may differ."""
    from transformers.quantizers import AutoHfQuantizer
    from transformers.utils import is_gptqmodel_available

    try:
        # Where there is no GPU, GPTQ's quantiser reports that in place of its missing package.
        if quantisation.get("quant_method") == "gptq" and not is_gptqmodel_available():
            raise ImportError("GPTQ needs `pip install optimum gptqmodel`.")
        if AutoHfQuantizer.supports_quant_method(quantisation):
            quantiser = AutoHfQuantizer.from_config(quantisation, pre_quantized=True)
            quantiser.validate_environment(device_map=None, weights_only=True)
    except ImportError as error:
        # FBGEMM's quantiser raises ImportError for a missing GPU too.
        if "requires a GPU" not in str(error):
            raise HaluError(
                f"The model {name} is quantised, and needs a package that is missing. Install it here and on every "
                f"node, or choose a checkpoint that is not quantised. The cause is: {str(error).strip()}"
            ) from error
    except (RuntimeError, ValueError):
        # These concern the device, which the worker that loads the model checks.
        return
