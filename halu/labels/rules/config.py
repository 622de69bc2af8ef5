"""This module holds the `labels` section of an experiment."""

from dataclasses import dataclass

from halu.errors import HaluError, suggestion
from halu.labels.judge import check_judge_url
from halu.labels.presence import Presence
from halu.plugins import names_a_plugin

DEFAULT_OBJECT_DETECTOR = "facebook/detr-resnet-50"
RULE_NAMES = ("auto", "given", "chair", "match", "rouge", "judge")


@dataclass(frozen=True)
class LabelConfig:
    """These settings choose a label rule and tune it. docs/labels.md describes each."""

    rule: str = "auto"
    """One of `RULE_NAMES`, or `FILE.py:NAME` for a user's own rule."""
    threshold: float | None = None
    """A caption is hallucinated above this CHAIR_i; an answer is right above this ROUGE-L."""
    vocabulary: str | None = None
    """A file in the synonyms.txt format, in place of COCO's categories."""
    object_detector: str | None = None
    """A model that supplies the objects of photos that have none listed."""
    object_threshold: float | None = None
    """An object is present if the detector's score for it reaches this."""
    absent_threshold: float | None = None
    """An object is absent if its score is below this. Between the two thresholds, its mentions get no label."""
    judge: str | None = None
    """A local model, or with `judge_url` the endpoint's name for one."""
    judge_url: str | None = None
    judge_key_variable: str = "OPENAI_API_KEY"

    def __post_init__(self) -> None:
        if self.rule not in RULE_NAMES and not names_a_plugin(self.rule):
            raise HaluError(
                f"labels.rule={self.rule} names no rule. {suggestion(self.rule, RULE_NAMES)} "
                "Write a rule of your own as FILE.py:NAME."
            )
        Presence.of(self.object_threshold, self.absent_threshold)
        if self.judge_url:
            # A run stores its settings, so a URL that holds a password is refused before anything else happens.
            check_judge_url(self.judge_url)
