"""`halu collect` as a whole command, beside three ways to do it in plain transformers, with SmolVLM-256M.

The baselines are timed on one batch with the model already loaded, and scaled.
"""

import tempfile

from benchmarks.processes import watch
from halu.datasets.sources import DataConfig, read_examples
from halu.store.files import locate

PHOTOS = 750
BATCH_SIZES = (16, 32)


def main(options):
    files = [e.image for e in read_examples(DataConfig(options.photos), "caption", locate("."))]
    count = min(options.rows or PHOTOS, len(files))
    with tempfile.TemporaryDirectory() as store:
        changes = [f"data.path={options.photos}", f"data.limit={count}", "detectors=[halp]"]
        seconds, _, peaks = watch("halu", "collect", "coco", "--store", store, *changes)
    ours = seconds / count
    print(f"halu collect, {count} photos: {seconds:.0f} s, {ours:.2f} s a photo, peak MB {peaks}", flush=True)

    def baseline(way, size):
        _, output, peaks = watch("benchmarks.plain_captions", way, *files[:size])
        each = float(output)
        print(f"{way}, {size} photos: {each:.2f} s a photo, {each / ours:.2f} times, {peaks['all']} MB", flush=True)
        return each

    baseline("papers_procedure", 4)
    baseline("generate_then_forward", min(BATCH_SIZES, key=lambda size: baseline("generate_with_states", size)))
