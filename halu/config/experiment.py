"""The experiment file: its keys, their types and defaults, and KEY=VALUE changes to it."""

import dataclasses
import os
import re
import shlex
import typing
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from halu.cluster.resources import Resources
from halu.config.spaces import SweepConfig
from halu.datasets.sources import DataConfig
from halu.errors import HaluError
from halu.evaluation.splits import SplitConfig
from halu.labels.rules import LabelConfig
from halu.models.config import ModelConfig
from halu.store.files import Location, locate
from halu.store.runs import RUN_NAME
from halu.tasks import TASKS

PRESETS = Path(__file__).parent.parent / "presets"
MAX_FILE_BYTES = 1 << 20
MAX_NESTING, MAX_VALUES = 16, 20_000
SHORT_FORMS = {"model": "name", "data": "path"}
# These are taken as typed: a prompt may hold colons and braces, and a revision may be all digits.
TEXT_KEYS = ("name", "prompt", "reply_start", "revision", "path", "images")

if typing.TYPE_CHECKING:
    TaskName = str
else:
    TaskName = Literal[*TASKS]


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


@dataclasses.dataclass(frozen=True)
class TapConfig:
    layers: Literal["paper", "all"] | tuple[int, ...] = "paper"
    """`paper` is 1, n/4, n/2, 3n/4 and n."""
    also: tuple[str, ...] = ()
    """Tap groups to collect although no detector of this run reads them."""


class Experiment(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    name: str = Field(pattern=f"^{RUN_NAME}$")
    model: Annotated[list[ModelConfig], BeforeValidator(_as_list), Field(min_length=1)]
    task: TaskName | None = None
    """Left out: `caption` for a model that sees images, else `qa`."""
    prompt: str | None = None
    max_new_tokens: int | None = Field(None, ge=1, le=8192)
    reply_start: str = ""
    data: Annotated[list[DataConfig], BeforeValidator(_as_list), Field(min_length=1)]
    labels: LabelConfig = LabelConfig()
    taps: TapConfig = TapConfig()
    detectors: Annotated[list[str], BeforeValidator(_as_list)] | None = None
    sweep: dict[str, SweepConfig] = {}
    trials: int | None = Field(None, ge=0)
    """Optuna's trials for every detector whose `sweep` does not say."""
    split: SplitConfig = SplitConfig()
    seed: int = Field(0, ge=0)
    transfer: bool = False
    """Also test each data set's finalists on the other data sets."""
    max_bad_share: float = Field(0.05, ge=0, le=1)
    resources: Resources = Resources()


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads 1e-4 as text, and keeps the last of two equal keys."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"the key {repeated[0]} is given twice")
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^\d+(\.\d*)?[eE][-+]?\d+$"), "0123456789")


def load_experiment(
    experiment: str | os.PathLike[str] | Mapping[str, Any] | None,
    changes: Sequence[str | tuple[str, Any]] = (),
) -> Experiment:
    """From a preset's name, a YAML file or a dictionary. A change is `KEY=VALUE` or a pair."""
    if isinstance(experiment, Mapping):
        settings = _anchored(_plain(experiment), None)
    else:
        settings = _read(os.fspath(experiment or os.environ.get("HALU_EXPERIMENT") or "demo"))
    for change in (*shlex.split(os.environ.get("HALU_SET", "")), *changes):
        key, value = _parse_change(change) if isinstance(change, str) else change
        _set(settings, key, _plain(value))
    settings = _anchored(settings, None)
    try:
        return Experiment(**settings)
    except ValidationError as error:
        # A misspelt key also makes the right one missing, which says less.
        problems = sorted(error.errors(), key=lambda problem: not _is_unknown_key(problem))
        raise HaluError(_explain(problems[0])) from None


def _read(name: str) -> dict[str, Any]:
    presets = sorted(file.stem for file in PRESETS.glob("*.yaml"))
    file = locate(PRESETS / f"{name}.yaml" if name in presets else name)
    if not file.is_file():
        raise HaluError(f"{name} is neither a file nor a preset. The presets are {', '.join(presets)}")
    with file.open() as source:
        if source.size() > MAX_FILE_BYTES:
            raise HaluError(f"{name} is over the limit of {MAX_FILE_BYTES >> 20} MiB for an experiment")
        settings = _parse_yaml(source.read(), name)
    if not isinstance(settings, dict):
        raise HaluError(f"{name} must hold keys and values, such as `model: ...`")
    return _anchored({"name": Path(file.name).stem} | settings, file.parent)


def _parse_yaml(text: str | bytes, where: str) -> Any:
    try:
        depth = 0
        for event in yaml.parse(text, _Loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING:
                raise HaluError(f"{where} nests past the limit of {MAX_NESTING} levels")
        return _plain(yaml.load(text, _Loader))
    except yaml.YAMLError as error:
        raise HaluError(f"{where} is not valid YAML: {error}") from error


def _plain(value: Any) -> Any:
    """A copy of dictionaries, lists and text. It is bounded, since a few aliases can stand for billions."""
    left = [MAX_VALUES]

    def copy(value: Any, depth: int) -> Any:
        left[0] -= 1
        if left[0] < 0 or depth > MAX_NESTING:
            raise HaluError(f"an experiment is limited to {MAX_VALUES:,} values and {MAX_NESTING} levels")
        if isinstance(value, Mapping):
            return {str(key): copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [copy(item, depth + 1) for item in value]
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    return copy(value, 0)


def _parse_change(change: str) -> tuple[str, Any]:
    key, equals, text = change.partition("=")
    if not equals:
        raise HaluError(f"cannot read {change!r}: a setting is written KEY=VALUE")
    section, _, name = key.rpartition(".")
    # A table's column may be called `2024`, `no` or `Verdict: y/n`.
    is_text = name in TEXT_KEYS or (section.startswith("data.") and section.endswith(".columns"))
    return key, text if is_text and text != "null" else _parse_yaml(text, change)


def _set(settings: dict[str, Any], key: str, value: Any) -> None:
    """A key under a list, such as `data.limit`, changes every entry; `data.0.limit` changes one."""
    head, _, rest = key.partition(".")
    if key == "sweep.trials":
        head, rest = "trials", ""
    if not rest:
        settings[head] = value
        if head in ("path", "source") and value is not None:
            settings.pop("source" if head == "path" else "path", None)
        return
    inner = settings[head] = _long_form(head, settings.get(head) or {})
    targets = _as_list(inner)
    index, _, deeper = rest.partition(".")
    if index.isdigit() and deeper and int(index) < len(targets):
        targets, rest = [targets[int(index)]], deeper
    for target in targets:
        if not isinstance(target, dict):
            raise HaluError(f"cannot set {key}: {head} has no settings under it")
        _set(target, rest, value)


def _long_form(key: str, value: Any) -> Any:
    if key not in SHORT_FORMS:
        return value
    if isinstance(value, list):
        return [_long_form(key, entry) for entry in value]
    return {SHORT_FORMS[key]: value} if isinstance(value, str) else value


def _anchored(settings: dict[str, Any], folder: Location | None) -> dict[str, Any]:
    """With each path made absolute: from the experiment's folder, or with None from the working one."""
    settings = {key: _long_form(key, value) for key, value in settings.items()}

    def anchor(section: str, key: str, if_exists: bool = False) -> None:
        for entry in _as_list(settings.get(section)):
            if isinstance(entry, dict) and isinstance(entry.get(key), str):
                place = locate(entry[key], folder)
                if not if_exists or (not place.on_s3 and place.is_folder()):
                    entry[key] = place.uri

    for section, key in (("data", "path"), ("data", "images"), ("labels", "vocabulary")):
        anchor(section, key)
    for section, key in (("model", "name"), ("labels", "judge"), ("labels", "object_detector")):
        anchor(section, key, if_exists=True)

    def anchor_code(name: Any) -> Any:
        path, _, kind = str(name).rpartition(":")
        return f"{locate(path, folder)}:{kind}" if path.endswith(".py") else name

    if named := settings.get("detectors"):
        names = re.split(r"\s*,\s*", named) if isinstance(named, str) else _as_list(named)
        settings["detectors"] = [anchor_code(name) for name in names]
    return settings


def _is_unknown_key(problem: Any) -> bool:
    return problem["type"] in ("extra_forbidden", "unexpected_keyword_argument")


def _explain(problem: Any) -> str:
    path = [part for part in problem["loc"] if isinstance(part, str) and "[" not in part]
    key = ".".join(path)
    if not _is_unknown_key(problem):
        return (
            f"{key} is missing"
            if problem["type"] == "missing"
            else f"{key}: {problem['msg']}, not {problem['input']!r}"
        )
    known = list(Experiment.model_fields)
    for name, field in Experiment.model_fields.items():
        for section in filter(dataclasses.is_dataclass, (field.annotation, *typing.get_args(field.annotation))):
            prefix = ".".join(path[:-1]) if name == path[0] else name
            known += [f"{prefix}.{setting.name}" for setting in dataclasses.fields(section)]
    same_name = [name for name in known if name.endswith(f".{path[-1]}")]
    return f"unknown key {key}. Did you mean {(same_name or get_close_matches(key, known, 1, cutoff=0))[0]}?"
