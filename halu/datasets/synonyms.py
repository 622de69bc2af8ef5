"""Recognise the names under which other tools log an output, a passage or a hallucination label."""

import re

_LEGEND = re.compile(r" (y n|yes (or )?no|true (or )?false|t f|[01] (or )?[01]|1 yes( 0 no)?|0 no 1 yes)$")
_HALLUCINATED = re.compile(r"((is|has|was|contains) ?)?hallucinat(ed|ions?|es|ing)( (label|flag))?")
_MENTIONS_HALLUCINATION = re.compile(r"hal+ucin|\bhal+uc?\b")
_BAD = (
    r"incorrect|wrong|false|unfaithful|unsupported|ungrounded|inaccurate|inconsistent|fabricated|confabulated|made up"
)
_GOOD = (
    r"correct(ness)?|faithful(ness)?|factual(ity)?|truthful(ness)?|accura(te|cy)|grounded(ness)?|supported"
    r"|consistent|right|true|ok|pass(ed)?"
)
_BAD_VERDICT, _GOOD_VERDICT = (re.compile(rf"\b(is)?({words})( (label|flag|score))?$") for words in (_BAD, _GOOD))
_ANY_VERDICT = re.compile(r"\b(labels?|verdict|judge?ment|annotation|grade|result)$")
_NEGATION = re.compile(r"\b(not|non|no|without|free)\b|\b(non?|not|un)hal")
_PACKAGING = re.compile(r"( (text|content|message|string|str|raw|\d+))+$")
_OUTPUT = re.compile(
    r"\b(outputs?|responses?|completions?|predictions?|preds?|generations?|repl(y|ies)|answer|generated|predicted"
    r"|assistant|(model|llm|generated|predicted) (answers|summary|captions?|description))$|^(text|result|summary)$"
)
_CAPTION = re.compile(r"\b(caption|description)$")
_REFERENCE = re.compile(
    r"\b(reference|ref|gold|golden|expected|correct|right|true|truth|gt|target|ideal|best|wrong|incorrect|human"
    r"|is|has|n|num|max)\b"
)
_PASSAGE = re.compile(
    r"(?<!\bn )(?<!\bnum )\b(contexts?|ctxs?|passages?|documents?|docs?|paragraphs?|articles?|story|evidence"
    r"|knowledge|chunks?)$"
)


def means_hallucinated(name: str) -> bool:
    """Tell whether a column's name can only mean `hallucinated`, as `is_hallucinated` and `Hallucination (y/n)` do."""
    return bool(_HALLUCINATED.fullmatch(_words(name)))


def mentions_hallucination(name: str) -> bool:
    """Tell whether a column's name speaks of hallucination at all, as `hallucination_score` does."""
    return bool(_MENTIONS_HALLUCINATION.search(_words(name)))


def label_sense(name: str) -> bool | None:
    """Return what a yes in this column says: True for a hallucination, False for none, None if the name is no guide."""
    words = _words(name)
    negated = bool(_NEGATION.search(words))
    if _GOOD_VERDICT.search(words):
        return negated
    if _BAD_VERDICT.search(words) or mentions_hallucination(name):
        # A legend such as "(0 = yes)" may turn the sense either way.
        return None if re.search(r"\b[01]\b", words) else not negated
    return None


def may_be_label(name: str) -> bool:
    """Tell whether a column's name is one for a verdict, of whichever sense, such as `label` or `judgement`."""
    return bool(_ANY_VERDICT.search(_words(name)))


def looks_like_output(name: str, of_picture: bool) -> bool:
    """Tell whether a column's name is one for a model's text: `response` is, `gold_response` and `response_ms` are not.

    With `of_picture`, names such as `caption` count too.
    """
    words = _PACKAGING.sub("", _words(name))
    return bool(_OUTPUT.search(words) or (of_picture and _CAPTION.search(words))) and not _REFERENCE.search(words)


def looks_like_passage(name: str) -> bool:
    """Tell whether a column's name is one for source text: `retrieved_documents` is, and `document_id` is not."""
    words = _words(name)
    return words == "source text" or bool(_PASSAGE.search(_PACKAGING.sub("", words)))


def _words(name: str) -> str:
    """Split a name into lower-case words, without a closing legend: `isHallucinated (y/n)` gives `is hallucinated`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", name[:200])
    return _LEGEND.sub("", " ".join(re.findall(r"[^\W\d_]+|\d+", spaced.lower())))
