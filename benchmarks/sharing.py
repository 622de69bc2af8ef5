"""Six questions about one photo or passage, beside the same engine running each from its first token."""

import itertools

from benchmarks.plain_captions import MODEL
from benchmarks.timing import timed
from halu.datasets.images import read_image
from halu.datasets.sources import DataConfig, read_examples
from halu.models.config import DEFAULT_PROMPTS, ModelConfig, Prompting
from halu.models.engine import Engine, Request
from halu.models.model import load_model
from halu.store.files import locate

OBJECTS = ("person", "dog", "car", "chair", "bottle", "dining table")
PHOTOS, PASSAGES = 3, 12


class Unshared(Engine):
    def encode(self, request):
        prompt = super().encode(request)
        prompt.shares = None
        return prompt


def compare(title, model, prompting, requests):
    texts, seconds = [], []
    for engine in (Engine(model, prompting), Unshared(model, prompting)):
        engine.generate(requests[:1])
        seconds.append(timed(lambda engine=engine: texts.append([r["text"] for r in engine.generate(requests)]))[0])
    assert texts[0] == texts[1]
    shared, alone = seconds
    print(f"{title}: shared {shared:.1f} s, each from scratch {alone:.1f} s, {alone / shared:.1f} times", flush=True)


def main(options):
    photos = read_examples(DataConfig(options.photos, limit=options.rows or PHOTOS), "caption", locate("."))
    requests = [
        Request(f"{photo.id} {name}", read_image(photo.image), f"Is there a {name} in the image?")
        for photo, name in itertools.product(photos, OBJECTS)
    ]
    model = load_model(ModelConfig(MODEL, processor={"do_image_splitting": False}))
    compare(f"{len(photos)} photos", model, Prompting("vqa", *DEFAULT_PROMPTS["vqa"]), requests)

    # Few passages come with six questions, so each also takes those of its neighbours.
    examples = read_examples(DataConfig(options.passages), "qa", locate("."))
    firsts = range(0, len(OBJECTS) * (options.rows or PASSAGES), len(OBJECTS))
    requests = [
        Request(example.id, question=example.question, context=examples[first].context)
        for first in firsts
        for example in examples[first : first + len(OBJECTS)]
    ]
    model = load_model(ModelConfig("HuggingFaceTB/SmolLM2-135M-Instruct"))
    compare(f"{len(firsts)} passages", model, Prompting("qa", DEFAULT_PROMPTS["qa"][0], 12, "The answer is"), requests)
