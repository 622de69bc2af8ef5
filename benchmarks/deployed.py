"""What a deployed detector costs, one photo at a time, with the model loaded.

    python -m benchmarks.guard DETECTOR PHOTO...

The detector is one that scores captions before generation.
"""

import statistics
import sys

import halu
from benchmarks.timing import hardware, timed
from halu.datasets.images import read_image
from halu.models.engine import Request


def main():
    guard, photos = halu.load(sys.argv[1]), sys.argv[2:]
    guard.saved.threshold = 1.0
    engine, vocabulary = guard.engine(), guard.setup.vocabulary

    def unguarded(photo):
        return vocabulary.mentions(engine.generate([Request("", read_image(photo))])[0]["text"])

    ways = {"score": guard.score, "caption and check": unguarded, "guarded, and it passes": guard.generate}
    guard.score(photos[0])
    seconds = {name: [] for name in ways}
    for at, photo in enumerate(photos):
        # In turns, so that drift in the machine falls on all alike.
        for name in list(ways)[:: 1 if at % 2 else -1]:
            seconds[name].append(timed(lambda name=name, photo=photo: ways[name](photo))[0])
    score, plain, guarded = (statistics.mean(times) for times in seconds.values())
    print(f"{guard.detector.name}, {len(photos)} photos, {hardware()}")
    print(f"score {score:.2f} s; caption and check {plain:.2f} s, {plain / score:.1f} times that")
    print(f"guarded generation {guarded:.2f} s, {guarded / plain - 1:+.1%}")


if __name__ == "__main__":
    main()
