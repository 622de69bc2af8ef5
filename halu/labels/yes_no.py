"""Reads a reply to a yes/no question."""

import re

from halu.labels.stance import non_answer
from halu.labels.words import fold, words

# "No" is an answer on its own, or before a new clause. In "no doubt" and "no dog" it is not.
_YES_OR_NO = r"""\b(?P<yes>yes|yeah|yep)\b
    |\b(?:nope|no(?=\s*(?:[^\w\s'-]|\n|$)|\s+(?:-|there|it|i|he|she|they|the)\b))
    |^\W*(?:(?P<true>(?:true|correct)\b|是|对|有|はい)|(?:false|incorrect)\b|不|没|否|いいえ)"""
_CLAUSE_END = r"[.!;\n]|\b(?:but|and|with|while|which|(?:al)?though)\b"
_NEGATION = r"\b(?:no|not(?!\s+only)|never|none|neither|nor|nothing|nobody|absent|false|lacks?)\b|没有|不是"
_ASSURANCE = r"\b(?:no|not\s+any)\s+(?:doubt|question|denying)\b"


def yes_or_no(text: str, question: str | None = None) -> bool | None:
    """Read a reply to a yes/no question. As in POPE, a statement that denies nothing is a yes.

    None if it declines, says nothing or only asks.
    """
    if non_answer(text):
        return None
    statements = re.sub(rf"(?:^|(?<=[.!?\n]))[^.!?\n]*\?|{_ASSURANCE}|\b(?:yes or no|true or false)\b", " ", fold(text))
    if said := re.search(_YES_OR_NO, statements, re.VERBOSE):
        return bool(said["yes"] or said["true"])
    clauses = [clause for clause in re.split(_CLAUSE_END, statements) if words(clause)]
    if not clauses:
        return None
    # "There is a cat but no dog" says yes to one question and no to another.
    topic = set(words(question or "")) - {"is", "are", "there", "in", "this", "image", "picture", "photo"}
    return not re.search(_NEGATION, max(clauses, key=lambda clause: len(topic.intersection(words(clause)))))
