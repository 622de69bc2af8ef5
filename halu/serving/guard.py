"""A deployed detector, which `halu.load` returns. It needs neither Ray nor the store."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any, Literal

from halu.detectors.base import Detector
from halu.detectors.consistency import nli_of
from halu.detectors.saved import Saved
from halu.errors import BadExample, HaluError
from halu.models import columns
from halu.models.engine import Engine, Request, Row
from halu.models.model import Model, load_model
from halu.models.passes import run_passes
from halu.serving import identity
from halu.serving.gates import gate_openings, gate_prompts
from halu.serving.inputs import Input, entries, request_for
from halu.serving.rewrite import MENTION_THRESHOLD, rewrite
from halu.store.rows import HeldColumns, Rows

INPUTS_AT_ONCE = 256

OnRisk = Literal["abstain", "mark", "rewrite"]


class Guard:
    """Results are dictionaries in input order: `id`, `risk` and `flagged`, or for a bad input `id` and `error`."""

    def __init__(self, saved: Saved, model: Any = None, processor: Any = None, trust_remote_code: bool = False) -> None:
        self.saved, self.detector, self.setup = saved, saved.detector, saved.detector.setup
        self.needs = self.detector.needs()
        self.groups = sorted({group for group in map(columns.group_of, self.needs) if group})
        self.passes = columns.passes_for(self.needs)
        early = self.setup.when == "before"
        self.scoring_depth = columns.depth_of(self.groups, self.setup.shape.n_layers) if early else None
        self._engine: Engine | None = None
        if model is None or isinstance(model, str):
            if processor is not None:
                raise HaluError("a processor goes with a loaded model")
            self._config = identity.located(self.setup, model, trust_remote_code)
        else:
            self._use(identity.adopted(self.setup, model, processor, trust_remote_code))

    def score(self, inputs: Input | Iterable[Input]) -> list[Row]:
        """The risk of each input. A detector that works after generation judges its `output`, else generates one."""
        return self._each(inputs, self._score)

    def generate(
        self,
        inputs: Input | Iterable[Input],
        on_risk: OnRisk = "abstain",
        mention_threshold: float = MENTION_THRESHOLD,
    ) -> list[Row]:
        """Generate with the detector in front. A result also has `output`, which is None if it abstained.

        `abstain` withholds a flagged output; a detector that works before generation then decodes nothing.
        `mark` keeps every output. `rewrite` decodes again from each mention whose risk is over the threshold.
        """
        if on_risk not in ("abstain", "mark", "rewrite"):
            raise HaluError("on_risk is abstain, mark or rewrite")
        if on_risk == "rewrite" and not (self._names_mentions and self.setup.shape.batchable):
            raise HaluError("rewriting needs a detector that names risky mentions, such as objects (after)")

        def guarded(requests: list[Request]) -> list[Row]:
            requests, abstain = [replace(request, output=None) for request in requests], on_risk == "abstain"
            job = (self.engine(), requests, self.groups, self._judge)
            if on_risk == "rewrite":
                return rewrite(*job, mention_threshold, self.setup.vocabulary)
            if self.setup.when == "before":
                rows = gate_prompts(*job, abstain)
            elif tokens := self.detector.reads_tokens:
                rows = gate_openings(*job, abstain, tokens)
            else:
                rows = self._score(requests)
            return [row | {"output": None} if abstain and row.get("flagged") else row for row in rows]

        return self._each(inputs, guarded)

    def engine(self, depth: int | None = None) -> Engine:
        """The model, loaded on first use to at least this depth. None is all of it."""
        depth = self.setup.shape.n_layers if depth is None else depth
        if self._engine is None or len(self._engine.model.layers) < depth:
            self._engine = None
            return self._use(load_model(self._config, depth))
        return self._engine

    @property
    def _names_mentions(self) -> bool:
        return (
            self.setup.when == "after" and self.setup.has_chair and type(self.detector).details is not Detector.details
        )

    def _use(self, model: Model) -> Engine:
        self._engine = Engine(model, self.setup.prompting)
        if hasattr(self.detector, "bench"):
            from halu.detectors.training import Bench

            self.detector.bench = Bench.on(self._engine)
        return self._engine

    def _each(self, inputs: Input | Iterable[Input], work: Callable[[list[Request]], list[Row]]) -> list[Row]:
        task = self.setup.prompting.task
        results: list[Row] = []
        waiting = entries(inputs, task)
        while batch := list(itertools.islice(waiting, INPUTS_AT_ONCE)):
            keyed, requests, rows = {str(at): entry for at, entry in enumerate(batch, len(results))}, [], {}
            for key, entry in keyed.items():
                try:
                    requests.append(request_for(key, entry, task))
                except BadExample as error:
                    rows[key] = {"error": str(error)}
            rows |= {row["id"]: row for row in (work(requests) if requests else ())}
            results += [{"id": None, "risk": None, **rows[key]} | {"id": entry["id"]} for key, entry in keyed.items()]
        return results

    def _score(self, requests: list[Request]) -> list[Row]:
        engine, by_id = self.engine(self.scoring_depth), {request.id: request for request in requests}
        if self.setup.when == "before":
            return self._judge(engine.look([replace(r, output=None) for r in requests], self.groups))
        requests = [replace(request, limit=self.detector.reads_tokens) for request in requests]
        rows = {row["id"]: asdict(by_id[row["id"]]) | row for row in engine.answer(requests, self.groups)}
        answered = [replace(by_id[id], token_ids=row["token_ids"]) for id, row in rows.items() if "error" not in row]
        for _, more in run_passes(engine, answered, self.passes, nli_of([self.detector])):
            for row in more:
                rows[row["id"]] |= row
        return self._judge(list(rows.values()))

    def _judge(self, rows: Sequence[Row]) -> list[Row]:
        good = [row for row in rows if "error" not in row]
        results = {row["id"]: {"id": row["id"], "error": row["error"]} for row in rows if "error" in row}
        if good:
            held = Rows(HeldColumns(good), [row["id"] for row in good], labelled=False)
            risks, details = self.saved.calibrator(self.detector.score(held)), self.detector.details(held)
            for at, row in enumerate(good):
                result = {
                    "id": row["id"],
                    "risk": float(risks[at]),
                    "flagged": bool(risks[at] > self.saved.threshold),
                }
                result |= {"output": row["text"]} if "text" in row else {}
                results[row["id"]] = result | ({"objects": details[at]} if details else {})
        return [results[row["id"]] for row in rows]
