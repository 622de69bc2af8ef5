"""Overrides: the `KEY=VALUE` changes to an experiment that a command line or `$HALU_SET` gives."""

from typing import Any

from halu.config.experiment_file import as_list, long_form, parse_yaml
from halu.errors import HaluError

# These are taken as typed: a prompt may hold colons and braces, and a revision may be all digits.
TEXT_KEYS = ("name", "prompt", "reply_start", "revision", "path", "images")
REPLACES = {"path": "source", "source": "path", "seed": "seeds"}
"""An override of one of these keys removes the other, which would otherwise clash with it or hide it."""


def parse_override(change: str) -> tuple[str, Any]:
    """Split `KEY=VALUE` into its key and its value, which is read as YAML unless the key takes free text."""
    key, equals, text = change.partition("=")
    if not equals:
        raise HaluError(f"halu cannot read the setting {change!r}. Write it as KEY=VALUE.")
    section, _, name = key.rpartition(".")
    # A table's column may be called `2024`, `no` or `Verdict: y/n`.
    is_text = name in TEXT_KEYS or (section.startswith("data.") and section.endswith(".columns"))
    return key, text if is_text and text != "null" else parse_yaml(text, change)


def apply_override(settings: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key in `settings`, in place.

    A key under a list, such as `data.limit`, changes every entry, and `data.0.limit` changes one.
    """
    head, _, rest = key.partition(".")
    if key == "sweep.trials":
        head, rest = "trials", ""
    if not rest:
        settings[head] = value
        if head in REPLACES and value is not None:
            settings.pop(REPLACES[head], None)
        return
    inner = settings[head] = long_form(head, settings.get(head) or {})
    targets = as_list(inner)
    index, _, deeper = rest.partition(".")
    if index.isdigit() and deeper and int(index) < len(targets):
        targets, rest = [targets[int(index)]], deeper
    for target in targets:
        if not isinstance(target, dict):
            raise HaluError(f"halu cannot set {key}, because {head} has no settings under it. Set {head} as a whole.")
        apply_override(target, rest, value)
