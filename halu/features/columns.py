"""The names of taps, and the groups that they are computed and stored in. Imports without torch.

A tap of one layer is named `<tap>_<layer>`, such as `query_15`, and so is its group. Layer k is the output of
the k-th decoder block, and the last layer comes after the final norm, as in transformers' `hidden_states[k]`.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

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
PASSES = {
    "noise": pa.schema({"noise": pa.string()}),
    "verdict": pa.schema({"verdict": VECTOR, "said_true": pa.list_(VECTOR), "said_false": pa.list_(VECTOR)}),
    "confidence": pa.schema({"confidence": VECTOR}),
    "unprompted": pa.schema({"prompt_shift": VECTOR, "prompt_gradient": VECTOR}),
    "samples": pa.schema(
        {
            "samples": pa.list_(pa.string()),
            "sample_lengths": pa.list_(pa.int32()),
            "sample_logprobs": VECTOR,
            "sample_last": pa.list_(VECTOR),
            "sample_mean": pa.list_(VECTOR),
        }
    ),
    "entailment": pa.schema({"meanings": pa.list_(pa.int32())}),
    "contradiction": pa.schema({"contradictions": pa.list_(VECTOR)}),
}
"""The columns that need another pass over the model, by the pass that fills them."""
NLI_PASSES = ("entailment", "contradiction")
"""These run an NLI model on the rows of `samples`."""
VERSIONS: dict[str, int] = {}
"""The versions above 1, by kind of tap group or by pass. Raise one whenever its values would come out otherwise."""


class NliModel(NamedTuple):
    name: str
    revision: str


def schema(group: str, model_info: ModelInfo) -> pa.Schema:
    kind, layer = parse(group)
    suffix = "" if layer is None else f"_{layer}"
    return pa.schema([(tap + suffix, TYPES.get(tap, VECTOR)) for tap in GROUPS[kind] if has_tap(model_info, tap)])


def version_of(name: str) -> int:
    """Return the version of the code that computes a tap group or an extra pass."""
    return VERSIONS.get(parse(name)[0], 1)


def has_tap(model_info: ModelInfo, tap: str) -> bool:
    if tap in GROUPS["vision"]:
        return model_info.sees_images
    return model_info.has_image_tokens or tap not in (*IMAGE_TAPS, *GROUPS["lens"])


def check_group(group: str, model_info: ModelInfo) -> None:
    kind, layer = parse(group)
    if kind not in GROUPS or (layer is not None) != (kind in LAYERED_GROUPS):
        known = ", ".join(f"{name}_<layer>" if name in LAYERED_GROUPS else name for name in GROUPS)
        raise HaluError(f"there is no tap group {group!r}. The groups are {known}")
    if layer is not None and not 1 <= layer <= model_info.n_layers:
        raise HaluError(f"layer {layer} is out of range: the model has layers 1 to {model_info.n_layers}")
    if not schema(group, model_info):
        raise HaluError(f"a model of type {model_info.model_type!r} has no {kind} taps")


def parse(name: str) -> tuple[str, int | None]:
    """A column's or a group's name as its stem and layer."""
    match = re.fullmatch(r"(.+)_(\d+)", name)
    return (match[1], int(match[2])) if match else (name, None)


def group_of(column: str) -> str | None:
    """The tap group that holds this column, or None if it is no tap."""
    tap, layer = parse(column)
    for group, taps in GROUPS.items():
        if tap in taps and (layer is not None) == (group in LAYERED_GROUPS):
            return group if layer is None else f"{group}_{layer}"
    return None


def pass_of(column: str) -> str | None:
    return next((name for name, columns in PASSES.items() if column in columns.names), None)


def passes_for(columns: Iterable[str]) -> list[str]:
    """The passes that fill these columns, after those that they depend on."""
    names = set(map(pass_of, columns))
    names |= {"samples"} if names.intersection(NLI_PASSES) else set()
    return [name for name in PASSES if name in names]


def upper_layers(n_layers: int) -> list[int]:
    """n/2, 3n/4 and n: the layers of `said_true` and `said_false`, in that order."""
    return sorted({max(1, n_layers * quarter // 4) for quarter in (2, 3, 4)})


def layers_of(groups: Iterable[str], *kinds: str) -> list[int]:
    return sorted({layer for kind, layer in map(parse, groups) if layer is not None and kind in kinds})


def depth_of(groups: Iterable[str], n_layers: int) -> int:
    """How many decoder layers must run to fill these groups."""
    return max((0 if group == "vision" else parse(group)[1] or n_layers for group in groups), default=0)
