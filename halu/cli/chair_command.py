"""The command that scores captions made elsewhere: `chair`."""

from typing import Any

from halu.cli.options import add_command
from halu.cli.output import print_notice, print_rows
from halu.errors import HaluError


def add_commands(commands: Any) -> None:
    """Add `chair` to argparse's subparsers."""
    chair = add_command(commands, "chair", _chair, "score captions with CHAIR", store=False)
    chair.add_argument("captions", help="a table with `caption` and `objects`, or COCO results")
    chair.add_argument("--annotations", help="COCO's instances file or its folder, for COCO results")
    chair.add_argument("--vocabulary", help="a synonyms.txt, in place of COCO's categories")


def _chair(options: Any) -> None:
    """Print the captions' CHAIR scores: a summary in the formats for reading, or else a row for each caption."""
    from halu.datasets.captions import read_captions
    from halu.labels.chair import score_caption, summarise
    from halu.labels.vocabulary import Vocabulary, read_synonyms
    from halu.report.formats import READING_FORMATS
    from halu.store.files import locate

    vocabulary = Vocabulary.of(read_synonyms(options.vocabulary))
    examples = read_captions(locate(options.captions), options.annotations and locate(options.annotations))
    captions, scores = [example.output or "" for example in examples], []
    for example, caption in zip(examples, captions, strict=True):
        try:
            scores.append(score_caption(caption, example.objects or (), vocabulary, example.captions))
        except HaluError as error:
            raise HaluError(f"{options.captions}, caption {example.id}: {error}") from None
    summary = {"captions": len(scores)} | summarise(scores, captions)
    if options.format in READING_FORMATS:
        print_rows([summary], options.format)
        return
    print_notice(", ".join(f"{name} {value:.6g}" for name, value in summary.items()))
    rows = [
        {
            "id": example.id,
            "mentions": [mention.category for mention in score.mentions],
            "hallucinated": [mention.category for mention in score.hallucinated],
            "chair_i": score.chair_i,
            "spans": [(mention.start, mention.end) for mention in score.mentions],
        }
        for example, score in zip(examples, scores, strict=True)
    ]
    print_rows(rows, options.format)
