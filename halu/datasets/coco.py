"""Read COCO's own annotation files, and find its pictures."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from halu.datasets.example import Example
from halu.datasets.tables import json_document
from halu.errors import HaluError
from halu.store.files import Location

log = logging.getLogger(__name__)


def is_coco(document: Any) -> bool:
    """Tell whether a parsed JSON document is a COCO annotation file."""
    return isinstance(document, dict) and {"images", "annotations"} <= document.keys()


def instances_files(folder: Location) -> list[Location]:
    """Return the `instances*.json` files of a COCO root or annotations folder, validation sets first."""
    files = [
        place / name
        for place in (folder / "annotations", folder)
        if place.is_folder()
        for name in place.files()
        if re.fullmatch(r"instances.*\.json(\.gz)?", name)
    ]
    return sorted(files, key=lambda file: not file.name.startswith("instances_val"))


def read_coco(file: Location, document: Any = None) -> list[Example]:
    """Return an example for each image of an instances file, with the picture's file name as its `group`.

    `placed` then sets `image`. Pass the `document` if it is parsed already.
    """
    with _as_coco(file, "instances"):
        document = document or _document(file)
        names = {category["id"]: category["name"] for category in document["categories"]}
        objects = defaultdict(set)
        for annotation in document["annotations"]:
            objects[annotation["image_id"]].add(names[annotation["category_id"]].lower())
        captions = _captions_beside(file)
        examples: dict[Any, Example] = {}
        for image in document["images"]:
            if (id_ := image["id"]) in examples:
                raise HaluError(f"{file}: there is a duplicate id {id_!r} among the images. Give each its own.")
            present, said = tuple(sorted(objects[id_])), tuple(captions.get(id_, ()))
            examples[id_] = Example(str(id_), image["file_name"], objects=present, captions=said)
    if not examples:
        raise HaluError(f"{file}: the file lists no images. Give an instances file that does.")
    return list(examples.values())


def placed(examples: Iterable[Example], pictures: Location) -> Iterator[Example]:
    """Return the examples with `image` set to the file in `pictures` that their `group` names."""
    return (replace(example, image=(pictures / example.group).uri) for example in examples)


def find_pictures(file: Location, names: Sequence[str]) -> Location:
    """Return the folder near an annotation file that holds the pictures with these names, or raise HaluError."""
    splits = re.findall(r"(?:train|val|test)\d{4}", f"{file.name} {names[0]}")[:1]
    inside = [*splits, *(f"images/{split}" for split in splits), "images"]
    # Above a bucket there is no folder.
    roots = [root for root in (file.parent.parent, file.parent) if root.on_s3 == file.on_s3]
    for folder in (*(root / name for root in roots for name in inside), *roots):
        # A role may be denied the folders around its own.
        with suppress(HaluError):
            # A few names, since one missing picture is the caller's to count.
            if any((folder / name).is_file() for name in names[:20]):
                return folder
    raise HaluError(f"{file}: halu cannot find its pictures, such as {names[0]}; set data.images to their folder.")


def _captions_beside(instances: Location) -> dict[Any, list[str]]:
    """Return people's captions by image id, from the captions file beside an instances file, if there is one."""
    file = instances.parent / instances.name.replace("instances", "captions")
    captions: dict[Any, list[str]] = defaultdict(list)
    if file == instances or not file.is_file():
        log.warning("%s has no captions file beside it, so only its instances count as present", instances)
        return captions
    with _as_coco(file, "captions"):
        for annotation in _document(file)["annotations"]:
            captions[annotation["image_id"]].append(annotation["caption"].strip())
    return captions


def _document(file: Location) -> Any:
    """Return the JSON document in a file, or an empty mapping if the file does not hold one."""
    return json_document(file) or {}


@contextmanager
def _as_coco(file: Location, kind: str) -> Iterator[None]:
    """Turn the errors of reading a JSON document of another structure into a HaluError that names the file."""
    try:
        yield
    except (KeyError, TypeError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise HaluError(f"{file}: this is not a COCO {kind} file: {cause}. Give COCO's {kind}_*.json.") from error
