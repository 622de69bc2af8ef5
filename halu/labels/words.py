"""This module turns text into comparable words, whatever its case, accents, articles and spelling of numbers."""

import re
import unicodedata

from halu.labels.numbers import normalise_numbers, spell_out_symbols

# I, V and X alone are more often a pronoun or a letter.
_ROMAN = {
    tens + units: str(10 * ten + unit)
    for ten, tens in enumerate(("", "x", "xx"))
    for unit, units in enumerate(("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix"))
    if len(tens + units) > 1
}

# Letters that Unicode does not decompose, and typographers' punctuation.
_ASCII_FORMS = str.maketrans(
    {"ø": "o", "ł": "l", "đ": "d", "ı": "i", "æ": "ae", "œ": "oe", "’": "'", "‘": "'", "−": "-", "&": " and "}
)

# Thai, Chinese, Japanese and Korean join words, or words and particles: there a character is a word.
JOINED = r"\u0e00-\u0e7f\u3041-\u30fa\u30fc-\u9fff\uac00-\ud7af"
# \w leaves out the vowel signs of Indian scripts.
_LETTERS = rf"(?:[^\W\d_{JOINED}]|[\u0900-\u0963\u0970-\u0dff])+(?:\+\+|#)?"
_DIGITS = r"(?:(?<![^\s=({$*])-)?\d+(?:\.\d+|s\b)?"


def fold(text: str) -> str:
    """Return the text in lower case, without accents, and with "n't" written out."""
    text = re.sub("[\u0300-\u036f\u064b-\u0652]", "", unicodedata.normalize("NFKD", text).casefold())
    text = unicodedata.normalize("NFC", text).translate(_ASCII_FORMS)
    return re.sub(r"n't\b", " not", re.sub(r"\b(?:can't|cannot)\b", "can not", text))


def words(text: str) -> list[str]:
    """Return the normalised words of a text, without articles or punctuation, and with numbers in digits."""
    # The A of "vitamin A" is no article.
    text = fold(re.sub(r"(?:\ba|(?:^|[.!?:]\s)\s*A) (?=[\w\"'])", " ", spell_out_symbols(text)))
    text = re.sub(r"(?<=s)'s\b|(?<=\w)'(?=s\b)", "", text)
    text = re.sub(r"\b(?:[a-z]\.){2,}", lambda initials: initials[0].replace(".", "") + " ", text)
    text = normalise_numbers(re.sub(" +", " ", text))
    found = re.findall(f"[{JOINED}]|{_DIGITS}|{_LETTERS}", text.replace("%", " percent "))
    return [_ROMAN.get(word, word) for word in found if word not in ("an", "the")] or found


def stem(word: str) -> str:
    """Take off the commonest English endings. Spelling distance would confuse Austria and Australia."""
    word = re.sub(r"(?<=\w\w)ies$", "y", word)
    word = re.sub(r"(?<=[a-z]{3})(?:(?<=[sxz])es|(?<=[cs]h)es|(?<!s)s)$", "", word)
    return re.sub(r"(?<=[a-z]{5})(?:ing|ed)$", "", word)


def stems(text: str) -> list[str]:
    """Return the words of a text, each without its ending."""
    return [stem(word) for word in words(text)]


FILLERS = frozenset(
    stems("of in on at to for from by with into and or as is are was were be it its his her their")
    + stems("that this who which when")
)
"""The stems of function words, which say nothing of an answer's content."""
