"""This benchmark asks six questions about each photo or passage, with and without prefix sharing."""

import itertools
import statistics

from benchmarks.plain_captions import MODEL
from benchmarks.timing import timed
from halu.datasets.images import read_image
from halu.datasets.sources import DataConfig, read_examples
from halu.inference.engine import Engine
from halu.inference.interfaces import Request
from halu.models.config import ModelConfig, Prompting
from halu.models.loading import load_model
from halu.store.files import locate
from halu.tasks import CAPTION, QA, VQA

OBJECTS = ("person", "dog", "car", "chair", "bottle", "dining table")
PHOTOS, PASSAGES, LONG_PASSAGES = 3, 12, 4


class UnsharedEngine(Engine):
    """This engine runs every prompt from its first token."""

    def encode(self, request):
        prompt = super().encode(request)
        prompt.shares = None
        return prompt


def compare(title, model, prompting, requests):
    """Print the time that the requests take with and without prefix sharing, and check that the outputs agree."""
    texts, seconds = [], []
    for engine in (Engine(model, prompting), UnsharedEngine(model, prompting)):
        engine.generate(requests[:1])
        seconds.append(timed(lambda engine=engine: texts.append([r["text"] for r in engine.generate(requests)]))[0])
    assert texts[0] == texts[1]
    shared, alone = seconds
    print(f"{title}: shared {shared:.1f} s, each from scratch {alone:.1f} s, {alone / shared:.1f} times", flush=True)


def main(options):
    """Run the comparison on photos, on typical passages and on the longest passages."""
    photos = read_examples(DataConfig(options.photos, limit=options.rows or PHOTOS), CAPTION, locate("."))
    requests = [
        Request(f"{photo.id} {name}", read_image(photo.image), f"Is there a {name} in the image?")
        for photo, name in itertools.product(photos, OBJECTS)
    ]
    model = load_model(ModelConfig(MODEL, processor={"do_image_splitting": False}))
    compare(f"{len(photos)} photos", model, Prompting(VQA, VQA.prompt, VQA.max_new_tokens), requests)

    examples = read_examples(DataConfig(options.passages), QA, locate("."))
    passages = list(dict.fromkeys(example.context for example in examples))
    model = load_model(ModelConfig("HuggingFaceTB/SmolLM2-135M-Instruct"))
    longest = sorted(passages, key=len)[-LONG_PASSAGES:]
    for chosen in (passages[: options.rows or PASSAGES], longest):
        # Few passages come with six questions, so each takes the next six of the file.
        contexts = [passage for passage in chosen for _ in OBJECTS]
        requests = [Request(e.id, question=e.question, context=c) for e, c in zip(examples, contexts, strict=False)]
        tokens = statistics.mean(len(model.tokenize(passage)) for passage in chosen)
        prompting = Prompting(QA, QA.prompt, 12, "The answer is")
        compare(f"{len(chosen)} passages of {tokens:.0f} tokens", model, prompting, requests)
