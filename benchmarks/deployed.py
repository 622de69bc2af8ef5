"""What a run's `fusion` costs before generation, one photo at a time: in Python, over HTTP and as a command."""

import statistics
import subprocess
import sys
import tempfile

import requests

import halu
from benchmarks.processes import watch
from benchmarks.timing import timed
from halu.datasets.images import read_image
from halu.datasets.sources import DataConfig, read_examples
from halu.inference.interfaces import Request
from halu.store.files import locate
from halu.tasks import CAPTION
from tests import servers

PHOTOS = 6


def in_python(folder, photos):
    guard = halu.load(folder)
    guard.saved.threshold = 1.0
    engine, vocabulary = guard.engine(), guard.setup.vocabulary

    def unguarded(photo):
        return vocabulary.mentions(engine.generate([Request("", read_image(photo))])[0]["text"])

    ways = {"score": guard.score, "caption and check": unguarded, "guarded, and it passes": guard.generate}
    guard.generate(photos[0])
    seconds = {name: [] for name in ways}
    for at, photo in enumerate(photos):
        # In turns, so that drift in the machine falls on all alike.
        for name in list(ways)[:: 1 if at % 2 else -1]:
            seconds[name].append(timed(ways[name], photo)[0])
    score, plain, guarded = map(statistics.median, seconds.values())
    print(f"guard.score {score:.2f} s; caption and check {plain:.2f} s, {plain / score:.1f} times that")
    print(f"guard.generate {guarded:.2f} s, {guarded / plain - 1:+.1%}", flush=True)


def over_http(folder, photos):
    [port] = servers.free_ports(1)
    server, url = (
        subprocess.Popen([sys.executable, "-m", "halu", "serve", folder, f"--port={port}"]),
        f"http://127.0.0.1:{port}",
    )

    def score(photo):
        requests.post(f"{url}/score", read_image(photo), timeout=600).raise_for_status()

    try:
        servers.wait_for(lambda: servers.listens(port) and requests.get(f"{url}/health", timeout=60).ok, pause=0.5)
        print(f"POST /score {statistics.median(timed(score, photo)[0] for photo in photos):.2f} s", flush=True)
    finally:
        servers.end(server)


def main(options):
    examples = read_examples(DataConfig(options.photos, limit=options.rows or PHOTOS), CAPTION, locate("."))
    photos = [example.image for example in examples]
    with tempfile.TemporaryDirectory() as folder:
        halu.export(options.run, folder, options.store, "fusion", "before")
        in_python(folder, photos)
        over_http(folder, photos)
        for some in (photos[:1], photos):
            print(f"halu score on {len(some)}, the whole command: {watch('halu', 'score', folder, *some)[0]:.1f} s")
