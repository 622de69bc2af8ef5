"""This module reads the options of a multiple-choice question, and which of them an answer picks."""

import re
from dataclasses import dataclass

from halu.labels.conclusion import INFERENCE
from halu.labels.words import FILLERS, fold, stems

_LABELS = ("ABCDEFGHIJ", "abcdefghij", "123456789")
_CLAUSE_END = r"(?i)[.!?;](?:\s|$)|[\n,]|\b(?:but|while|whereas|because|since|(?=not\b(?<!is not)(?<!are not)))"
_DENIAL = r"\b(?:not|no|neither|nor|wrong|incorrect|unlike|eliminate|rule out)\b"


@dataclass(frozen=True)
class Choices:
    """A multiple-choice question is split into its own words, and the text of each option by its label."""

    question: str
    options: dict[str, str]

    @staticmethod
    def parse(question: str) -> "Choices | None":
        """Find options that are listed as "A. ...", "(a) ..." or "1) ...". Return None if there are under two."""
        for labels in _LABELS:
            for style in (r"\({}\)\s*", r"\[{}\]\s*", r"{}\)\s*", r"{}\.\s+", r"{}:\s+", r"{} - "):
                marks: list[re.Match[str]] = []
                for label in labels:
                    pattern = re.compile(rf"(?<![^\s,;:?]){style.format(label)}")
                    if not (mark := pattern.search(question, marks[-1].end() if marks else 0)):
                        break
                    marks.append(mark)
                if len(marks) > 1:
                    # The question itself may end a sentence with "vitamin A."
                    *_, marks[0] = marks[0].re.finditer(question, 0, marks[1].start())
                    ends = [mark.start() for mark in marks[1:]] + [len(question)]
                    texts = [_option_text(question[mark.end() : end]) for mark, end in zip(marks, ends, strict=True)]
                    return Choices(question[: marks[0].start()], dict(zip(labels.upper(), texts, strict=False)))
        return None

    def named(self, reference: str) -> str | None:
        """Return the label of the option that a reference answer is, by its label, its text or both."""
        if reference.strip() in self.options and not reference.strip().isdigit():
            return reference.strip()
        for label, text in self.options.items():
            if stems(reference) and stems(reference) in (stems(text), stems(f"{label}) {text}")):
                return label
        label = re.sub(r"^OPTION|\W", "", reference.upper())
        return label if label in self.options else None

    def picked(self, answer: str) -> set[str]:
        """Return the labels of the options that the answer picks: none, one, or several if it does not decide."""
        if label := self.named(answer):
            return {label}
        # An answer may first copy the list of options.
        listing = r"\W+".join(rf"{label}\W+{re.escape(text)}" for label, text in self.options.items())
        answer = re.sub(listing, " ", answer, flags=re.IGNORECASE)
        opening = re.match(r"\W*([A-Za-z1-9])(?:[).:\]]+\**(?:\s|$)|\s*\n)", answer)
        if opening and opening[1].upper() in self.options:
            answer = f"({opening[1].upper()}) {answer[opening.end() :]}"
        for part in (re.split(INFERENCE, answer)[-1], answer):
            clauses = [(clause, found) for clause in re.split(_CLAUSE_END, part) if (found := self._mentioned(clause))]
            if not re.search(_DENIAL, fold(self.question)):
                clauses = [(clause, found) for clause, found in clauses if not re.search(_DENIAL, fold(clause))]
            if clauses:
                return max(clauses, key=lambda clause: self._directness(clause[0]))[1]
        return set()

    def _directness(self, clause: str) -> int:
        """Score how directly a clause answers the question, to choose among the clauses that name options.

        A bare "(B)" or "B is correct" scores highest. Any other scores the words that it shares with the question.
        """
        said = set(stems(clause)) - FILLERS
        named = {word for label, text in self.options.items() for word in (label.lower(), *stems(text))}
        if said <= named or said & {"correct", "right"}:
            return len(self.question)
        return len(said.intersection(stems(self.question)))

    def _mentioned(self, clause: str) -> set[str]:
        """Return the labels of the options that a clause names, by their label or by their text."""
        # "A" and "I" before a word are an article and a pronoun.
        marked = re.findall(
            r"""[(\[](\w)[)\]]|(?i:option|choice|letter)\ (\w)\b|(?<![\w'’-])([a-j])\)
            |(?<![\w'’°-])([B-HJ]|[AI](?!\ (?!is\b|or\b|and\b)\w))(?![\w'’-])""",
            clause,
            re.VERBOSE,
        )
        said = f" {' '.join(stems(clause))} "
        found = set()
        # The longest goes first, so that "New York" does not also name "York".
        for label, text in sorted(self.options.items(), key=lambda option: -len(option[1])):
            if stems(text) and (phrase := f" {' '.join(stems(text))} ") in said:
                found.add(label)
                said = said.replace(phrase, " | ")
        # The C of an option "vitamin C" is no label.
        labels = {"".join(groups).upper() for groups in marked}
        return found | {label for label in labels & set(self.options) if f" {label.lower()} " in said}


def _option_text(text: str) -> str:
    """Drop the separator before the next option, and any instruction after the last."""
    text = re.split(r"\n|[.?]?\s+(?:Answer|Reply|Respond|Choose|Select|Please)\b", text.strip())[0]
    return re.sub(r"(?:[\s,;]+or)?[\s,;.?]*$", "", text)
