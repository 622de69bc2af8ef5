import errno
import os

import pytest

from halu.datasets.sources import DataConfig, read_examples
from halu.errors import HaluError
from halu.store.files import locate
from halu.tasks import CAPTION


def touch(*files):
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("image\na.jpg")


def ids(path):
    return [example.id for example in read_examples(DataConfig(str(path)), CAPTION, locate("unused"))]


def test_links_are_followed_to_each_folder_once(tmp_path):
    photos = tmp_path / "photos"
    touch(photos / "z/a.jpg", photos / ".raw/r.jpg", tmp_path / "far/away/b.jpg", tmp_path / "far/no.jpg")
    touch(tmp_path / "neighbour.jpg")
    links = {
        **{"here": ".", "up": "..", "z/back": "..", "self": "self", "gone.jpg": "nothing", "alias": "z"},
        **{"one": "../far/away", "two": "../far/away", "one/up": "..", "raw": ".raw", "c.jpg": "../neighbour.jpg"},
    }
    for name, target in links.items():
        (photos / name).symlink_to(target)
    assert ids(photos) == ["c.jpg", "one/b.jpg", "raw/r.jpg", "z/a.jpg"]


@pytest.mark.parametrize(
    ("file", "path"),
    [("p/caf?.jpg", "p"), ("p/caf?/a.jpg", "p"), ("caf?/a.jpg", "caf?"), ("caf?.csv", "caf?.csv")],
)
def test_a_latin_1_name_is_refused_in_a_message_that_prints(tmp_path, file, path):
    file, path = (tmp_path / name.replace("?", os.fsdecode(b"\xe9")) for name in (file, path))
    touch(file)
    with pytest.raises(HaluError, match=r"caf\\xe9\S* is not UTF-8.*Rename"):
        ids(path)


def test_a_latin_1_name_that_is_not_a_photo_does_no_harm(tmp_path):
    touch(tmp_path / os.fsdecode(b"caf\xe9.txt"), tmp_path / "café.jpg")
    assert ids(tmp_path) == ["café.jpg"]


@pytest.mark.parametrize(("call", "action"), [("unlink", "delete"), ("scandir", "list")])
def test_a_place_that_refuses_gives_a_message(tmp_path, monkeypatch, call, action):
    def refuse(*_, **__):
        raise OSError(errno.EACCES, "Permission denied")

    touch(tmp_path / "a/b.jpg")
    folder = locate(tmp_path / "a")
    # File modes do not bind root, whom CI may run as.
    with monkeypatch.context() as patch, pytest.raises(HaluError, match=f"Cannot {action} .*/a: Permission denied"):
        patch.setattr(os, call, refuse)
        folder.delete() if action == "delete" else folder.files()
    assert list(folder.files()) == ["b.jpg"]


def test_deleting_a_link_leaves_its_folder(tmp_path):
    touch(tmp_path / "a/b.jpg")
    (tmp_path / "link").symlink_to("a")
    locate(tmp_path / "link").delete()
    assert list(locate(tmp_path).files(recursive=True)) == ["a/b.jpg"] and locate(tmp_path).folders() == ["a"]
