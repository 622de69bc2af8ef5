"""Detectors by name. A new one is one file and one line here, or a path to a file of the user's own."""

import importlib
import importlib.util
import sys
import types
from difflib import get_close_matches
from pathlib import Path

from halu.detectors.base import Detector
from halu.errors import HaluError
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
    "harp": "baselines.probes:Harp",
    "glsim": "baselines.glsim:GlSim",
    "ccs": "baselines.ccs:Ccs",
    "egh": "baselines.probes:Egh",
    "p_true": "baselines.self_evaluation:PTrue",
    "verbalised": "baselines.self_evaluation:Verbalised",
    "lexical_similarity": "baselines.consistency:LexicalSimilarity",
    "eigenscore": "baselines.consistency:EigenScore",
    "semantic_entropy": "baselines.consistency:SemanticEntropy",
    "selfcheck_nli": "baselines.consistency:SelfCheckNli",
}
ALWAYS_BESIDE = ("constant", "length", "perplexity")


def find(name: str) -> type[Detector]:
    """A built-in detector, or `path/to/file.py:ClassName`."""
    path, _, class_name = name.rpartition(":")
    if path.endswith(".py"):
        return _from_file(Path(path), class_name)
    if name not in DETECTORS:
        near = get_close_matches(name, DETECTORS, 1)
        hint = f"Did you mean {near[0]}?" if near else f"There are {', '.join(DETECTORS)}"
        raise HaluError(f"there is no detector {name!r}. {hint}")
    module, _, class_name = DETECTORS[name].partition(":")
    return getattr(importlib.import_module(f"halu.detectors.{module}"), class_name)


def is_built_in(kind: type[Detector]) -> bool:
    return kind.__module__.startswith("halu.detectors.")


def code_digest(kind: type[Detector]) -> str | None:
    """Return a digest of a user's detector, from its class name and the text of its file. A built-in one has none."""
    return getattr(kind, "source_digest", None)


def _from_file(path: Path, class_name: str) -> type[Detector]:
    if not path.is_file():
        raise HaluError(f"there is no file {path}")
    source = importlib.util.decode_source(path.read_bytes())
    # The module is named by its text and run from that text, so no other file's or earlier edit's code can stand in.
    module = types.ModuleType(f"halu_plugin_{fingerprint(source)}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    exec(compile(source, path, "exec"), vars(module))
    kind = getattr(module, class_name, None)
    if not (isinstance(kind, type) and issubclass(kind, Detector) and hasattr(kind, "name")):
        raise HaluError(f"{path} has no Detector class {class_name} with a `name`")
    if kind.name in DETECTORS:
        raise HaluError(f"{path}: the name {kind.name!r} is taken by a built-in detector")
    kind.source_digest = fingerprint([kind.__qualname__, source])  # type: ignore[attr-defined]
    return kind
