"""Reading an experiment's settings from a YAML file or a preset, and resolving the paths in them."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from halu.errors import HaluError
from halu.plugins import names_a_plugin
from halu.store.files import Location, locate

PRESETS = Path(__file__).parent.parent / "presets"
MAX_FILE_BYTES = 1 << 20
MAX_NESTING, MAX_VALUES = 16, 20_000
SHORT_FORMS = {"model": "name", "data": "path"}
"""The key that a section stands for when it is written as one string."""


class _Loader(yaml.SafeLoader):
    """A YAML loader that refuses a repeated key and reads `1e-4` as a number, neither of which PyYAML does."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"the key {repeated[0]} is given twice")
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^\d+(\.\d*)?[eE][-+]?\d+$"), "0123456789")


def read_settings(name: str) -> dict[str, Any]:
    """Read the preset or YAML file of this name. Relative paths in it are taken from the file's folder."""
    presets = sorted(file.stem for file in PRESETS.glob("*.yaml"))
    file = locate(PRESETS / f"{name}.yaml" if name in presets else name)
    if not file.is_file():
        raise HaluError(f"{name} is neither a file nor a preset. The presets are {', '.join(presets)}.")
    with file.open() as source:
        if source.size() > MAX_FILE_BYTES:
            raise HaluError(
                f"{name} is over the limit of {MAX_FILE_BYTES >> 20} MiB for an experiment. Is it a data file?"
            )
        settings = parse_yaml(source.read(), name)
    if not isinstance(settings, dict):
        raise HaluError(f"{name} must hold keys and values, such as `model: ...`.")
    return with_absolute_paths({"name": Path(file.name).stem} | settings, file.parent)


def parse_yaml(text: str | bytes, where: str) -> Any:
    """Parse YAML within the limits on its depth and size. `where` names its origin in an error."""
    try:
        depth = 0
        for event in yaml.parse(text, _Loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING:
                raise HaluError(f"{where} nests past the limit of {MAX_NESTING} levels. Check its brackets.")
        return bounded_copy(yaml.load(text, _Loader))
    except yaml.YAMLError as error:
        raise HaluError(f"{where} is not valid YAML: {error}") from error


def bounded_copy(value: Any) -> Any:
    """Copy nested settings into dictionaries and lists, with paths as text.

    The copy is bounded, since a few YAML aliases can stand for billions of values.
    """
    left = [MAX_VALUES]

    def copy(value: Any, depth: int) -> Any:
        left[0] -= 1
        if left[0] < 0 or depth > MAX_NESTING:
            raise HaluError(f"An experiment is limited to {MAX_VALUES:,} values and {MAX_NESTING} levels. Shorten it.")
        if isinstance(value, Mapping):
            return {str(key): copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [copy(item, depth + 1) for item in value]
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    return copy(value, 0)


def with_absolute_paths(settings: dict[str, Any], folder: Location | None) -> dict[str, Any]:
    """Return the settings with each relative path taken from `folder`, or from the working folder if that is None.

    A model's name counts as a path only if there is such a folder, since it may also be a name on the Hub.
    """
    settings = {key: long_form(key, value) for key, value in settings.items()}

    def anchor(section: str, key: str, if_exists: bool = False) -> None:
        """Resolve the path under `key` in each entry of a section. With `if_exists`, only that of a local folder."""
        for entry in as_list(settings.get(section)):
            if isinstance(entry, dict) and isinstance(entry.get(key), str):
                place = locate(entry[key], folder)
                if not if_exists or (not place.on_s3 and place.is_folder()):
                    entry[key] = place.uri

    for section, key in (("data", "path"), ("data", "images"), ("labels", "vocabulary")):
        anchor(section, key)
    for section, key in (("model", "name"), ("labels", "judge"), ("labels", "object_detector")):
        anchor(section, key, if_exists=True)

    def anchor_code(name: Any) -> Any:
        """Resolve the path in `FILE.py:NAME`. The name of a built-in comes back as it is."""
        path, _, kind = str(name).rpartition(":")
        return f"{locate(path, folder)}:{kind}" if names_a_plugin(str(name)) else name

    if isinstance(labels := settings.get("labels"), dict) and "rule" in labels:
        labels["rule"] = anchor_code(labels["rule"])
    if named := settings.get("detectors"):
        names = re.split(r"\s*,\s*", named) if isinstance(named, str) else as_list(named)
        settings["detectors"] = [anchor_code(name) for name in names]
    return settings


def long_form(key: str, value: Any) -> Any:
    """Expand a section that is written as one string: `model: x` stands for `model: {name: x}`."""
    if key not in SHORT_FORMS:
        return value
    if isinstance(value, list):
        return [long_form(key, entry) for entry in value]
    return {SHORT_FORMS[key]: value} if isinstance(value, str) else value


def as_list(value: Any) -> Any:
    """Wrap a single value in a list, for the settings that take one value or several."""
    return value if isinstance(value, list | tuple) else [value]
