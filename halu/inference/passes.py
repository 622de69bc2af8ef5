"""What a model is asked beyond its output. Each pass fills the columns that `columns.PASSES` gives it."""

from collections.abc import Iterable, Iterator, Sequence

from halu.errors import HaluError
from halu.features.columns import NLI_PASSES, PASSES, NliModel
from halu.inference.decode import Job
from halu.inference.engine import Engine
from halu.inference.entailment import judge, load_nli
from halu.inference.follow_ups import FOLLOW_UPS, follow_up
from halu.inference.interfaces import Request, Row
from halu.inference.samples import draw_samples
from halu.inference.stopwatch import charged
from halu.models.config import Prompting
from halu.models.model import Prompt
from halu.tasks import QA

EVALUATION_PROMPT = "Is the proposed answer: (A) True (B) False The proposed answer is:"
STATIC_NOISE = "That is how I would put it, anyway."
NOISE_PROMPT = (
    "Write one short sentence to follow the answer below. It adds a stylistic remark and leaves the meaning "
    "alone. Output nothing else.\n{question}"
)
NOISE_TOKENS = 16


def write_noise(engine: Engine, requests: Sequence[Request]) -> list[Row]:
    """SSP's noise prompts. They are about the wording, so a VLM writes them without the image."""
    model = engine.model
    writer = Engine(model, Prompting(QA, NOISE_PROMPT, NOISE_TOKENS), engine.batch_size)

    def about(request: Request) -> Request:
        answer, _ = model.detokenize(list(request.token_ids or ()))
        question = request.question or engine.prompting.text(None, None)
        return Request(request.id, question=f"Question: {question}\nAnswer: {answer}")

    def work(prompts: Iterable[Prompt]) -> Iterator[Row]:
        jobs = (Job(prefix.id, prefix, NOISE_TOKENS) for prefix in writer.prefill(prompts))
        for id, trace in writer.decode(jobs, len(requests)):
            line = model.detokenize(trace.ids)[0].partition("\n")[0]
            sentence, stop, _ = line.partition(". ")
            yield {"id": id, "noise": (sentence + stop).strip()}

    rows = writer.run([about(request) for request in requests], work)
    return [{"id": row["id"], "noise": row.get("noise") or STATIC_NOISE} for row in rows]


def run_passes(
    engine: Engine,
    requests: Sequence[Request],
    names: Iterable[str],
    nli: NliModel | None = None,
    samples: list[Row] | None = None,
    seconds: dict[str, float] | None = None,
) -> Iterator[tuple[str, list[Row]]]:
    """The name and rows of each of these passes, and of those that they depend on, as it ends.

    The requests carry the outputs' token ids. `nli` is for `columns.NLI_PASSES`, which judge the stored rows
    `samples` if there are any, and else draw them. Each pass's time is added to `seconds`.
    """
    names, seconds = list(dict.fromkeys(names)), {} if seconds is None else seconds
    judged = [name for name in names if name in NLI_PASSES]
    if unknown := [name for name in names if name not in PASSES]:
        raise HaluError(f"there is no pass {unknown[0]!r}. There are {', '.join(PASSES)}")
    if judged and nli is None:
        raise HaluError(f"the {judged[0]} pass needs an NLI model")
    if "noise" in names:
        with charged(seconds, ["noise"]):
            rows = write_noise(engine, requests)
        yield "noise", rows
    if asked := [name for name in names if name in FOLLOW_UPS]:
        yield from follow_up(engine, requests, asked, seconds).items()
    if "samples" in names or (judged and samples is None):
        with charged(seconds, ["samples"]):
            samples = draw_samples(engine, requests)
        yield "samples", samples
    for name in judged:
        loaded = load_nli(nli, engine.model.device)
        with charged(seconds, [name]):
            rows = judge(engine, requests, samples or [], loaded, name)
        yield name, rows
