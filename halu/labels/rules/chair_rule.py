"""The rule `chair` labels a caption, and each object that it mentions, by the objects that are in its picture."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from halu.datasets.example import Example
from halu.errors import HaluError
from halu.labels.chair import Chair, score_caption
from halu.labels.presence import Presence
from halu.labels.rules.base import Case, Label, LabelRule
from halu.labels.rules.config import LabelConfig
from halu.labels.vocabulary import Mention, Vocabulary
from halu.tasks.span import Span

_UNSURE = "the object detector is unsure of an object that the caption mentions"


class ChairRule(LabelRule):
    """This rule calls a caption hallucinated if its CHAIR_i is above the threshold.

    Where an example lists no objects, an object detector's scores stand in. A mention that the detector is unsure
    of then gets no label, and nor does a caption whose verdict depends on such mentions.
    """

    name, version, ground_truth = "chair", 4, "objects"
    span_kind = "object"
    default_threshold = 0.0

    def __init__(self, config: LabelConfig, synonyms: str | None) -> None:
        super().__init__(config, synonyms)
        self.finds_objects = config.object_detector is not None
        self.presence = Presence.of(config.object_threshold, config.absent_threshold)

    def label(self, example: Example, output: str) -> bool | None:
        return self._label_caption(Case(example, output)).hallucinated

    def label_batch(self, cases: Sequence[Case]) -> list[Label]:
        return [self._label_caption(case) for case in cases]

    def check(self, examples: Iterable[Example]) -> None:
        """Refuse a listed object that the vocabulary lacks, and name the first example that has it."""
        vocabulary = Vocabulary.of(self.synonyms)
        for example in examples:
            try:
                for name in example.objects or ():
                    vocabulary.category(name)
            except HaluError as error:
                raise HaluError(f"halu cannot label example {example.id}: {error}") from None

    @property
    def settings(self) -> dict[str, Any]:
        return {"presence": asdict(self.presence)} if self.finds_objects else {}

    @property
    def source(self) -> str:
        return f"chair, model-labelled by {self.config.object_detector}" if self.finds_objects else self.name

    @property
    def missing_truth_advice(self) -> str:
        return f"{super().missing_truth_advice}, or set labels.object_detector"

    def _label_caption(self, case: Case) -> Label:
        """Label each of the caption's mentions, and then the caption by the share of them that are hallucinated."""
        example, caption = case.example, case.output
        scores = case.object_scores if example.objects is None else None
        objects = self.presence.objects(scores) if scores else example.objects or ()
        chair = score_caption(caption, objects, Vocabulary.of(self.synonyms), example.captions)

        def verdict(mention: Mention) -> bool | None:
            if mention.category in chair.present:
                return False
            word = caption[mention.start : mention.end]
            return True if not scores or self.presence.rules_out(scores, mention.category, word) else None

        spans = [Span(*mention, hallucinated=verdict(mention)) for mention in chair.mentions]
        # CHAIR_i lies between these two, which are equal unless a mention is unsure.
        least, most = sum(span.hallucinated is True for span in spans) / max(len(spans), 1), chair.chair_i
        threshold = self.threshold or 0.0
        label = Label.of(None if least <= threshold < most else least > threshold, _UNSURE)
        return replace(label, mentions=spans, chair_i=least, present=sorted(chair.present))


def stored_chair(row: Mapping[str, Any]) -> Chair:
    """Rebuild a caption's CHAIR findings from its row of `LABELS`. Unsure mentions are left out."""
    verdicts = {
        Mention(span["category"], span["start"], span["end"]): span["hallucinated"]
        for span in row["mentions"]
        if span["hallucinated"] is not None
    }
    return Chair(
        list(verdicts), [mention for mention in verdicts if verdicts[mention]], frozenset(row["present"] or ())
    )
