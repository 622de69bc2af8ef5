"""The registry finds detectors and their extra passes. A new detector is one file, and one line here."""

import importlib
from collections.abc import Iterable, Sequence
from typing import Any

from halu.detectors.base import Detector
from halu.detectors.baselines.nli import nli_model_of
from halu.errors import HaluError, suggestion
from halu.inference.passes import ExtraPass, NliPass
from halu.inference.samples import SamplesPass
from halu.plugins import Plugin, names_a_plugin
from halu.store.records import fingerprint

DETECTORS = {
    "constant": "baselines.signals:Constant",
    "length": "baselines.signals:Length",
    "perplexity": "baselines.signals:Perplexity",
    "least_probability": "baselines.signals:LeastProbability",
    "entropy": "baselines.signals:Entropy",
    "object_count": "baselines.signals:ObjectCount",
    "halp": "halp:Halp",
    "linear": "linear:Linear",
    "objects": "objects:Objects",
    "fusion": "fusion:Fusion",
    "opening": "opening:Opening",
    "ssp": "ssp:Ssp",
    "tsv": "tsv:Tsv",
    "haloscope": "baselines.haloscope:HaloScope",
    "harp": "baselines.harp:Harp",
    "glsim": "baselines.glsim:GlSim",
    "ccs": "baselines.ccs:Ccs",
    "egh": "baselines.egh:Egh",
    "p_true": "baselines.p_true:PTrue",
    "verbalised": "baselines.verbalised:Verbalised",
    "lexical_similarity": "baselines.lexical_similarity:LexicalSimilarity",
    "eigenscore": "baselines.eigenscore:EigenScore",
    "semantic_entropy": "baselines.semantic_entropy:SemanticEntropy",
    "selfcheck_nli": "baselines.selfcheck_nli:SelfCheckNli",
}
ALWAYS_BESIDE = ("constant", "length", "perplexity")
"""The trivial baselines, which every run includes."""
PASSES = {
    "ssp:NoisePass": ("noise",),
    "baselines.p_true:VerdictPass": ("verdict", "said_true", "said_false"),
    "baselines.verbalised:ConfidencePass": ("confidence",),
    "baselines.egh:UnpromptedPass": ("prompt_shift", "prompt_gradient"),
    "baselines.semantic_entropy:EntailmentPass": ("meanings",),
    "baselines.selfcheck_nli:ContradictionPass": ("contradictions",),
}
"""Each method's extra pass with its columns, so that a method's file is imported only when a column is needed."""


def find(name: str) -> type[Detector]:
    """Return the class of a built-in detector by its name, or of a user's own by `path/to/file.py:ClassName`."""
    if names_a_plugin(name):
        return _from_plugin(Plugin.read(name))
    if name not in DETECTORS:
        raise HaluError(f"There is no detector {name!r}. {suggestion(name, DETECTORS)}")
    return _import_class(DETECTORS[name])


def passes_filling(columns: Iterable[str]) -> list[type[ExtraPass]]:
    """Return the extra passes that fill any of these columns, after the `samples` pass if one depends on it."""
    needed = set(columns)
    kinds = [_import_class(place) for place, filled in PASSES.items() if needed.intersection(filled)]
    if needed.intersection(SamplesPass.schema.names) or any(kind.keyed_on == "samples" for kind in kinds):
        return [SamplesPass, *kinds]
    return kinds


def passes_for(detectors: Sequence[Detector]) -> list[ExtraPass]:
    """Return the extra passes that these detectors of one model need, ready for `run_passes`."""
    passes: list[ExtraPass] = []
    for kind in passes_filling(column for detector in detectors for column in detector.needs()):
        model_info = detectors[0].setup.model_info
        passes.append(kind(model_info, nli_model_of(detectors)) if issubclass(kind, NliPass) else kind(model_info))
    return passes


def is_built_in(kind: type[Detector]) -> bool:
    """Return whether a detector class ships with halu."""
    return kind.__module__.startswith("halu.detectors.")


def code_digest(kind: type[Detector]) -> str | None:
    """Return a digest of a user's detector, from its class name and the text of its file. A built-in one has none."""
    return getattr(kind, "source_digest", None)


def _import_class(place: str) -> Any:
    """Import the class that `module:Class` names, within `halu.detectors`."""
    module, _, class_name = place.partition(":")
    return getattr(importlib.import_module(f"halu.detectors.{module}"), class_name)


def _from_plugin(plugin: Plugin) -> type[Detector]:
    """Return the detector class that a user's file defines, marked with a digest of that file."""
    kind = plugin.load()
    if not (isinstance(kind, type) and issubclass(kind, Detector) and hasattr(kind, "name")):
        raise HaluError(
            f"In {plugin.path}, {plugin.name} is not a Detector class with a `name`. Subclass Detector, and set `name`."
        )
    if kind.name in DETECTORS:
        raise HaluError(
            f"In {plugin.path}, the name {kind.name!r} is taken by a built-in detector. Choose another `name`."
        )
    kind.source_digest = fingerprint([kind.__qualname__, plugin.source])  # type: ignore[attr-defined]
    return kind
