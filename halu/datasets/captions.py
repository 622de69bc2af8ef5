"""Read captions made elsewhere, with their ground truth, for CHAIR."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace

from halu.datasets.cells import Row, UniqueIds
from halu.datasets.coco import instances_files, read_coco
from halu.datasets.example import Example
from halu.datasets.tables import read_rows, read_table
from halu.errors import HaluError
from halu.store.files import Location


def read_captions(path: Location, annotations: Location | None) -> list[Example]:
    """Read a table with `caption` and `objects`, or COCO results with COCO's `annotations` (a file or a folder).

    The caption is in `output`. COCO results may hold several captions of one image, which then share an id.
    """
    if annotations is not None:
        return _coco_results(read_rows(path, ("image_id", "caption"), ("id",)), annotations)
    table = read_table(path, ("id", "image_id", "caption", "objects"))
    if "image_id" in table.columns and "objects" not in table.columns:
        raise HaluError(
            f"{path}: the table has no column 'objects'. COCO results need COCO's annotations too, "
            "so give an instances file or a COCO folder."
        )
    examples = []
    with closing(UniqueIds()) as ids:
        for place, row in enumerate(table.require(("caption", "objects"), ("id",)), 1):
            id_ = row.text("id") or str(place)
            ids.add(id_, row)
            examples.append(Example(id_, id_, output=_caption(row), objects=_objects(row)))
    return examples


def _coco_results(rows: Iterable[Row], annotations: Location) -> list[Example]:
    """Join each caption of a COCO results file to its image's ground truth in `annotations`."""
    files = instances_files(annotations) if annotations.is_folder() else [annotations]
    if not files:
        raise HaluError(f"{annotations}: there is no instances*.json in this folder. Give COCO's annotations folder.")
    images: dict[str, Example] = {}
    examples = []
    for row in rows:
        key = row.filled("image_id")
        # The training set's files are large, so each is read only once an image is not in those before it.
        while not (image := images.get(key) or images.get(key.lstrip("0"))):
            if not files:
                raise row.error(f"image {key!r} is not in {annotations}. Give the annotations of its split.")
            images = {name: found for found in read_coco(files.pop(0)) for name in (found.id, found.group)} | images
        examples.append(replace(image, id=row.text("id") or image.id, output=_caption(row)))
    return examples


def _caption(row: Row) -> str:
    """Return a row's caption, which it must have."""
    if (caption := row.text("caption")) is None:
        raise row.error("this row has no 'caption'. Add one, or remove the row.")
    return caption


def _objects(row: Row) -> tuple[str, ...]:
    """Return the objects that are in a row's picture, which it must list."""
    if (objects := row.names("objects")) is None:
        raise row.error("'objects' is empty; write [] for a picture that has none.")
    return objects
