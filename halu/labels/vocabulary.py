"""This module holds object categories with their synonyms, and finds where a caption mentions them."""

import re
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import groupby
from typing import NamedTuple

from halu.errors import HaluError, suggestion
from halu.labels.coco_words import PAIRS, SYNONYMS
from halu.labels.orange import is_colour
from halu.labels.reasoning import mask_reasoning

# Chinese and Japanese put no spaces between words, so their characters never lengthen a word.
_LETTER = r"[^\W_\u3040-\u9fff]"
# Part of a longer word is no mention: "horse-drawn", "o'clock", "bird's-eye".
_WORD_START = rf"(?<!{_LETTER})(?<!{_LETTER}[-'’])"
_WORD_END = rf"(?!(?:(?:['’]s)?-)?{_LETTER})"

_IRREGULAR_ENDINGS = {
    "man": "men",
    "person": "people",
    "child": "children",
    "goose": "geese",
    "mouse": "mice",
    "foot": "feet",
    "tooth": "teeth",
    "knife": "knives",
    "thief": "thieves",
    "leaf": "leaves",
    "loaf": "loaves",
    "scarf": "scarves",
    "lf": "lves",
    "bus": "busses",
    "cactus": "cacti",
    "o": "oes",
}


class Mention(NamedTuple):
    """A mention says that `caption[start:end]` names an object of this category. Labelling it gives a `Span`."""

    category: str
    start: int
    end: int


class Vocabulary:
    """A vocabulary holds object categories and the words that count as each. Names are kept in lower case."""

    def __init__(self, synonyms: Iterable[tuple[str, Iterable[str]]]) -> None:
        listed: dict[str, str] = {}
        for name, words in synonyms:
            category = " ".join(name.lower().split())
            for word in filter(None, map(_normal_form, (name, *words))):
                if listed.setdefault(word, category) != category:
                    raise HaluError(
                        f"The vocabulary lists {word!r} under both {listed[word]!r} and {category!r}. "
                        "Keep it under one of them."
                    )
        if not listed:
            raise HaluError("The vocabulary is empty. Write one category a line: `name, synonym, synonym`.")
        self.categories = tuple(dict.fromkeys(listed.values()))
        pairs = {pair: name for pair, name in PAIRS.items() if name is None or name in self.categories}
        self._forms = _with_plurals(listed)
        self._forms |= {form: name for form, name in _with_plurals(pairs).items() if form not in self._forms}
        self._unspaced = {form.replace(" ", ""): name for form, name in self._forms.items()}
        self._pattern = re.compile(_WORD_START + _prefix_tree(sorted(self._forms)) + _WORD_END)

    @staticmethod
    @cache
    def coco() -> "Vocabulary":
        """Return COCO's 80 categories, with the words that CHAIR gives them."""
        return Vocabulary((name, words.split()) for name, words in SYNONYMS.items())

    @staticmethod
    @cache
    def of(synonyms: str | None) -> "Vocabulary":
        """Return the vocabulary that this text in the `synonyms.txt` format describes, or COCO's for None."""
        return Vocabulary.coco() if synonyms is None else Vocabulary.parse(synonyms)

    @staticmethod
    def parse(text: str) -> "Vocabulary":
        """Read the `synonyms.txt` format: on each line a category, then its synonyms, with commas between."""
        lines = text.removeprefix("\ufeff").splitlines()
        rows = ([word for word in line.split(",") if word.strip()] for line in lines)
        return Vocabulary((row[0], row[1:]) for row in rows if row)

    def get(self, name: str) -> str | None:
        """Return the category of an object's name or synonym, whatever its case and spacing, or None if unknown."""
        return self._forms.get(name) or self._unspaced.get(_normal_form(name).replace(" ", ""))

    def category(self, name: str) -> str:
        """Return the category of an object's name. An unknown name raises HaluError, since it cannot be checked."""
        if category := self.get(name):
            return category
        hint = suggestion(_normal_form(name), dict.fromkeys([*self.categories, *filter(self._forms.get, self._forms)]))
        raise HaluError(f"The vocabulary has no object {name!r}. {hint} Other objects need a vocabulary of your own.")

    def words(self, category: str) -> tuple[str, ...]:
        """Return every form that counts as this category, in lower case, with its own name first."""
        category = self.category(category)
        return tuple(form for form, name in self._forms.items() if name == category)

    def mentions(self, caption: str) -> list[Mention]:
        """Return every mention outside the caption's reasoning, in order and with repeats.

        Of overlapping mentions the first, then the longest, wins.
        """
        # "İ" is the one letter whose lower case is longer, which would shift the spans.
        text = mask_reasoning(caption).replace("İ", "i").lower()
        found = [(m[0] if m[0] in self._forms else _normal_form(m[0]), *m.span()) for m in self._pattern.finditer(text)]
        if "toilet" in text and any(form.startswith("toilet") for form, _, _ in found):
            found = [item for item in found if item[0] not in ("seat", "seats")]
        return [
            Mention(category, start, end)
            for form, start, end in found
            if (category := self._forms[form]) and not (form == "orange" and is_colour(text, start, end))
        ]


def read_synonyms(path: str | None) -> str | None:
    """Return the text of a vocabulary file, which may be local or on S3, or None if there is no path."""
    from halu.store.files import locate

    try:
        return locate(path).read().decode("utf-8-sig") if path else None
    except (OSError, UnicodeDecodeError) as error:
        raise HaluError(f"halu cannot read the vocabulary {path}: {error}. Check labels.vocabulary.") from error


def _normal_form(phrase: str) -> str:
    """Return a phrase as the vocabulary keeps it: in lower case, with single spaces for hyphens and underscores."""
    return " ".join(phrase.replace("İ", "i").lower().replace("-", " ").replace("_", " ").split())


def _with_plurals(words: Mapping[str, str | None]) -> dict[str, str | None]:
    """Return the mapping from words to categories, with each word's plurals added.

    Making a caption's words singular instead would turn "bus" into "bu" and "skies" into "ski".
    """
    forms = dict(words)
    for word, category in words.items():
        if word.endswith(("s", "x", "z", "ch", "sh")):
            # "skis" and "scissors" are plural already.
            plurals = [] if re.search("[^sua]s$", word) else [word + "es"]
        else:
            plurals = [re.sub("(?<=[^aeiou])y$", "ie", word) + "s"]
        plurals += [word.removesuffix(one) + many for one, many in _IRREGULAR_ENDINGS.items() if word.endswith(one)]
        for plural in plurals:
            forms.setdefault(plural, category)
    return forms


def _prefix_tree(forms: list[str]) -> str:
    """Return a pattern that matches the longest of the sorted forms. As a trie, it is faster than a flat list."""
    branches = [
        (r"(?:\s+|-)" if first == " " else re.escape(first)) + _prefix_tree([form[1:] for form in group])
        for first, group in groupby(filter(None, forms), key=lambda form: form[0])
    ]
    if not forms[0]:
        branches.append("")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
