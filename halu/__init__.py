"""Catch a model's hallucinations from its hidden states."""

from halu.errors import HaluError

__version__ = "0.3.0"
__all__ = ["HaluError", "export", "load", "results", "run", "table"]


def __getattr__(name: str) -> object:
    # Looked up by name, so that importing any part of halu does not import all of it.
    if name in __all__:
        import importlib

        return getattr(importlib.import_module("halu.api"), name)
    raise AttributeError(f"module 'halu' has no attribute {name!r}")
