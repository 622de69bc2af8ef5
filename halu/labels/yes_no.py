"""This module recognises yes/no questions, and reads the replies to them."""

import re
from collections.abc import Sequence

from halu.labels.words import FILLERS, fold, stems, words

POLAR_WORDS = {"yes": True, "true": True, "no": False, "false": False}

_AUXILIARY = "is|are|was|were|am|do|does|did|has|have|had|can|could|will|would|shall|should|may|might|must"
_ASKS_OPENLY = r"""\b(?:what|which|who|whom|whose|where|when|why|how)\b|__|\b(?:is|was|of|by|called|for)\W*$(?<![.?])
    |^\W*(?:name|give|state|identify|complete|translate|spell|write)\b"""
_POLITE = r"\b(?:can|could|would|will|do) you (?:please )?(?:tell me|know|remember|recall|say|(?=name|give|identify))"
_EITHER = r"\b(?:yes\W*(?:or|and|/)\W*no|true\W*(?:or|/)\W*false)\b"

# "No" is an answer on its own, or before a new clause. In "no doubt" and "no dog" it is not.
_YES_OR_NO = r"""\b(?P<yes>yes|yeah|yep|yup)\b
    |\b(?:nope|nah|no(?=\s*(?:[^\w\s'-]|\n|$)|\s+(?:-|there|it|i|he|she|they|the|because)\b))
    |^\W*(?:(?P<true>(?:true|correct)\b|是|对|有|はい)|(?:false|incorrect)\b|不|没|否|いいえ)"""
_NEGATION = r"""\b(?:no|not(?!\s+only)|never|none|neither|nor|nothing|nobody|absent|false|incorrect|lacks?|unlikely
    |doubt|negative)\b|没有|不是"""
_ASSURANCE = r"\b(?:no|not\s+any|without(?:\s+a)?)\s+(?:doubt|question|denying)\b"
_HEDGE = r"""\b(?:maybe|perhaps|possibl[ey]|possibility|potentially|conceivabl[ey]|whether|if|depend\w*|either|unclear
    |uncertain|unsure|unknown|ambiguous|inconclusive|sometimes|chance|might|may|could(?!\ not)|no\ (?:idea|way\ to)
    |not\ (?:\w+\ ){0,2}(?:sure|certain|clear|clearly|know|tell|say|determine|confirm|necessarily|enough|rule)
    |(?:hard|difficult|impossible|unable)\ to)\b"""
_AGREEMENT = f"""sure certainly absolutely definitely indeed course right correct true affirmative so probably likely
    {_AUXILIARY.replace("|", " ")}"""
_AGREES = frozenset(stems(_AGREEMENT))
_SCENERY = """i you he she they we there here any some one all really most very think believe see seen visible present
    appear seem show shown contain image imange picture photo photograph scene statement claim answer tell me"""
_NO_TOPIC = FILLERS | _AGREES | frozenset(stems(_SCENERY))


def expected_polarity(answers: Sequence[str], question: str | None) -> bool | None:
    """Return True or False if the right answer is a yes or a no, and None if the question is of another kind.

    "Yes" is also a band and "NO" is Norway's code, so the question's form decides.
    """
    # A reference may go on after its verdict: "No, it is dry".
    openings = [words(answer.partition(",")[0]) for answer in answers]
    if len(expected := {POLAR_WORDS[said[0]] for said in openings if len(said) == 1 and said[0] in POLAR_WORDS}) != 1:
        return None
    asked = re.sub(_POLITE, "", asking_sentence(question))
    # "When it rains, is the street wet?" asks for a yes or a no. "Which band, would you say, is it?" does not.
    opens_openly = re.match(rf"\W*(?:wh(?:at|ich|o|om|ose|y)|how|(?:when|where) (?:{_AUXILIARY}))\b", asked)
    ends_closed = re.search(rf"(?:^|[,:;])\W*(?:{_AUXILIARY}|if|whether)\b(?!.*\bwh(?:at|ich)\b)[^,:;]*$", asked)
    is_closed = re.match(rf"\W*(?:{_AUXILIARY})\b", asked) or (ends_closed and not opens_openly)
    if not question or is_closed or re.search(_EITHER, fold(question)):
        return expected.pop()
    # What remains may be a claim to be checked, such as "Oslo is in Norway."
    all_polar = all(said[0] in POLAR_WORDS for said in openings if said)
    return expected.pop() if all_polar and not re.search(_ASKS_OPENLY, asked, re.VERBOSE) else None


def yes_or_no(reply: str, question: str | None = None) -> bool | None:
    """Read a reply as a yes or a no. Return None if it hedges, only asks, or speaks of something else.

    A reply without either word counts if it states or denies what the question asks: to "Is the street wet?",
    "The street is wet" is a yes, and "The street is dry" is left unread.
    """
    text = re.sub(r"(?:^|(?<=[.!?\n]))[^.!?\n]*\?", " ", fold(reply))
    text = re.sub(_ASSURANCE, " surely ", re.sub(_EITHER, " either ", text))
    if re.search(r"\bmaybe\W+(?:yes|no)\b", text):
        return None
    sentences = [_without_hedges(sentence) for sentence in re.split(r"[.!;\n]|\b(?:but|however|(?:al)?though)\b", text)]
    if said := re.search(_YES_OR_NO, ". ".join(filter(None, sentences)), re.VERBOSE):
        return bool(said["yes"] or said["true"])
    # "Isn't it wet?" asks the same as "Is it wet?".
    asked = re.sub(r"^(\W*\w+) not\b|\bor not\b", r"\1", re.sub(_EITHER, " ", asking_sentence(question)))
    asked, asks_denial = re.subn(_NEGATION, " ", asked, flags=re.VERBOSE)
    topic = set(stems(asked)) - _NO_TOPIC
    # "There is a cat and no dog" says yes to one question and no to another.
    clauses = [clause for sentence in sentences for clause in re.split(r",|\b(?:and|with|while|which)\b", sentence)]
    for statement in filter(words, clauses + sentences):
        rest, denials = re.subn(_NEGATION, " ", statement, flags=re.VERBOSE)
        said_words = set(stems(rest))
        content = said_words - _NO_TOPIC - {"surely"}
        # "There is not" and "It is" leave out what they speak of.
        elliptical = content <= topic if denials else not content and (said_words & _AGREES or "surely" in said_words)
        if topic <= said_words:
            return bool(denials) == bool(asks_denial)
        if elliptical and (denials or statement in sentences):
            return not denials
    return None


def asking_sentence(question: str | None) -> str:
    """Return the sentence that asks, without a passage before it or an instruction after it."""
    text = fold(question or "").strip()
    questions = re.findall(r"(?:[^.?!\n]|\.(?=\S)|(?<=\b\w)\.|(?<=\b(?:dr|mr|st))\.)+\?", text)
    return questions[-1] if questions else text


def _without_hedges(sentence: str) -> str:
    """Cut a sentence before its first clause that hedges: "Yes, it may be" keeps its yes."""
    clauses = re.split(r"(?<=,)|(?=\b(?:and|because|which)\b)", sentence)
    hedged = [at for at, clause in enumerate(clauses) if re.search(_HEDGE, clause, re.VERBOSE)]
    # "Yes it may" has no comma.
    kept = "".join(clauses[: min(hedged, default=None)]).strip()
    return kept or "".join(re.findall(r"^\W*(yes|no(?= (?:it|there|you|he|she|they)\b))\b", sentence))
