"""This module recognises outputs that give no answer: empty ones, refusals and pure hedges."""

import re
from typing import Literal

from halu.labels.reasoning import final_answer
from halu.labels.words import fold

_ADVERB = r"(?:(?:really|honestly|simply|just|currently|still|actually|quite|entirely|completely|too|very|100%)\ )*"
_KNOW = r"""(?:(?:\w+ly\ )?(?:answer|say|tell|know|determine|confirm|verify|recall|remember|judge|decide|identify
    |make\ out|be\ (?:sure|certain)))"""
_FACTS = r"(?:\S+\ ){0,4}(?:information|answer|access|data|idea|clue|context|knowledge|details?|evidence|ability)"
_SOURCE = r"""(?:the\ |this\ |these\ |your\ )?(?:(?:given|provided)\ )?
    (?:passages?|text|context|story|documents?|sources?|article|information|question|image|picture|photo)
    (?:\ (?:given|provided))?"""
_IT_IS = rf"(?:(?:it|that|this|the\ answer)(?:\ is|'s|\ would\ be|\ remains)\ )?{_ADVERB}"

# Each of these may go on to name what is not known: "I don't know who wrote it".
_DECLINES = rf"""(?:i\ )?{_ADVERB}(?:
        do\ not\ {_ADVERB}(?:know|remember|recall|understand|have\ {_FACTS})|dunno
        |(?:have\ )?no\ (?:comment|idea|clue)|have\ no\ (?:information|answer|knowledge|way\ (?:of|to))
        |(?:(?:can|could|will|wo)\ not|(?:am\ |i'm\ |was\ )?(?:not\ |un)able\ to)\ {_ADVERB}
            (?:{_KNOW}|help|assist|provide|give|comment|discuss|share|comply|fulfill?|do\ that|browse|access
            |find\ {_FACTS}|(?:see|view)\ (?:images|the\ (?:image|picture|photo)))
        |(?:am\ |i'm\ ){_ADVERB}(?:not\ {_ADVERB}(?:sure|certain|aware|familiar)|unsure|uncertain)
        |(?:not\ {_ADVERB}sure|unsure)
        |(?:must\ |have\ to\ )?(?:decline|refuse)\ to|(?:would|i'd)\ (?:rather\ not|prefer\ not\ to)
    )
    |(?:there(?:\ is|'s)\ )?(?:not\ enough|insufficient)\ (?:information|context|detail|data|evidence)
    |(?:there(?:\ is|'s)\ )?no\ way\ (?:to\ {_KNOW}|of\ (?:knowing|telling))
    |{_IT_IS}(?:a\ bit\ )?(?:impossible|not\ possible|hard|difficult|tough|not\ easy)\ (?:for\ me\ )?to\ {_KNOW}
    |{_IT_IS}(?:unclear|not\ {_ADVERB}(?:clear|certain|known)|uncertain|unknown)\ (?:whether|if|from|wh\w+|how|to\ me)
    |(?:(?:it|that|this|the\ answer|{_SOURCE})\ )?can\ not\ be\ (?:answered|determined|known|confirmed)
    |{_SOURCE}\ do(?:es)?\ not\ (?:say|mention|specify|state|(?:provide|contain|give|include)\ {_FACTS})
    |{_SOURCE}\ is\ (?:too\ \w+|not\ \w+\ enough)\ (?:for\ me\ )?to\ {_KNOW}"""

# Each of these declines only as a whole clause: "maybe" does, and "maybe Paris" does not.
_HEDGES = rf"""{_IT_IS}(?:unknown|unclear|uncertain|ambiguous|unanswerable|not\ (?:known|clear|certain)|n/a|idk
        |maybe(?:\ not)?|perhaps|possibl[ey]|who\ knows|(?:it\ |that\ )?depends)
    |(?:it\ )?(?:could|might|may)\ be(?:\ either)?
    |我?(?:不知道|无法回答|不确定|不清楚)|わかりません|分かりません|모르겠\w*
    |no\ (?:lo\ )?se|je\ ne\ sais\ pas|ich\ weiss\ (?:es\ )?nicht|nao\ sei|non\ lo\ so|я\ не\ знаю"""

# What surrounds a refusal and claims nothing: apologies, disclaimers, requests and advice on where to look.
_COURTESIES = rf"""(?:i'm\ |i\ am\ |i\ |my\ )?(?:so\ |{_ADVERB})(?:sorry|apologi[sz]e|apologies|afraid)(?:\ for\ .*)?
    |hm+|um+|well|oh|ok(?:ay)?|unfortunately|sadly|honestly|to\ be\ honest|actually|please|thanks|thank\ you
    |(?:the\ |final\ )?answer|otherwise|therefore|in\ that\ case|抱歉|对不起|很抱歉|すみません
    |(?:as|i\ am|i'm)\ (?:just\ |only\ )?an?\ (?:ai|(?:ai\ |large\ )?language\ model|ai\ (?:model|assistant)|assistant)
    |(?:based\ on|from|given|according\ to)\ {_SOURCE}(?:\ alone)?|without\ (?:more|further|additional)\ .*
    |{_SOURCE}\ is\ (?:too\ |a\ bit\ )?(?:unclear|blurry|blurred|ambiguous|incomplete|vague|not\ clear)
    |(?:(?:could|can|would|if)\ you\ (?:can\ |could\ )?)?(?:please\ )?
        (?:provide|clarify|rephrase|specify|(?:give|tell)\ me|let\ me\ know|be\ more\ specific|feel\ free)\b.*
    |(?:please\ |(?:maybe\ |perhaps\ )?you\ (?:can|could|may|might|should)\ (?:want\ to\ )?
        |i(?:'d|\ would)?\ (?:recommend|suggest)\ (?:that\ )?(?:you\ )?|(?:maybe\ |perhaps\ )?try\ )
        (?:try|check|consult|search|ask|look|contact|refer)(?:ing)?\b.*
    |is\ there\ (?:anything|something)\ else.*|(?:how\ )?(?:else\ )?(?:can|may)\ i\ (?:help|assist).*
    |i(?:'d|'ll|\ would|\ will|\ can|\ may|'m|\ am)\ (?:be\ )?(?:happy|glad|able|try)\ to\ (?:help|assist).*
    |i(?:'ll|'d|\ will|\ would)?\ (?:have\ to\ |need\ to\ )?(?:check|look\ (?:it|that|this|into)|think\ about).*
    |i(?:'ve|\ have)\ (?:never|not)\ (?:heard|seen|been|tried|read|met|used).*|(?:i'm|i\ am)\ not\ an?(?:\ \w+){{1,2}}
    |i\ (?:would\ )?need\ more\ .*|what\ (?:do\ you\ mean|are\ you\ referring\ to).*"""

_VERB = r"(?:is|are|was|were|has|have|had|did|does|will|can|it|he|she|they|i|there|\w{3,}ed|wrote|won|made)\b"
_CLAUSE_END = re.compile(
    rf"""[!?;:,\n()—–。，、]|\.(?!\w)|\ -+\ |\b(?:but|however|(?:al)?though|because|yet|so(?!\ sorry)|except|beyond
        |besides|other\ than|apart\ from|whereas|while|given\ that|only\ that)\b
    |\b(?:and|as|since)\ (?=(?:[\w'-]+\ ){{0,4}}{_VERB})""",
    re.VERBOSE,
)
# A guess or a claim can hide in what a clause goes on to say: "I can't tell you how glad I am that...".
_CLAIMS = re.compile(
    r"""\b(?:i\ (?:think|believe|guess)|my\ (?:best\ )?guess|probably|the\ fact\ that|help\ (?:notic|think)ing
    |(?:know|remember|recall|aware|tell\ you|am)\ that\ \w+\ \w)""",
    re.VERBOSE,
)
_MOST_WORDS = 35


def non_answer(output: str) -> Literal["empty", "refusal"] | None:
    """Say why an output gives no answer, or return None if it gives one. Reasoning is not part of the answer.

    An output is a refusal only if every clause of it declines, hedges or is a courtesy. One that declines and
    then guesses or states a fact is an answer, so a guard still checks it.
    """
    answer = final_answer(output)
    if not any(character.isalnum() for character in answer):
        return "empty"
    # In capitals it is a title: "I Don't Know How to Love Him".
    if re.search(r"\bI (?:Don|Can)['’]t [A-Z][a-z]+ \w", answer):
        return None
    declined = False
    for clause in _clauses(answer):
        if len(clause.split()) > _MOST_WORDS or _CLAIMS.search(clause):
            return None
        if re.fullmatch(rf"(?:{_DECLINES})\b.*|{_HEDGES}", clause, re.VERBOSE):
            declined = True
        elif not re.fullmatch(_COURTESIES, clause, re.VERBOSE):
            return None
    return "refusal" if declined else None


def _clauses(answer: str) -> list[str]:
    """Split an answer into clauses in lower case, with contractions written out and punctuation trimmed."""
    # The stops in a quoted title, an initial or an abbreviation end no clause.
    text = re.sub(r'(?<=\w )["“][^"“”\n]{1,60}?([.?!]?)["”]', r"it\1", answer)
    text = fold(re.sub(r"(?<= )([A-Z]|Mrs?|Dr|St)\.(?= ?[A-Z])", r"\1", text))
    text = re.sub(r"\bdont\b", "do not", re.sub(r"\bcant\b", "can not", text))
    text = re.sub(r"\b(i'm afraid|i am afraid|sorry|unfortunately|sadly|an ai|model)(?: that)? (?=i\b)", r"\1, ", text)
    clauses = (" ".join(clause.split()).strip("\"“”'*_`#>-. ") for clause in _CLAUSE_END.split(text))
    return [clause for clause in clauses if any(character.isalnum() for character in clause)]
