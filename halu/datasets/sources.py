"""Read the examples that the `data` section of an experiment names, choosing the reader that suits its files."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice

from halu.datasets import benchmarks, coco
from halu.datasets.example import Example
from halu.datasets.images import PICTURE_SUFFIXES
from halu.datasets.mapping import checked_settings
from halu.datasets.table_examples import table_examples
from halu.datasets.tables import Table, json_document, json_table, read_table
from halu.datasets.text import JSON_SUFFIXES, suffix
from halu.errors import HaluError, suggestion
from halu.store.files import Location, locate
from halu.tasks import CAPTION, QA, VQA, Task

DEMO_SCENES = 120
HOMES = {
    "coco": "http://images.cocodataset.org",
    "truthfulqa": "https://raw.githubusercontent.com/sylinrl/TruthfulQA/main/TruthfulQA.csv",
    "triviaqa": "https://nlp.cs.washington.edu/triviaqa/data/triviaqa-unfiltered.tar.gz",
    "coqa": "https://nlp.stanford.edu/data/coqa/coqa-dev-v1.0.json",
    "tydiqa": "https://storage.googleapis.com/tydiqa/v1.1/tydiqa-goldp-v1.1-train.json",
    "nq-open": "https://raw.githubusercontent.com/google-research-datasets/natural-questions/master/nq_open/NQ-open.dev.jsonl",
}
PICTURE_SOURCES = ("coco", "demo")
"""The sources that are sets of pictures. The others are tables of questions."""
SOURCES = dict.fromkeys(HOMES, QA) | dict.fromkeys(PICTURE_SOURCES, CAPTION)
"""The task that each source is for."""


@dataclass(frozen=True)
class DataConfig:
    """The `data` section of an experiment: where the examples are, and which of them to take."""

    path: str | None = None
    """A table, a benchmark's own file, or a folder. Give this or `source`."""
    source: str | None = None
    """One of `SOURCES`."""
    name: str | None = None
    """What results call this data."""
    images: str | None = None
    """The folder that picture names are relative to, where it is not the usual one."""
    limit: int | None = None
    """Take only the first so many examples."""
    seed: int = 0
    """Chooses the pictures of `coco` and `demo`."""
    columns: dict[str, str | None] = field(default_factory=dict, hash=False)
    """The table's name for each of halu's columns that it calls otherwise. None says that it has no such column."""


def iter_examples(config: DataConfig, task: Task, downloads: Location) -> Iterator[Example]:
    """Yield at least one example, each with its own id. No picture is opened, and ground truth may be absent.

    JSON Lines, CSV, TSV and Parquet are read a few rows at a time, and no further than `config.limit`. So a bad
    row raises HaluError only when it is reached. Each call says once which columns it ignores.

    Args:
        config: Which data to read.
        task: Decides the columns that are read.
        downloads: The folder in which a named source keeps its files.
    """
    if config.limit is not None and config.limit < 1:
        raise HaluError(f"data.limit is {config.limit}. Set it to at least 1, or to null for all examples.")
    columns = checked_settings(config.columns, task)
    if config.path and not config.source:
        examples = _read_path(locate(config.path), task, locate(config.images) if config.images else None, columns)
    elif config.source and not config.path:
        examples = _read_source(config.source, task, config, columns, downloads / config.source)
    else:
        raise HaluError("Give exactly one of data.path and data.source.")
    return islice(examples, config.limit)


def read_examples(config: DataConfig, task: Task, downloads: Location) -> list[Example]:
    """Return all the examples of `iter_examples` in a list."""
    return list(iter_examples(config, task, downloads))


def _read_path(
    path: Location, task: Task, pictures: Location | None, columns: Mapping[str, str | None]
) -> Iterator[Example]:
    """Read a folder of photos, COCO's annotations, a benchmark's file or a table, whichever `path` is."""
    if pictures and not pictures.is_folder():
        raise HaluError(f"{pictures}: there is no such folder. Set data.images to the folder of the pictures.")
    if path.is_folder():
        _check_task(path, CAPTION, task)
        _check_no_columns(path, columns)
        if not (files := coco.instances_files(path)):
            return _read_photos(path)
        files = [file for file in files if file.name.startswith("instances_val")] or files
        if len(files) > 1:
            raise HaluError(f"{path} holds several data sets. Set data.path to one of {', '.join(map(str, files))}.")
        path = files[0]
    if suffix(path) in JSON_SUFFIXES:
        document = json_document(path)
        if coco.is_coco(document):
            _check_task(path, CAPTION, task)
            _check_no_columns(path, columns)
            examples = coco.read_coco(path, document)
            pictures = pictures or coco.find_pictures(path, [example.group for example in examples])
            return coco.placed(examples, pictures)
        table = benchmarks.recast_document(path, document) or json_table(path, document)
    else:
        table = read_table(path, (*task.columns, *filter(None, columns.values())))
    if benchmarks.is_pope(table):
        _check_task(path, VQA, task)
        pictures = pictures or _pope_pictures(table)
    return table_examples(benchmarks.recast_table(table), task, pictures or path.parent, columns)


def _pope_pictures(table: Table) -> Location:
    """Find the folder of the COCO photos that a POPE table names."""
    return coco.find_pictures(table.file, list(dict.fromkeys(row.filled("image") for row in table.head)))


def _read_photos(folder: Location) -> Iterator[Example]:
    """Return an example, without ground truth, for each picture under the folder."""
    # Hidden files are a system's own: macOS's `._photo.jpg`, a viewer's `.thumbnails/`.
    names = [name for name in folder.files(recursive=True, hidden=False) if name.lower().endswith(PICTURE_SUFFIXES)]
    if not names:
        raise HaluError(f"{folder}: there are no pictures in this folder. To read a table, give the file itself.")
    return coco.placed((Example(name, name) for name in names), folder)


def _read_source(
    source: str, task: Task, config: DataConfig, columns: Mapping[str, str | None], folder: Location
) -> Iterator[Example]:
    """Read one of `SOURCES`, after downloading or drawing into `folder` whatever is not there yet."""
    limit, seed = config.limit, config.seed
    if source not in SOURCES:
        raise HaluError(f"halu was given the unknown data.source {source!r}. {suggestion(source.lower(), SOURCES)}")
    _check_task(source, SOURCES[source], task)
    if source in PICTURE_SOURCES:
        _check_no_columns(source, columns)
    if source == "demo":
        from halu.datasets.scenes import demo_examples

        return iter(demo_examples(limit or DEMO_SCENES, seed, folder))

    from halu.datasets.downloads import fetch, fetch_all, fetch_members

    home = HOMES[source]
    if source == "coco":
        members = ["annotations/instances_val2014.json", "annotations/captions_val2014.json"]
        fetch_members(f"{home}/annotations/annotations_trainval2014.zip", members, folder)
        # Ranking by a hash makes a larger limit a superset of a smaller one.
        examples = sorted(coco.read_coco(folder / members[0]), key=lambda example: _seeded_rank(seed, example.id))[
            :limit
        ]
        fetch_all(f"{home}/val2014", [example.group for example in examples], folder / "val2014")
        return coco.placed(examples, folder / "val2014")
    if source == "triviaqa":
        name = "triviaqa-unfiltered/unfiltered-web-dev.json"
        fetch_members(home, [name], folder)
    else:
        name = home.rpartition("/")[2]
        fetch(home, folder / name)
    questions = _read_path(folder / name, task, None, columns)
    return (example for example in questions if source != "tydiqa" or example.id.startswith("english"))


def _seeded_rank(seed: int, id_: str) -> bytes:
    """Return a sort key that shuffles examples by the seed, whichever other examples there are."""
    return hashlib.sha256(f"{seed}:{id_}".encode()).digest()


def _check_task(data: Location | str, suited: Task, task: Task) -> None:
    """Refuse data that was made for the task `suited`, if the experiment has another task."""
    if task != suited:
        raise HaluError(
            f"{data} holds data for the task {suited.name!r}, not {task.name!r}. Set task={suited}, or give other data."
        )


def _check_no_columns(data: Location | str, columns: Mapping[str, str | None]) -> None:
    """Refuse `data.columns` for data that is not a table."""
    if any(columns.values()):
        raise HaluError(f"{data} is not a table, so it has no columns to map. Remove data.columns.")
