import io
import json
import random
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pooch
import pytest

from halu.datasets import downloads, sources
from halu.datasets.sources import DataConfig, read_examples
from halu.errors import HaluError
from halu.store.files import locate
from halu.tasks import CAPTION, QA

ZIP = "annotations_trainval2014.zip"


class Site(BaseHTTPRequestHandler):
    """Serves `files` by their last name, answers with each of `errors`, and hangs up after each of `cuts` bytes."""

    def do_GET(self):
        name = self.path.rpartition("/")[2]
        self.server.asked.append(name)
        if self.server.errors:
            return self.send_error(self.server.errors.pop(0))
        if (content := self.server.files.get(name)) is None:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return self.wfile.write(content[: self.server.cuts.pop(0) if self.server.cuts else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def site(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.files, server.asked, server.cuts, server.errors = {}, [], [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        homes = {name: f"{server.url}/{home.rpartition('/')[2]}" for name, home in sources.HOMES.items()}
        monkeypatch.setattr(sources, "HOMES", homes)
        monkeypatch.setattr(pooch.core, "time", SimpleNamespace(sleep=lambda _: None))
        monkeypatch.setattr(downloads, "RETRIES", 0)
        monkeypatch.setattr(downloads, "PARALLEL", 4)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def coco(site, tmp_path):
    images = [{"id": id_, "file_name": f"{id_}.jpg"} for id_ in range(20)]
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        for kind, note in (("instances", {"category_id": 1}), ("captions", {"caption": "Hi."})):
            notes = [note | {"image_id": image["id"]} for image in images]
            document = {"images": images, "annotations": notes, "categories": [{"id": 1, "name": "person"}]}
            file.writestr(f"annotations/{kind}_val2014.json", json.dumps(document))
    site.files = {ZIP: archive.getvalue()} | {image["file_name"]: b"%d" % image["id"] for image in images}
    return lambda **settings: read_examples(DataConfig(source="coco", **settings), CAPTION, locate(tmp_path))


def test_coco_resumes_and_fetches_only_what_is_missing(site, coco, tmp_path):
    site.cuts = [1250]
    with pytest.raises(HaluError, match="Run again to resume"):
        coco(limit=4)
    assert not list(tmp_path.iterdir())
    few = coco(limit=4)
    assert site.asked[:2] == [ZIP, ZIP]
    assert all((e.objects, e.captions, Path(e.image).read_text()) == (("person",), ("Hi.",), e.id) for e in few)
    assert coco(limit=7)[:4] == few
    assert len(site.asked) == 2 + 7
    assert coco(limit=4, seed=1) != few
    assert sorted(path.name for path in (tmp_path / "coco").iterdir()) == ["annotations", "val2014"]


def test_a_damaged_archive_is_not_kept(site, coco):
    whole, site.files[ZIP] = site.files[ZIP], b"<html>" * 100
    with pytest.raises(HaluError, match="cannot take annotations/instances"):
        coco(limit=1)
    site.files[ZIP] = whole
    assert len(coco(limit=1)) == 1


def test_a_missing_file_is_named_and_not_asked_for_again(site, coco, monkeypatch):
    monkeypatch.setattr(downloads, "RETRIES", 4)
    del site.files["3.jpg"]
    with pytest.raises(HaluError, match=r"3\.jpg: HTTP Error 404"):
        coco()
    assert site.asked.count("3.jpg") == 1


def test_a_file_that_changed_is_fetched_afresh(site, tmp_path):
    site.files["f"], site.cuts = b"a" * 500, [250]
    with pytest.raises(HaluError):
        downloads.fetch(f"{site.url}/f", locate(tmp_path / "f"))
    site.files["f"] = b"b" * 500
    downloads.fetch(f"{site.url}/f", locate(tmp_path / "f"))
    assert (tmp_path / "f").read_bytes() == b"b" * 500


@pytest.mark.parametrize("seed", range(5))
def test_retries_give_the_whole_file_wherever_it_is_cut(site, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(downloads, "RETRIES", 4)
    chance, site.errors = random.Random(seed), [503]
    site.files["f"], site.cuts = chance.randbytes(chance.choice([700, 733])), chance.sample(range(400), 3)
    downloads.fetch(f"{site.url}/f", locate(tmp_path / "f"))
    assert (tmp_path / "f").read_bytes() == site.files["f"]


def tarred(name, content):
    archive, entry = io.BytesIO(), tarfile.TarInfo(name)
    entry.size = len(content)
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        tar.addfile(entry, io.BytesIO(content))
    return archive.getvalue()


def test_an_archive_without_the_file_is_refused(site, tmp_path):
    site.files["a.tar.gz"] = tarred("other.json", b"{}")
    with pytest.raises(HaluError, match=r"cannot take wanted\.json .* no such file"):
        downloads.fetch_members(f"{site.url}/a.tar.gz", ["wanted.json"], locate(tmp_path))


QUESTIONS = {
    "truthfulqa": b"Question,Best Answer,Correct Answers,Incorrect Answers\nWho?,Tom,Tom,Ann",
    "nq-open": b'{"question": "Who?", "answer": ["Tom"]}',
    "triviaqa": tarred(
        "triviaqa-unfiltered/unfiltered-web-dev.json",
        b'{"Data": [{"QuestionId": "1", "Question": "Who?", "Answer": {"Value": "Tom", "Aliases": []}}]}',
    ),
    "coqa": b"""{"data": [{"id": "s", "story": "Tom ran.", "answers": [{"input_text": "Tom"}],
        "questions": [{"input_text": "Who?", "turn_id": 1}]}]}""",
    "tydiqa": b"""{"data": [{"paragraphs": [{"context": "Tom ran.", "qas": [
        {"id": "finnish-1", "question": "Kuka?", "answers": [{"text": "Tom"}]},
        {"id": "english-1", "question": "Who?", "answers": [{"text": "Tom"}]}]}]}]}""",
}


@pytest.mark.parametrize("source", QUESTIONS)
def test_a_question_source_is_fetched_once(site, tmp_path, source):
    site.files[sources.HOMES[source].rpartition("/")[2]] = QUESTIONS[source]
    for _ in range(2):
        [example] = read_examples(DataConfig(source=source, limit=1), QA, locate(tmp_path))
        assert (example.question, example.answers) == ("Who?", ("Tom",))
    assert len(site.asked) == 1
