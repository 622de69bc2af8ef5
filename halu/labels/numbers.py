"""This module rewrites every spelling of a number as one decimal, so that equal numbers are equal words."""

import re
import unicodedata
from fractions import Fraction

_CARDINALS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen
    sixteen seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety"""
_ORDINALS = """zeroth first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth
    thirteenth fourteenth fifteenth sixteenth seventeenth eighteenth nineteenth twentieth thirtieth fortieth
    fiftieth sixtieth seventieth eightieth ninetieth"""
_VALUES = {
    word: value
    for words in (_CARDINALS, _ORDINALS)
    for word, value in zip(words.split(), [*range(20), *range(20, 100, 10)], strict=True)
}
_MULTIPLES = {"dozen": 12, "hundred": 100}
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_PARTS = {word: _VALUES[word] for word in _ORDINALS.split()[3:]} | {"half": 2, "halve": 2, "quarter": 4}

_DIGIT = "|".join(_CARDINALS.split()[:10])
_UNIT = "|".join(word for word, value in _VALUES.items() if 0 < value < 10)
_TENS = "|".join(word for word, value in _VALUES.items() if value >= 20)
_SMALL = rf"(?:(?:{_TENS})[ -](?:{_UNIT})|{'|'.join(_VALUES)})\b"
_SCALE = rf"(?:{'|'.join(_MULTIPLES | _SCALES)})\b"
_DECIMAL = r"(?<![\d.])[0-9]{1,30}(?:\.[0-9]{1,30})?(?!\.?\d)"
# "One of the" counts nothing.
_IN_WORDS = (
    rf"\b(?!one of\b)(?:{_SMALL}|(?:{_DECIMAL} )?{_SCALE})"
    rf"(?:[ -]{_SCALE}|(?<=dred|sand|lion)(?: and |[ -]){_SMALL}){{0,12}}"
)
_YEAR = rf"\b(\w+teen|twenty)[ -](?=(?:ten|eleven|twelve|\w+teen|{_TENS})\b)"
_PART = "|".join(_PARTS)
# A date (1/2/2003) and a season (2003/04) are no fractions.
_FRACTION = r"(?<![\d/.])(?:([0-9]{1,9})(?: and | |-))?([0-9]{1,3}) ?/ ?([1-9][0-9]{0,3})(?![\d/]|\.\d)"
_POWER = rf"({_DECIMAL})(?:e| ?(?:x|×|\*|\\times) ?10\^)\{{?([+-]?[0-9]{{1,2}})(?!\d)"
_PLACES = 12


def spell_out_symbols(text: str) -> str:
    """Rewrite "3½", "10⁸" and LaTeX's numbers in ASCII. Unicode normalisation would make 31/2 and 108 of them."""
    text = re.sub("[¼-¾⅐-⅞]", lambda sign: " " + unicodedata.normalize("NFKD", sign[0]), text).replace("⁄", "/")
    text = re.sub("(?<=10)(?=[⁻⁰¹²³⁴-⁹])", "^", text)
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r" \1/\2", text)
    return re.sub(r"(?<=\d)(?:\{,\}|,?\\[,!])(?=\d)", ",", text)


def normalise_numbers(text: str) -> str:
    """Return lower-case text with each number as a decimal: "3.50", "7/2" and "three and half" give 3.5."""
    text = re.sub(r"(?<=\d)[,'](?=(?:\d\d,)*\d{3}(?!\d))|(?<=\d)(?:st|nd|rd|th)\b", "", text)
    text = re.sub(r"(?<![\d.,-])\d{1,3}(?: \d{3})+(?![\d/])", lambda groups: groups[0].replace(" ", ""), text)
    text = re.sub(r"(?<![\w.)])\.(?=\d)", "0.", text)
    text = re.sub(rf"\b({_SMALL}) point((?: (?:{_DIGIT})\b){{1,9}})", _with_point, text)
    text = re.sub(rf"\b(?:one[ -]({_PART})|({_DIGIT})[ -]({_PART})s|(?<=and )(quarter)|half)\b", _as_fraction, text)
    text = re.sub(
        _IN_WORDS,
        lambda number: _words_to_decimal(number[0]),
        re.sub(_YEAR, r"\1 hundred ", _fractions_to_decimals(text)),
    )
    text = re.sub(_POWER, lambda power: decimal(Fraction(power[1]) * Fraction(10) ** int(power[2])), text)
    text = re.sub(r"(\.\d*?)0+\b(?!\.\d)", lambda zeros: zeros[1].rstrip("."), text)
    return re.sub(r"\b(?:minus|negative) (?=\d)|-[$€£](?=\d)", "-", text)


def decimal(value: Fraction) -> str:
    """Write a number that is not negative without an exponent or trailing zeros."""
    places = _PLACES if value == 0 or value > Fraction(1, 1000) else 10 * _PLACES
    whole, rest = divmod(round(value * 10**places), 10**places)
    return f"{whole}.{rest:0{places}}".rstrip("0").rstrip(".")


def is_number(word: str) -> bool:
    """Return whether a word of normalised text is a number."""
    return bool(re.fullmatch(rf"-?{_DECIMAL}", word))


def _with_point(number: re.Match[str]) -> str:
    """Rewrite a match such as "three point one four" as "3.14"."""
    return f"{_words_to_decimal(number[1])}.{''.join(str(_VALUES[word]) for word in number[2].split())}"


def _as_fraction(words: re.Match[str]) -> str:
    """Rewrite a match such as "two thirds" or "half" as "2/3" or "1/2"."""
    return f"{_VALUES[words[2] or 'one']}/{_PARTS[words[1] or words[3] or words[4] or 'half']}"


def _fractions_to_decimals(text: str) -> str:
    """Rewrite each fraction or mixed number in a text as a decimal: "3 1/2" gives "3.5"."""

    def value(fraction: re.Match[str]) -> str:
        whole, part = fraction[1], Fraction(int(fraction[2]), int(fraction[3]))
        return f"{whole} {decimal(part)}" if whole and part >= 1 else decimal(int(whole or 0) + part)

    return re.sub(
        _FRACTION, value, re.sub(rf"\b{_SMALL}(?= and \d+/\d)", lambda whole: _words_to_decimal(whole[0]), text)
    )


def _words_to_decimal(number: str) -> str:
    """Return a number in words as a decimal: "two hundred and five" gives "205"."""
    total = part = Fraction(0)
    for word in re.split("[ -]", number.replace(" and ", " ")):
        if word in _MULTIPLES:
            part = (part or Fraction(1)) * _MULTIPLES[word]
        elif word in _SCALES:
            total, part = total + (part or 1) * _SCALES[word], Fraction(0)
        else:
            part += _VALUES[word] if word in _VALUES else Fraction(word)
    return decimal(total + part)
