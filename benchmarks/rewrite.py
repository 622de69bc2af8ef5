"""What rewriting does to CHAIR on a run's test photos, beside simply writing shorter captions.

A caption with no risky mention is not rewritten, so it is taken from the store.
"""

import tempfile

import numpy as np

import halu
from benchmarks.timing import timed
from halu.evaluation.metrics import Bootstrap, interval
from halu.labels.chair import score_caption
from halu.report.formats import render
from halu.serving.rewrite import MENTION_THRESHOLD
from halu.store.rows import StoredColumns
from halu.store.runs import load_index, read_run
from halu.store.store import Store
from halu.store.sweeps import SweepFolder


def main(options):
    store = Store.open(options.store)
    run = read_run(store, options.run)
    [sweep] = [sweep for sweep in run.sweeps if (sweep.detector, sweep.when) == ("objects", "after")]
    test = [row for row in SweepFolder(store.sweeps / sweep.folder).scores().to_pylist() if row["split"] == "test"]
    ids = [row["id"] for row in test]
    index = load_index(store, run.collections[0]).select(ids)
    outputs = [row | {"id": id} for id, row in zip(ids, index.read("generations", ["text", "token_ends"]), strict=True)]
    labels = index.read("labels", ["present"])
    with tempfile.TemporaryDirectory() as folder:
        halu.export(options.run, folder, options.store, "objects", "after")
        guard = halu.load(folder)
    risky = [row["id"] for row in test if any(mention["risk"] > MENTION_THRESHOLD for mention in row["spans"])]
    inputs = [
        {"id": id, "image": image} for id, image in zip(risky, StoredColumns(index).values("image", risky), strict=True)
    ]
    guard.engine()
    rewritten = []
    seconds, _ = timed(lambda: rewritten.extend(guard.generate(inputs, "rewrite")))
    print(f"{len(risky)} of {len(ids)} captions rewritten, {seconds / len(risky):.2f} s each in all")

    some = inputs[:8]
    seconds, _ = timed(guard.generate, some, "mark")
    print(f"generated and judged only, from {len(some)} of them: {seconds / len(some):.2f} s each")

    new = {row["id"]: row["output"] for row in rewritten}
    ways = {
        "as generated": [o["text"] for o in outputs],
        "rewritten": [new.get(o["id"], o["text"]) for o in outputs],
    }
    for tokens in (64, 48, 32, 24, 16):
        ways[f"first {tokens} tokens"] = [o["text"][: o["token_ends"][:tokens][-1]] for o in outputs]
    bootstrap, rows = Bootstrap([row["group"] for row in test]), []
    for way, captions in ways.items():
        scores = [
            score_caption(c, label["present"], guard.setup.vocabulary)
            for c, label in zip(captions, labels, strict=True)
        ]
        invented, mentions, recalled, present = np.array(
            [[len(s.hallucinated), len(s.mentions), len(s.recalled), len(s.present)] for s in scores], float
        ).T
        row = {"captions": way} | interval("chair_i", bootstrap.mean(invented, mentions))
        row |= interval("chair_s", bootstrap.mean(invented > 0)) | interval("recall", bootstrap.mean(recalled, present))
        rows.append(row | {"words": float(np.mean([len(caption.split()) for caption in captions]))})
    print(render(rows, "markdown").decode())
