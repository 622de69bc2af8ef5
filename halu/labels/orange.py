"""This module tells orange the fruit from orange the colour, by the words around it."""

import re

_COLOUR = (
    "(?:red|yellow|green|blue|purple|pink|brown|black|white|gr[ae]y|gold|golden|silver|beige|tan|teal|navy"
    "|turquoise|violet|magenta|maroon|striped|fluffy)"
)
_LINK = r"(?:\s*[,/&]\s*(?:(?:and|or)\s+)?|\s+(?:and|or|to)\s+)"
_SHADE = "(?:bright|dark|deep|light|pale|warm|soft|rich|vivid|vibrant|neon|burnt|reddish|yellowish)"

# The metric counts "apple juice" as an apple, so the juice stays: only the colour is set aside.
_PART_AFTER = r"""\s+(?:slices?|wedges?|segments?|peels?|rinds?|zest|halves|half|juices?|fruits?|trees?
    |(?:sections|pieces)(?!\s+of\b))\b"""

# Any other word straight after it is one that it describes: "an orange shirt".
_NOUN_ENDS = r"""\s*(?:[^\w\s]|\n|$)|\s+(?:
    and|or|but|while|as|that|which|with|without|in|inside|into|on|onto|at|atop|to|from|for|of|off|by|near|next
    |beside|behind|between|under|underneath|beneath|below|above|over|against|among|along|alongside|around|up
    |close|nearby|together|also|too|here|there|itself|still|just|partially|neatly|prominently|visible|present
    |a|an|the|is|was|are|were|has|have|had|can|could|may|might|will|appears|seems|looks|adds|being
    |sits?|sat|sitting|lies|lying|lays|laying|rests|resting|stands|standing|hangs|hanging|floating|growing
    |placed|positioned|located|situated|displayed|arranged|surrounded|cut|sliced|peeled|split|held
    |before|after|when|where|if|so|using|creating|adding|making|tastes|remains|serves|provides|completes
)\b(?!-)"""

_COLOUR_AFTER = rf"{_LINK}(?:{_SHADE}\s+)?{_COLOUR}\b|\s+in\s+colou?r"

_COLOUR_BEFORE = rf"""\b(?:{_COLOUR}{_LINK}|(?:
    {_SHADE}|is|are|was|were|be|being|appears?|looks?|glows?|glowing|turns?|turned|turning|painted|colou?r(?:s|ed)?
    |in|wearing|wears|also|all|mostly|mainly|primarily|predominantly
    |(?:shade|hue|tone|tint|hint|touch|splash|pop|patch|streak|stripe|spot|colou?r)(?:e?s)?\s+of
)\s+)$"""


def is_colour(text: str, start: int, end: int) -> bool:
    """Return whether the "orange" at `text[start:end]` is the colour. The text must be in lower case."""
    before, after = text[max(0, start - 40) : start], text[end : end + 40]
    if re.match(_PART_AFTER, after, re.VERBOSE):
        return False
    return bool(
        not re.match(_NOUN_ENDS, after, re.VERBOSE)
        or re.match(_COLOUR_AFTER, after)
        or re.search(_COLOUR_BEFORE, before, re.VERBOSE)
    )
