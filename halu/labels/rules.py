"""Choosing a label rule, and applying it to outputs."""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import pyarrow as pa

from halu.datasets.example import Example
from halu.errors import HaluError
from halu.labels.answers import grade, matches
from halu.labels.chair import score_caption
from halu.labels.presence import Presence
from halu.labels.reasoning import final_answer
from halu.labels.stance import non_answer
from halu.labels.vocabulary import Mention, Vocabulary, read_synonyms
from halu.models.config import ModelConfig, resolve_revision
from halu.tasks import Task
from halu.tasks.task import SpanKind

DEFAULT_OBJECT_DETECTOR = "facebook/detr-resnet-50"
DEFAULT_THRESHOLDS = {"chair": 0.0, "rouge": 0.5}
RULE_VERSIONS = {"given": 2, "chair": 4, "match": 4, "rouge": 4, "judge": 2}
"""Raise a rule's version when a change to its code can change a label, so that stored labels are made again."""
_NO_REPLY = "the judge gave no reply, as happens when a prompt is past its context or is filtered"

Scores = Mapping[str, float]

MENTION = pa.struct({"category": pa.string(), "start": pa.int32(), "end": pa.int32(), "hallucinated": pa.bool_()})
"""`hallucinated` is null where an object detector is unsure of the object."""
LABELS = pa.schema(
    {
        "status": pa.string(),
        "reason": pa.string(),
        "hallucinated": pa.bool_(),
        "chair_i": pa.float64(),
        "mentions": pa.list_(MENTION),
        "present": pa.list_(pa.string()),
    }
)
"""`status` is labelled, empty, refusal or unlabelled. Only the first has a label, and the last has a `reason`."""


@dataclass(frozen=True)
class LabelConfig:
    rule: Literal["auto", "given", "chair", "match", "rouge", "judge"] = "auto"
    threshold: float | None = None
    """A caption is hallucinated above this CHAIR_i; an answer is right above this ROUGE-L."""
    vocabulary: str | None = None
    """A file in the synonyms.txt format, in place of COCO's categories."""
    object_detector: str | None = None
    """Supplies the objects of photos that have none listed."""
    object_threshold: float | None = None
    """An object is present if the detector's score for it reaches this."""
    absent_threshold: float | None = None
    """An object is absent if its score is below this. Between the two thresholds, its mentions get no label."""
    judge: str | None = None
    """A local model, or with `judge_url` the endpoint's name for one."""
    judge_url: str | None = None
    judge_key_variable: str = "OPENAI_API_KEY"

    def __post_init__(self) -> None:
        Presence.of(self.object_threshold, self.absent_threshold)
        if self.judge_url:
            # Now, since a run stores its settings: this refuses a URL that holds a password.
            from halu.labels.judge import EndpointJudge

            EndpointJudge(self.judge_url, self.judge or "")


@dataclass
class Labeller:
    config: LabelConfig
    synonyms: str | None

    @staticmethod
    def for_examples(config: LabelConfig, task: Task, examples: Iterable[Example], bare_photos: bool) -> "Labeller":
        """Settle the defaults, and refuse now whatever would fail after the model has run."""
        rule = _default_rule(config, task, examples) if config.rule == "auto" else config.rule
        if rule not in task.label_rules:
            raise HaluError(f"labels.rule={rule} does not suit the task {task}")
        if config.threshold is not None and (rule not in DEFAULT_THRESHOLDS or not 0 <= config.threshold < 1):
            raise HaluError("labels.threshold is for the rules chair and rouge, and lies from 0 to below 1")
        if rule == "judge" and not config.judge:
            raise HaluError("labels.rule=judge needs labels.judge, the judging model")
        config = replace(
            config,
            rule=rule,
            threshold=DEFAULT_THRESHOLDS.get(rule) if config.threshold is None else config.threshold,
            object_detector=config.object_detector or (DEFAULT_OBJECT_DETECTOR if bare_photos else None),
        )
        labeller = Labeller(config, read_synonyms(config.vocabulary))
        labeller._check_truth(examples)
        return labeller

    @property
    def finds_objects(self) -> bool:
        return self.config.rule == "chair" and self.config.object_detector is not None

    @property
    def asks_a_model(self) -> bool:
        """Whether labelling an output takes a model's time."""
        return self.config.rule == "judge"

    @property
    def span_kind(self) -> SpanKind | None:
        """The kind of span that its labels mark, if any."""
        return "object" if self.config.rule == "chair" else None

    @property
    def judges_locally(self) -> bool:
        return self.config.rule == "judge" and not self.config.judge_url

    @property
    def source(self) -> str:
        """Where the labels come from, as results state it."""
        if self.finds_objects:
            return f"chair, model-labelled by {self.config.object_detector}"
        return f"model-labelled by {self.config.judge}" if self.config.rule == "judge" else self.config.rule

    @property
    def spec(self) -> dict[str, Any]:
        config = self.config
        judge = resolve_revision(ModelConfig(config.judge or "")) if self.judges_locally else config.judge
        return {
            "rule": config.rule,
            "rule_version": RULE_VERSIONS[config.rule],
            "threshold": config.threshold,
            "vocabulary": self.synonyms,
            "presence": asdict(self.presence) if self.finds_objects else None,
            "judge": judge if config.rule == "judge" else None,
            "judge_endpoint": self._endpoint.fingerprint if config.rule == "judge" and config.judge_url else None,
        }

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.of(self.synonyms)

    @property
    def presence(self) -> Presence:
        return Presence.of(self.config.object_threshold, self.config.absent_threshold)

    def label(
        self, examples: Sequence[Example], outputs: Sequence[str], detected: Sequence[Scores | None] | None = None
    ) -> list[dict[str, Any]]:
        """Return a row of `LABELS` for each output.

        `detected` holds an object detector's scores for each photo. They stand in where it has no `objects`.
        """
        cases = zip(examples, outputs, detected or [None] * len(examples), strict=True)
        rows = [{"id": example.id, **self._label(example, output, scores)} for example, output, scores in cases]
        if waiting := [at for at, row in enumerate(rows) if row["status"] == "to judge"]:
            from halu.labels.judge import judge_prompt, read_verdict

            prompts = [judge_prompt(examples[at], final_answer(outputs[at])) for at in waiting]
            for at, reply in zip(waiting, self._judge.ask(prompts), strict=True):
                correct = read_verdict(reply)
                reason = "the judge's reply was neither Yes nor No" if reply else _NO_REPLY
                rows[at] |= _unlabelled(reason) if correct is None else _verdict(not correct)
        return rows

    def _label(self, example: Example, output: str, scores: Scores | None) -> dict[str, Any]:
        rule, silence = self.config.rule, non_answer(output)
        if silence == "empty":
            return {"status": "empty"}
        if self._truth(example) is None and scores is None:
            return _unlabelled(f"the data gives no `{self._truth_column}`")
        if rule == "given":
            return _verdict(bool(example.hallucinated))
        if rule == "chair":
            return {"status": "refusal"} if silence else self._label_caption(example, output, scores)
        answer, answers, wrong = final_answer(output), example.answers or (), example.wrong_answers
        if silence:
            # The right answer may itself be "unknown" or "maybe".
            expected = [reference for reference in answers if non_answer(reference)]
            is_right = rule == "match" and matches(answer, expected, wrong, example.question)
            return _verdict(False) if is_right else {"status": "refusal"}
        if rule == "judge":
            return {"status": "to judge"}
        correct = grade(answer, answers, wrong, example.question, self.config.threshold)
        return _unlabelled("the output commits to no one answer") if correct is None else _verdict(not correct)

    def _label_caption(self, example: Example, output: str, scores: Scores | None) -> dict[str, Any]:
        presence, detected = self.presence, scores if example.objects is None else None
        objects = presence.objects(detected) if detected else example.objects or ()
        chair = score_caption(output, objects, self.vocabulary, example.captions)
        verdicts: dict[Mention, bool | None] = dict.fromkeys(chair.mentions, False)
        for mention in chair.hallucinated:
            word = output[mention.start : mention.end]
            verdicts[mention] = not detected or presence.rules_out(detected, mention.category, word) or None
        # CHAIR_i lies between these two, which are equal unless a mention is unsure.
        least, most = list(verdicts.values()).count(True) / max(len(verdicts), 1), chair.chair_i
        mentions = [mention._asdict() | {"hallucinated": verdict} for mention, verdict in verdicts.items()]
        findings = {"chair_i": least, "mentions": mentions, "present": sorted(chair.present)}
        if least <= (threshold := self.config.threshold or 0.0) < most:
            return _unlabelled("the object detector is unsure of an object that the caption mentions") | findings
        return _verdict(least > threshold) | findings

    def _truth(self, example: Example) -> Any:
        return getattr(example, self._truth_column)

    @property
    def _truth_column(self) -> str:
        return {"given": "hallucinated", "chair": "objects"}.get(self.config.rule, "answers")

    def _check_truth(self, examples: Iterable[Example]) -> None:
        verdicts, first_with = Counter[bool](), dict[str, str]()
        for example in (example for example in examples if self._truth(example) is not None):
            verdicts[bool(example.hallucinated)] += 1
            first_with |= {name: example.id for name in example.objects or () if name not in first_with}
        if not verdicts and not self.finds_objects:
            detector = ", or set labels.object_detector" if self.config.rule == "chair" else ""
            own = "" if self.config.rule == "given" else ", or `hallucinated` with your own verdicts"
            raise HaluError(f"nothing to label by: give the data a column `{self._truth_column}`{own}{detector}")
        if self.config.rule == "given":
            check_both_classes(list(verdicts.elements()), "the `hallucinated` column")
        if self.config.rule == "chair":
            for name, id in first_with.items():
                try:
                    self.vocabulary.category(name)
                except HaluError as error:
                    raise HaluError(f"example {id}: {error}") from None

    @property
    def _endpoint(self) -> Any:
        from halu.labels.judge import EndpointJudge

        return EndpointJudge(self.config.judge_url or "", self.config.judge or "", self.config.judge_key_variable)

    @functools.cached_property
    def _judge(self) -> Any:
        from halu.labels.judge import LocalJudge

        return self._endpoint if self.config.judge_url else LocalJudge(self.config.judge or "")


def check_both_classes(labels: Sequence[bool], where: str) -> None:
    if len(set(labels)) < 2:
        found = f"all {len(labels)} are {'hallucinated' if labels[0] else 'faithful'}" if labels else "it has none"
        raise HaluError(
            f"the labels of {where} are of one class: {found}. A detector needs both: use more or other data"
        )


def _default_rule(config: LabelConfig, task: Task, examples: Iterable[Example]) -> Any:
    if config.judge:
        return "judge"
    if any(example.hallucinated is not None for example in examples):
        return "given"
    if task.rule_for_wrong_answers and any(example.wrong_answers for example in examples):
        return task.rule_for_wrong_answers
    return task.label_rules[0]


def _verdict(hallucinated: bool) -> dict[str, Any]:
    return {"status": "labelled", "hallucinated": hallucinated}


def _unlabelled(reason: str) -> dict[str, Any]:
    return {"status": "unlabelled", "hallucinated": None, "reason": reason}
