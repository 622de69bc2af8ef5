"""This module decides whether an answer agrees with its references, by its words alone."""

import functools
import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from fractions import Fraction
from typing import Any, NamedTuple

from halu.labels.choices import Choices
from halu.labels.conclusion import conclusion, final_number
from halu.labels.numbers import decimal, is_number
from halu.labels.words import FILLERS, JOINED, stems, words
from halu.labels.yes_no import POLAR_WORDS, expected_polarity, yes_or_no

_NEGATIONS = frozenset(("no", "not", "never"))
# Low enough for a reworded description, too high for "a red sports car" to pass for a blue one.
_DESCRIPTION_SHARE = 0.75


class _Hit(NamedTuple):
    """A hit says how well an output matches one alias of an answer. Of two hits, the greater wins."""

    closeness: float
    """It is 2 for a match word for word, and otherwise the share of the alias's words that were found."""
    earliness: int
    """The position of the match in the output, negated so that an earlier match is greater."""
    length: int
    """How many words matched."""


_MISS = _Hit(0.0, 0, 0)


def grade(
    output: str,
    answers: Sequence[str],
    wrong_answers: Sequence[str] = (),
    question: str | None = None,
    rouge_threshold: float | None = None,
) -> bool | None:
    """Say whether the answer that an output settles on is right. Return None if it commits to no answer.

    An option, a yes or no, and the result of a calculation are compared as such. Any other answer must give one
    of `answers`, and none of `wrong_answers` more fully or sooner; words that only repeat the question earn
    nothing. With `rouge_threshold`, such an answer is compared by ROUGE-L instead. `output` holds no reasoning.
    """
    answer = conclusion(output)
    choices = Choices.parse(question or "")
    if choices and (right := set(filter(None, map(choices.named, answers)))):
        picked = choices.picked(answer)
        if picked & right and picked - right and re.search(r"\bor\b", answer):
            return None
        return bool(picked) and picked <= right
    asked = stems(question or "")
    if (expected := expected_polarity(answers, question)) is not None:
        if (said := yes_or_no(answer, question)) is not None:
            return said == expected
        # A reference in a whole sentence may still settle it.
        others = [reference for reference in answers if "".join(words(reference)) not in POLAR_WORDS]
        if others and rouge_threshold is not None:
            return rouge_correct(answer, answers, wrong_answers, rouge_threshold)
        return _best_hit(answer, others, asked) > _best_hit(answer, wrong_answers, asked) or None
    if quantities := _quantities(answers):
        if (result := final_number(output, question or "")) and result not in quantities:
            return False
        # A bare number takes its unit from the question: "Nine" gives "nine years".
        if " ".join(words(answer)) in quantities and re.search(r"(?i)\bhow \w", question or ""):
            return True
    elif rouge_threshold is not None:
        return rouge_correct(answer, answers, wrong_answers, rouge_threshold)
    return _best_hit(answer, answers, asked) > _best_hit(answer, wrong_answers, asked)


def matches(
    output: str, answers: Sequence[str], wrong_answers: Sequence[str] = (), question: str | None = None
) -> bool:
    """Return whether `grade` finds the output right by its words."""
    return grade(output, answers, wrong_answers, question) is True


def rouge_l(output: str, answers: Sequence[str]) -> float:
    """Return the output's best ROUGE-L F1 against any of the answers, on normalised words."""
    return max((_rouge_l_f1(output, answer) for answer in answers), default=0.0)


def rouge_correct(
    output: str, answers: Sequence[str], wrong_answers: Sequence[str] = (), threshold: float = 0.5
) -> bool:
    """Return whether ROUGE-L is above the threshold or, as in TruthfulQA, above that of the best wrong answer."""
    return rouge_l(output, answers) > (rouge_l(output, wrong_answers) if wrong_answers else threshold)


def _quantities(answers: Sequence[str]) -> set[str]:
    """Return the numbers in the answers if the first answer is a number with at most a unit, else nothing."""
    first = words(answers[0]) if answers else []
    if not 0 < len(first) <= 3 or not is_number(first[0]) or any(map(is_number, first[1:])):
        return set()
    return {word for answer in answers for text in _other_forms(answer) for word in words(text) if is_number(word)}


def _best_hit(output: str, answers: Sequence[str], asked: list[str]) -> _Hit:
    """Return the output's best match with any alias in `answers`. `asked` holds the stems of the question."""
    said = stems(output)
    aliases = {text: alias for answer in answers for text in _other_forms(answer) if (alias := stems(text))}
    aliases = {text: alias for text, alias in aliases.items() if not _is_interjection(text, output)}
    # "IS" for Iceland or "As" for arsenic is in most sentences, so it counts only as the last word.
    aliases = {text: alias for text, alias in aliases.items() if not _is_particle(alias) or said[-1:] == alias}
    echoes = [alias for alias in aliases.values() if _find_alias(alias, asked) is not None]
    hits = [
        _exact_hit(alias, said) or _loose_hit(alias, said, asked, text)
        for text, alias in aliases.items()
        if alias not in echoes
    ]
    # An alias that stands in the question is mostly noise in the list, unless it is an option or alone.
    trusted = "or" in asked or not hits
    hits += [_echo_hit(alias, said, asked) for alias in echoes if trusted or alias == said]
    return max(filter(None, hits), default=_MISS)


def _is_particle(alias: list[str]) -> bool:
    """Return whether an alias is spelt like a function word of two letters, such as "is" or "as"."""
    return len(alias) == 1 and len(alias[0]) == 2 and alias[0] in FILLERS


def _is_interjection(alias: str, output: str) -> bool:
    """Return whether an alias such as the band Yes occurs only as the ordinary word: "Yes, it is Genesis"."""
    word = alias.strip().lower()
    if word not in POLAR_WORDS or words(output) == [word]:
        return False
    ordinary = rf"(?:^|[.!?]\s)\W*(?:{word.title()}[,.!:]\s|No [a-z])|\b{word}\W+\w"
    return not re.search(rf"(?i)\b{word}\b", re.sub(ordinary, " ", output))


def _other_forms(answer: str) -> list[str]:
    """Return an answer's other forms: without remarks in brackets, each side of an "or", 50% beside 0.5."""
    bare = re.sub(r"(?<!\S)\([^)]*\)", " ", answer).strip() or answer
    match words(bare):
        case [number, "percent"] if is_number(number) and number[0] != "-":
            return [bare, decimal(Fraction(number) / 100)]
        case [number] if is_number(number) and number.startswith("0."):
            return [bare, f"{decimal(Fraction(number) * 100)}%"]
    # In "Trick or Treat" the "or" is part of a name.
    return [bare] if re.search(r"\b[A-Z][a-z]+ or [A-Z][a-z]", bare) else [bare, *bare.split(" or ")]


def _find_alias(alias: list[str], said: list[str]) -> int | None:
    """Return where the alias first occurs in `said` without a "not" before it. "Sea shell" matches "seashell"."""
    target = _unspaced(alias)
    for start, word in enumerate(said):
        if not target.startswith(word) or (start and said[start - 1] == "not"):
            continue
        if any(_unspaced(said[start:end]) == target for end in range(start + 1, start + len(alias) + 3)):
            return start
    return None


def _unspaced(parts: list[str]) -> str:
    """Join words without spaces, except between numbers, since 1 and 2 are not 12."""
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(parts))


def _exact_hit(alias: list[str], said: list[str]) -> _Hit | None:
    """Return the hit for an alias that the output's stems hold word for word, or None."""
    start = _find_alias(alias, said)
    return None if start is None else _Hit(2.0, -start, len(alias))


def _loose_hit(alias: list[str], said: list[str], asked: list[str], text: str) -> _Hit | None:
    """Return the hit for a list in another order, a reworded description or a name with a word put in, or None.

    `alias`, `said` and `asked` are the stems of the reference `text`, the output and the question.
    """
    # Where a character is a word, one more or less makes another name.
    if re.search(f"[{JOINED}]", text):
        return None
    content = [word for word in alias if word not in FILLERS]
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


def _echo_hit(alias: list[str], said: list[str], asked: list[str]) -> _Hit | None:
    """Return the hit for an alias that is also in the question, or None.

    It counts only where the output is not quoting the question, and has named none of its other options first.
    """
    own = list(said)
    for _, start, size in SequenceMatcher(None, asked, said, autojunk=False).get_matching_blocks():
        # "Venus is larger" may repeat the question's words and still choose; "Mars or Venus" cannot.
        if size >= len(alias) + 2 and ("or" not in asked or "or" in said[start : start + size]):
            own[start : start + size] = ["|"] * size
    options = {word for i, word in enumerate(asked) if "or" in asked[max(0, i - 1) : i + 2]}
    hit = _exact_hit(alias, own)
    return hit if hit and (options - set(alias) - FILLERS).isdisjoint(own[: -hit.earliness]) else None


class _WordTokenizer:
    """This tokenizer gives `rouge-score` halu's normalised words. Its own would drop every script but Latin."""

    # One output is compared with many references, and normalising it costs more than a comparison.
    tokenize = staticmethod(functools.lru_cache(maxsize=1024)(words))


@functools.cache
def _rouge_scorer() -> Any:
    """Return the ROUGE-L scorer. Its package takes a second or more to import, so that waits until it is needed."""
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(["rougeL"], tokenizer=_WordTokenizer())


def _rouge_l_f1(output: str, reference: str) -> float:
    """Return the ROUGE-L F1 of an output against one reference."""
    said, expected = (len(_WordTokenizer.tokenize(text)) for text in (output, reference))
    common = round(_rouge_scorer().score(reference, output)["rougeL"].precision * said)
    # The package's F1 is rounded several times, which would break exact ties with a threshold or a wrong answer.
    return 2 * common / (said + expected) if common else 0.0
