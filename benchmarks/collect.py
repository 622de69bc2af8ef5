"""`halu collect` as a whole command, beside three ways to do it in plain transformers, with SmolVLM-256M.

The baselines are timed on one batch with the model already loaded, and scaled. For a few photos, where starting is
much of the work, `generate` is timed as a whole script too.
"""

import functools
import tempfile

from benchmarks.processes import watch
from halu.datasets.sources import DataConfig, read_examples
from halu.store.files import locate
from halu.tasks import CAPTION

FEW, MANY = 16, 750
BATCH_SIZES, KERNELS = (FEW, 32, 64), ("sdpa", "eager")


def collect(table, count):
    with tempfile.TemporaryDirectory() as store:
        changes = [f"data.path={table}", f"data.limit={count}", "detectors=[halp]"]
        seconds, _, peaks = watch("halu", "collect", "coco", "--store", store, *changes)
    print(f"halu collect, {count} photos: {seconds:.0f} s, {seconds / count:.2f} s a photo, MB {peaks}", flush=True)
    return seconds / count


def main(options):
    files = [e.image for e in read_examples(DataConfig(options.photos), CAPTION, locate("."))]
    collect(options.photos, FEW)
    ours = collect(options.photos, min(options.rows or MANY, len(files)))

    @functools.cache
    def baseline(way, kernel, size):
        whole, output, peaks = watch("benchmarks.plain_captions", way, kernel, *files[:size])
        seconds, warming = map(float, output.split())
        print(
            f"{way}, {kernel}, {size} photos: {seconds / size:.2f} s a photo, {seconds / size / ours:.2f} times, "
            f"{peaks['all']} MB, {whole - warming:.0f} s as a script",
            flush=True,
        )
        return seconds / size

    kernel = min(KERNELS, key=lambda kernel: baseline("generate_with_states", kernel, FEW))
    size = min(BATCH_SIZES, key=lambda size: baseline("generate_with_states", kernel, size))
    baseline("generate_then_forward", kernel, size)
    baseline("papers_procedure", kernel, 4)
