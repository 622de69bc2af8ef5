"""The commands that load no model, each the median of three."""

import itertools
import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.processes import watch
from halu.datasets.captions import read_captions
from halu.store.files import locate


def report(title, *arguments):
    print(f"halu {title}: {statistics.median(watch('halu', *arguments)[0] for _ in range(3)):.2f} s", flush=True)


def main(options):
    report("--help", "--help")
    report("results", "results", options.run, "--store", options.store)
    examples = read_captions(locate(options.captions), None)
    with tempfile.TemporaryDirectory() as folder:
        for count in (1000, options.rows or 100_000):
            rows = [
                {"caption": e.output, "objects": e.objects} for e in itertools.islice(itertools.cycle(examples), count)
            ]
            (table := Path(folder, "captions.jsonl")).write_text("\n".join(map(json.dumps, rows)))
            report(f"chair, {count:,} captions", "chair", table)
        report(f"chair --format json, {count:,} captions", "chair", table, "--format", "json")
