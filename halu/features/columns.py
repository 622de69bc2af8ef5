"""This module names the taps, and the groups that they are computed and stored in. It imports without torch.

A tap of one layer is named `<tap>_<layer>`, such as `query_15`, and so is its group. Layer k is the output of
the k-th decoder block, and the last layer comes after the final norm, as in transformers' `hidden_states[k]`.
"""

import re
from collections.abc import Iterable

import pyarrow as pa

from halu.errors import HaluError
from halu.models.info import ModelInfo

IMAGE_TAPS = ("image", "after_image", "image_mean", "image_max")

GROUPS: dict[str, tuple[str, ...]] = {
    "vision": ("vision", "vision_max"),
    "logits": ("first_token", "logprobs", "entropy"),
    "weak": ("weak",),
    "states": (*IMAGE_TAPS, "query", "output_last", "output_mean"),
    "tokens": ("output_tokens",),
    "lens": ("lens_words", "lens_logprobs", "grounding"),
}
LAYERED_GROUPS = ("states", "tokens", "lens")

VECTOR = pa.list_(pa.float32())
TYPES = {
    "output_tokens": pa.list_(VECTOR),
    "grounding": pa.list_(VECTOR),
    "lens_words": pa.list_(pa.string()),
}
GENERATIONS = pa.schema(
    {
        "text": pa.string(),
        "token_ids": pa.list_(pa.int32()),
        "token_ends": pa.list_(pa.int32()),
        "truncated": pa.bool_(),
    }
)
VERSIONS: dict[str, int] = {}
"""The versions above 1, by kind of tap group. Raise one whenever its values would come out otherwise."""


def schema(group: str, model_info: ModelInfo) -> pa.Schema:
    """Return the columns that a tap group, such as `states_15`, has for this model."""
    kind, layer = parse(group)
    suffix = "" if layer is None else f"_{layer}"
    return pa.schema([(tap + suffix, TYPES.get(tap, VECTOR)) for tap in GROUPS[kind] if has_tap(model_info, tap)])


def version_of(name: str) -> int:
    """Return the version of the code that computes a tap group."""
    return VERSIONS.get(parse(name)[0], 1)


def has_tap(model_info: ModelInfo, tap: str) -> bool:
    """Return whether this model has a tap, which is named without its layer. Some taps need images."""
    if tap in GROUPS["vision"]:
        return model_info.sees_images
    return model_info.has_image_tokens or tap not in (*IMAGE_TAPS, *GROUPS["lens"])


def check_group(group: str, model_info: ModelInfo) -> None:
    """Raise HaluError unless this tap group exists and this model can fill it."""
    kind, layer = parse(group)
    if kind not in GROUPS or (layer is not None) != (kind in LAYERED_GROUPS):
        known = ", ".join(f"{name}_<layer>" if name in LAYERED_GROUPS else name for name in GROUPS)
        raise HaluError(f"There is no tap group {group!r}. The groups are {known}.")
    if layer is not None and not 1 <= layer <= model_info.n_layers:
        raise HaluError(f"The layer {layer} is out of range. Choose among the layers 1 to {model_info.n_layers}.")
    if not schema(group, model_info):
        raise HaluError(f"A model of type {model_info.model_type!r} has no {kind} taps. Leave that group out.")


def parse(name: str) -> tuple[str, int | None]:
    """Split the name of a column or a group into its stem and its layer: `query_15` gives `("query", 15)`."""
    match = re.fullmatch(r"(.+)_(\d+)", name)
    return (match[1], int(match[2])) if match else (name, None)


def group_of(column: str) -> str | None:
    """Return the tap group that holds this column, or None if the column is not a tap."""
    tap, layer = parse(column)
    for group, taps in GROUPS.items():
        if tap in taps and (layer is not None) == (group in LAYERED_GROUPS):
            return group if layer is None else f"{group}_{layer}"
    return None


def upper_layers(model_info: ModelInfo) -> list[int]:
    """Return the distinct layers among n/2, 3n/4 and n, in rising order."""
    return sorted({model_info.middle, model_info.upper, model_info.n_layers})


def layers_of(groups: Iterable[str], *kinds: str) -> list[int]:
    """Return the layers, in rising order, of the groups that are of one of these kinds, such as `states`."""
    return sorted({layer for kind, layer in map(parse, groups) if layer is not None and kind in kinds})


def depth_of(groups: Iterable[str], n_layers: int) -> int:
    """Return how many decoder layers must run to fill these groups."""
    return max((0 if group == "vision" else parse(group)[1] or n_layers for group in groups), default=0)
