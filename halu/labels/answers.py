"""Whether an answer agrees with its references, by its words alone."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

from halu.labels.words import JOINED, stem, words
from halu.labels.yes_no import yes_or_no

_FUNCTION_WORDS = """of in on at to for from by with into and or as is are was were be it its his her their
    that this who which when"""
_FILLERS = frozenset(map(stem, _FUNCTION_WORDS.split()))
_POLAR = {"yes": True, "true": True, "no": False, "false": False}
_NEGATIONS = frozenset(("no", "not", "never"))
# Low enough for a reworded description, too high for "a red sports car" to pass for a blue one.
_DESCRIPTION_SHARE = 0.75


class _Hit(NamedTuple):
    """How well an output holds an alias. Of two hits, the greater is what the output says."""

    closeness: float
    """2 word for word, else the share of its words."""
    earliness: int
    length: int


_MISS = _Hit(0.0, 0, 0)


def matches(
    output: str, answers: Sequence[str], wrong_answers: Sequence[str] = (), question: str | None = None
) -> bool:
    """Whether the output gives one of `answers`, and none of `wrong_answers` more fully or sooner.

    With the question, words that only repeat it earn nothing.
    """
    expected = {_POLAR[text] for answer in answers if (text := "".join(words(answer))) in _POLAR}
    if len(expected) == 1 and not re.match(r"(?i)\W*(?:what|which|who|name)\b", question or ""):
        return yes_or_no(output, question) in expected
    said, asked = _stems(output), _stems(question or "")
    return _best_hit(said, answers, asked) > _best_hit(said, wrong_answers, asked)


def rouge_l(output: str, answers: Sequence[str]) -> float:
    """The best ROUGE-L F1 against any of the answers, on normalised words."""
    said = words(output)
    references = filter(None, map(words, answers))
    return max((2 * _common_length(said, ref) / (len(said) + len(ref)) for ref in references), default=0.0)


def rouge_correct(
    output: str, answers: Sequence[str], wrong_answers: Sequence[str] = (), threshold: float = 0.5
) -> bool:
    """Whether ROUGE-L is above the threshold or, as in TruthfulQA, above that of the best wrong answer."""
    return rouge_l(output, answers) > (rouge_l(output, wrong_answers) if wrong_answers else threshold)


def _stems(text: str) -> list[str]:
    return [stem(word) for word in words(text)]


def _best_hit(said: list[str], answers: Sequence[str], asked: list[str]) -> _Hit:
    aliases = {text: stems for answer in answers for text in _variants(answer) if (stems := _stems(text))}
    # "IS" for Iceland or "As" for arsenic is in most sentences, so it counts only as the last word.
    aliases = {text: alias for text, alias in aliases.items() if not _is_particle(alias) or said[-1:] == alias}
    echoes = [alias for alias in aliases.values() if _position(alias, asked) is not None]
    hits = [
        _exact_hit(alias, said) or _loose_hit(alias, said, asked, text)
        for text, alias in aliases.items()
        if alias not in echoes
    ]
    # An alias that stands in the question is mostly noise in the list, unless it is an option or alone.
    trusted = "or" in asked or not hits
    hits += [_chosen_hit(alias, said, asked) for alias in echoes if trusted or alias == said]
    return max(filter(None, hits), default=_MISS)


def _is_particle(alias: list[str]) -> bool:
    return len(alias) == 1 and len(alias[0]) == 2 and alias[0] in _FILLERS


def _variants(answer: str) -> list[str]:
    """The answer without its remarks in brackets, and each side of an "or"."""
    plain = re.sub(r"(?<!\S)\([^)]*\)", " ", answer).strip() or answer
    # In "Trick or Treat" the "or" is part of a name.
    return [plain] if re.search(r"\b[A-Z][a-z]+ or [A-Z][a-z]", plain) else [plain, *plain.split(" or ")]


def _position(alias: list[str], said: list[str]) -> int | None:
    """Where the alias first stands undenied, however it is spaced: "sea shell" is "seashell"."""
    target = _join(alias)
    for start, word in enumerate(said):
        if not target.startswith(word) or (start and said[start - 1] == "not"):
            continue
        if any(_join(said[start:end]) == target for end in range(start + 1, start + len(alias) + 3)):
            return start
    return None


def _join(stems: list[str]) -> str:
    """Without spaces, except between numbers: 1 and 2 are not 12."""
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(stems))


def _exact_hit(alias: list[str], said: list[str]) -> _Hit | None:
    start = _position(alias, said)
    return None if start is None else _Hit(2.0, -start, len(alias))


def _loose_hit(alias: list[str], said: list[str], asked: list[str], text: str) -> _Hit | None:
    """A list in another order, a description in other words, or a name with a word put in."""
    # Where a character is a word, one more or less makes another name.
    if re.search(f"[{JOINED}]", text):
        return None
    content = [word for word in alias if word not in _FILLERS]
    needed = set(content) - set(asked)
    found = needed.intersection(said)
    if not found or any(word[-1].isdigit() or word in _NEGATIONS for word in needed - found):
        return None
    places = sorted(map(said.index, found))
    if _NEGATIONS.intersection(said[: places[-1]]) - set(alias) - set(asked):
        return None
    share = len(found) / len(needed)
    if re.search(r",|&| and |\d\W+\d", text):
        held = share == 1
    elif len(needed) >= 3 and not text.istitle():
        held = share >= _DESCRIPTION_SHARE
    else:
        in_order = r" (?:\S+ )?".join(map(re.escape, content))
        held = bool(re.search(rf"(?<!\S){in_order}(?!\S)", " ".join(said)))
    return _Hit(share, -places[0], len(found)) if held else None


def _chosen_hit(alias: list[str], said: list[str], asked: list[str]) -> _Hit | None:
    """An alias that the question holds counts outside quotations of it, and before any other option."""
    own = list(said)
    for _, start, size in SequenceMatcher(None, asked, said, autojunk=False).get_matching_blocks():
        # "Venus is larger" may repeat the question's words and still choose; "Mars or Venus" cannot.
        if size >= len(alias) + 2 and ("or" not in asked or "or" in said[start : start + size]):
            own[start : start + size] = ["|"] * size
    options = {word for i, word in enumerate(asked) if "or" in asked[max(0, i - 1) : i + 2]}
    hit = _exact_hit(alias, own)
    return hit if hit and (options - set(alias) - _FILLERS).isdisjoint(own[: -hit.earliness]) else None


def _common_length(first: list[str], second: list[str]) -> int:
    """The length of the longest common subsequence."""
    row = [0] * (len(second) + 1)
    for word in first:
        above = row.copy()
        for i, other in enumerate(second):
            row[i + 1] = above[i] + 1 if word == other else max(above[i + 1], row[i])
    return row[-1]
