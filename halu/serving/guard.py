"""A guard is a deployed detector, which `halu.load` returns. It needs neither Ray nor the store."""

import itertools
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any, Literal

import pyarrow as pa

from halu.detectors.base import Detector
from halu.detectors.calibrated import CalibratedDetector
from halu.detectors.fusion import Fusion
from halu.detectors.objects import Objects
from halu.detectors.registry import passes_for
from halu.errors import BadExample, HaluError
from halu.features.columns import depth_of, group_of
from halu.inference.engine import Engine
from halu.inference.interfaces import Request, Row
from halu.inference.passes import run_passes
from halu.labels.stance import non_answer
from halu.models.loading import load_model
from halu.models.model import Model
from halu.progress import bar
from halu.serving import identity
from halu.serving.gates import gate_openings, gate_prompts
from halu.serving.inputs import Columns, Input, entries, read_ahead, request_for
from halu.serving.rewrite import MENTION_THRESHOLD, rewrite
from halu.store.rows import HeldColumns, Rows

INPUTS_AT_ONCE = 256
FIRST_STREAMED_BATCH = 2

OnRisk = Literal["abstain", "mark", "rewrite"]
Work = Callable[[list[Request]], list[Row]]


class Guard:
    """A guard is a detector with its model.

    Results are dictionaries in input order, with `id`, `risk`, `flagged` and `status`. The status is `scored`, or
    `empty` or `refusal` for an output that claims nothing. Such an output has no risk and is never flagged.
    A bad input has the status `error`, no risk, and its reason in `error`.
    """

    def __init__(
        self, saved: CalibratedDetector, model: Any = None, processor: Any = None, trust_remote_code: bool = False
    ) -> None:
        self.saved, self.detector, self.setup = saved, saved.detector, saved.detector.setup
        self.needs = self.detector.needs()
        self.groups = sorted({group for group in map(group_of, self.needs) if group})
        self.passes = passes_for([self.detector])
        early = self.setup.when == "before"
        self.scoring_depth = depth_of(self.groups, self.setup.model_info.n_layers) if early else None
        self._engine: Engine | None = None
        if model is None or isinstance(model, str):
            if processor is not None:
                raise HaluError(
                    "A processor goes with a loaded model. Pass that model too, or leave the processor out."
                )
            self._config = identity.located(self.setup, model, trust_remote_code)
        else:
            self._use_model(identity.adopted(self.setup, model, processor, trust_remote_code))

    def score(self, inputs: Input | Iterable[Input], columns: Columns | None = None) -> list[Row]:
        """Return each input's risk. A detector that works after generation judges its `output`, else generates one.

        Args:
            inputs: Pictures, folders, tables or dictionaries.
            columns: The inputs' own name for any of halu's columns, such as `{"output": "response"}`.
        """
        return self._run_all(self._entries_to_score(inputs, columns), self._score)

    def stream(
        self, inputs: Input | Iterable[Input], columns: Columns | None = None
    ) -> Generator[list[Row], None, None]:
        """Yield the rows of `score` a batch at a time, with a progress bar on standard error.

        The batches start small, so that the first rows come soon, and double up to the engine's batch size.
        """
        waiting, total = read_ahead(self._entries_to_score(inputs, columns))
        most = self.engine(self.scoring_depth).batch_size
        with bar("score", total) as progress:
            done, size = 0, FIRST_STREAMED_BATCH
            while batch := list(itertools.islice(waiting, size)):
                yield self._run_batch(batch, done, self._score)
                progress.update(len(batch))
                done, size = done + len(batch), min(2 * size, max(most, size))

    @property
    def schema(self) -> pa.Schema:
        """Every column that a row of `score` can have."""
        after = self.setup.when == "after"
        place = {"start": pa.int64(), "end": pa.int64()} if after else {}
        objects = pa.list_(pa.struct({"category": pa.string(), **place, "risk": pa.float64()}))
        fields = {"id": pa.string(), "risk": pa.float64(), "flagged": pa.bool_(), "status": pa.string()}
        fields |= {"output": pa.string()} if after else {}
        fields |= {"objects": objects} if self._names_objects else {}
        return pa.schema(fields | {"error": pa.string()})

    def generate(
        self,
        inputs: Input | Iterable[Input],
        on_risk: OnRisk = "abstain",
        mention_threshold: float = MENTION_THRESHOLD,
        columns: Columns | None = None,
    ) -> list[Row]:
        """Generate with the detector in front. A result also has `output`, which is None if it abstained.

        `abstain` withholds a flagged output; a detector that works before generation then decodes nothing.
        `mark` keeps every output. `rewrite` decodes again from each mention whose risk is over the threshold.
        """
        if on_risk not in ("abstain", "mark", "rewrite"):
            raise HaluError(f"on_risk is abstain, mark or rewrite. Correct the value {on_risk!r}.")
        if on_risk == "rewrite" and not self._names_mentions:
            raise HaluError("Rewriting needs a detector that names risky mentions. Export one such as objects (after).")
        if on_risk == "rewrite" and (reason := self.setup.model_info.unbatchable_reason):
            raise HaluError(f"Rewriting is not possible: {reason} Set on_risk to abstain or mark.")

        def guarded(requests: list[Request]) -> list[Row]:
            requests, abstain = [replace(request, output=None) for request in requests], on_risk == "abstain"
            job = (self.engine(), requests, self.groups, self._apply_detector)
            if on_risk == "rewrite":
                return list(map(self._with_status, rewrite(*job, mention_threshold, self.setup.vocabulary)))
            if self.setup.when == "before":
                rows = gate_prompts(*job, abstain)
            elif tokens := self.detector.reads_tokens:
                rows = gate_openings(
                    *job, tokens, lambda row: not (abstain and row["flagged"]) or self._may_decline(row)
                )
            else:
                rows = self._score_outputs(requests)
            rows = list(map(self._with_status, rows))
            return [row | {"output": None} if abstain and row.get("flagged") else row for row in rows]

        return self._run_all(entries(inputs, self.setup.prompting.task, columns or {}, judges_output=False), guarded)

    def engine(self, depth: int | None = None) -> Engine:
        """Return the engine, and load the model if it has fewer than `depth` layers loaded. None means all layers."""
        depth = self.setup.model_info.n_layers if depth is None else depth
        if self._engine is None or len(self._engine.model.layers) < depth:
            self._engine = None
            return self._use_model(load_model(self._config, depth))
        return self._engine

    @property
    def _names_objects(self) -> bool:
        """Whether the detector gives risks to single objects, so that results have the column `objects`."""
        # `fusion` names them through its member `objects`, which it has only where the labels have mentions.
        if isinstance(self.detector, Fusion) and Objects.unsupported_reason(self.setup):
            return False
        return type(self.detector).spans is not Detector.spans

    @property
    def _names_mentions(self) -> bool:
        """Whether the detector's objects are mentions in the output, with their places, as rewriting needs."""
        return self.setup.when == "after" and self.setup.labelled_spans == "object" and self._names_objects

    def _use_model(self, model: Model) -> Engine:
        """Make the engine from this loaded model, and share it with a detector that runs the model itself."""
        self._engine = Engine(model, self.setup.prompting)
        if hasattr(self.detector, "training"):
            from halu.training.context import TrainingContext

            self.detector.training = TrainingContext.on(self._engine)
        return self._engine

    def _entries_to_score(self, inputs: Input | Iterable[Input], columns: Columns | None) -> Iterator[Row]:
        """Read the inputs as entries for `score`. A supplied `output` counts only after generation."""
        return entries(inputs, self.setup.prompting.task, columns or {}, judges_output=self.setup.when == "after")

    def _run_all(self, waiting: Iterator[Row], work: Work) -> list[Row]:
        """Return the results of `work` for all these entries, of which a bounded number are in memory at once."""
        results: list[Row] = []
        while batch := list(itertools.islice(waiting, INPUTS_AT_ONCE)):
            results += self._run_batch(batch, len(results), work)
        return results

    def _run_batch(self, batch: list[Row], start: int, work: Work) -> list[Row]:
        """Return a result for each of these entries, of which the first is number `start` among all."""
        keyed, requests, rows = {str(at): entry for at, entry in enumerate(batch, start)}, [], {}
        for key, entry in keyed.items():
            try:
                requests.append(request_for(key, entry, self.setup.prompting.task))
            except BadExample as error:
                rows[key] = {"error": str(error)}
        rows |= {row["id"]: row for row in (work(requests) if requests else ())}
        failed = {key: {"status": "error"} for key, row in rows.items() if "error" in row}
        return [
            {"id": None, "risk": None, **failed.get(key, {}), **rows[key]} | {"id": entry["id"]}
            for key, entry in keyed.items()
        ]

    def _score(self, requests: list[Request]) -> list[Row]:
        """Return each request's result, in any order. A supplied output that is no answer never reaches the model."""
        engine, after = self.engine(self.scoring_depth), self.setup.when == "after"
        rows, asked = [], []
        for request in requests:
            if request.output is not None and (status := self._non_answer(request.output)):
                rows.append(
                    self._unscored({"id": request.id} | ({"output": request.output.strip()} if after else {}), status)
                )
            else:
                asked.append(request)
        if not after:
            return rows + self._apply_detector(
                engine.prompt_features([replace(r, output=None) for r in asked], self.groups)
            )
        if tokens := self.detector.reads_tokens:
            unwritten = [request for request in asked if request.output is None]
            openings = gate_openings(engine, unwritten, self.groups, self._apply_detector, tokens, self._may_decline)
            rows += map(self._with_status, openings)
            asked = [request for request in asked if request.output is not None]
        return rows + list(map(self._with_status, self._score_outputs(asked)))

    def _score_outputs(self, requests: list[Request]) -> list[Row]:
        """Generate or teacher-force each whole output, run the detector's extra passes, and return the results."""
        engine, by_id = self.engine(), {request.id: request for request in requests}
        rows = {row["id"]: asdict(by_id[row["id"]]) | row for row in engine.answer(requests, self.groups)}
        answered = [replace(by_id[id], token_ids=row["token_ids"]) for id, row in rows.items() if "error" not in row]
        for _, more in run_passes(engine, answered, self.passes):
            for row in more:
                rows[row["id"]] |= row
        return self._apply_detector(list(rows.values()))

    def _non_answer(self, output: str) -> str | None:
        """Return `empty` or `refusal` for an output of a kind that training left out, else None."""
        status = non_answer(output)
        # As in the CHAIR rule, a caption that mentions an object has made a claim.
        if (
            status == "refusal"
            and self.setup.prompting.task.span_kind == "object"
            and self.setup.vocabulary.mentions(output)
        ):
            return None
        return status

    def _may_decline(self, opening: Row) -> bool:
        """Return whether an output that opens like this may be no answer. Only the whole output can settle that."""
        text = opening["output"]
        # The last clause may be cut short, so a refusal stands in for it: "I'm sorry, but I".
        clauses = re.sub(r"[^.,;:!?\n]*\Z", "", text)
        begun = any(map(str.isalnum, clauses)) and self._non_answer(f"{clauses} I do not know.")
        return bool(begun or self._non_answer(text))

    def _with_status(self, row: Row) -> Row:
        """Return a result as it is or, if its output is empty or a refusal, without its risk."""
        status = self._non_answer(row["output"]) if "output" in row else None
        return self._unscored(row, status) if status else row

    def _unscored(self, row: Row, status: str) -> Row:
        """Return a result with this status, no risk and no flag."""
        objects: Row = {"objects": []} if self._names_objects else {}
        return row | {"risk": None, "flagged": False, "status": status} | objects

    def _apply_detector(self, rows: Sequence[Row]) -> list[Row]:
        """Turn rows of the detector's columns into results with a calibrated risk. A row's error is passed on."""
        good = [row for row in rows if "error" not in row]
        results = {row["id"]: {"id": row["id"], "error": row["error"]} for row in rows if "error" in row}
        if good:
            held = Rows(HeldColumns(good), [row["id"] for row in good], labelled=False)
            risks, spans = self.saved.calibrator(self.detector.score(held)), self.detector.spans(held)
            for at, row in enumerate(good):
                result = {
                    "id": row["id"],
                    "risk": float(risks[at]),
                    "flagged": bool(risks[at] > self.saved.threshold),
                    "status": "scored",
                }
                result |= {"output": row["text"]} if "text" in row else {}
                results[row["id"]] = result | ({"objects": [span.to_json() for span in spans[at]]} if spans else {})
        return [results[row["id"]] for row in rows]
