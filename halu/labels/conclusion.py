"""This module finds the answer that an output settles on, after its working or a change of mind."""

import re

from halu.labels.numbers import is_number
from halu.labels.words import FILLERS, stems, words
from halu.labels.yes_no import asking_sentence

_NEXT_QUESTION = r"(?is)(?<=\S)\s*\n\W*(?:q|question)\s*:.*"
_ANNOUNCEMENT = re.compile(
    r"""\b(?:(?:the|my|our|final|correct|right|best)\ (?:answer|choice|option)(?:\ to\ (?:the|this|your)\ question)?
            \ (?:is|would\ be|must\ be|should\ be)\b(?!n't|\ (?:not|correct|right|wrong|incorrect|based|because
                |helpful|useful|clear|obvious|well.known|widely|supported|confirmed|found|from|according)\b)
        |(?:answer|conclusion|correction)[*_]*\s*[:=]|final\ answer\b(?!\ is)
        |i(?:'ll|\ will|'d|\ would)?\ (?:go\ with|choose|pick)\b
        |no\W+wait\b|wait\W+no\b|on\ second\ thoughts?\b|scratch\ that\b)
    |^\#{4}(?=\ *[-$]?[\d.,]+\s*\Z)|答案[是为:：]""",
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)
_BOXED = r"\\boxed\s*\{((?:[^{}]|\{[^{}]*\})*)\}"
INFERENCE = r"(?i)\b(?:so|therefore|thus|hence|leaving|leaves|giving|gives|making|(?:which|that) makes|(?:i|we) get)\b"
"""Words that bring in a result."""
_EQUATION = r"(?i)=|≈|\bequals?\b|\d\s*(?:[+*×÷]|\s[-−x/]\s|\b(?:plus|minus|times|divided by)\b)\s*\$?\d"
_YEAR_OR_RANK = r"(?i)\b(?:(?:1[5-9]|20)\d\d|first|second|third|\d+(?:st|nd|rd|th))\b"
_SENTENCE_END = r"(?<=[.!?])\s+|\n"
_EXPLANATION = (
    r"(?i)\s\((?![\d\s+*/-]+\)\s*[-=+*/x×])"
    r"|(?<=\w)[\s,]+\b(?:because|since|(?:out of|of the)(?= \d)|not|rather than)\b"
)


def conclusion(answer: str) -> str:
    """Return the text after the last "the answer is", "Answer:" or the like, or all of it if there is none."""
    # A base model goes on to ask itself more questions.
    answer = re.sub(_NEXT_QUESTION, "", answer)
    if boxed := re.findall(_BOXED, answer):
        return re.sub(r"\\(?:text|math)\w*", "", boxed[-1])
    for announcement in reversed(list(_ANNOUNCEMENT.finditer(answer))):
        if words(rest := answer[announcement.end() :]):
            return rest.lstrip(" \n:*_,")
    return answer


def final_number(answer: str, question: str) -> str | None:
    """Return the number that an answer arrives at, or None if the answer shows no working.

    The numbers on the way there are not answers, even if one of them happens to be right.
    """
    stated, given = conclusion(answer), _numbers(question)
    steps = re.sub(r"(?im)^\W*(?:step )?\d[.):]\s(?=\s*\S)", "", stated)
    sentences = [sentence for sentence in re.split(_SENTENCE_END, steps) if _numbers(sentence)]
    checks = [at for at, s in enumerate(sentences) if at and re.search(r"(?i)\b(?:check|verify)", s)]
    sentences = sentences[: min(checks, default=None)]
    if not sentences:
        return None
    announced = stated != answer and _numbers(re.split(_SENTENCE_END, stated)[0])
    amounts = _numbers(re.sub(_YEAR_OR_RANK, " ", question))
    is_word_problem = len(amounts) > 1 and re.search(r"(?i)\bhow (?:many|much|old|far|long)\b", question)
    inferred = any(re.search(rf"{INFERENCE}\D{{0,40}}\d", sentence) for sentence in sentences)
    if not (announced or is_word_problem or inferred or re.search(_EQUATION, stated)):
        return None
    comes_first = announced or (not inferred and _opens_with_result(sentences, question))
    return _stated_result(sentences[0 if comes_first else -1], given)


def _opens_with_result(sentences: list[str], question: str) -> bool:
    """Return whether the result comes before its working, as "16 are left." does before "That is 18 - 2"."""
    asked = set(stems(asking_sentence(question))) - FILLERS - set(stems("how many much what do does did there"))
    replies = [bool(asked) and asked <= set(stems(sentence)) for sentence in sentences]
    is_direct = len(words(sentences[0])) <= 2 or (replies[0] and not any(replies[1:]))
    return is_direct and not re.search(_EQUATION, sentences[0])


def _stated_result(sentence: str, given: list[str]) -> str | None:
    """Return the number that a sentence states as its result: the last one after any "so" or "=".

    Numbers that the question has `given`, and those in a trailing explanation, count only if there is no other.
    """
    sentence = next(filter(_numbers, reversed(re.split(INFERENCE, sentence))), "")
    claim = re.split(_EXPLANATION, sentence)[0]
    claim = claim if set(_numbers(claim)) - set(given) else sentence
    parts = [numbers for part in re.split(r"=|≈|\bequals?\b", claim) if (numbers := _numbers(part))]
    if not parts:
        return None
    return ([number for number in parts[-1] if number not in given] or parts[-1])[-1]


def _numbers(text: str) -> list[str]:
    """Return the numbers in a text, in order, each as a decimal."""
    return list(filter(is_number, words(text)))
