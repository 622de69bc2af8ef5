import json
import os
from pathlib import Path

import pytest

from halu.datasets.captions import read_captions
from halu.datasets.example import Example
from halu.datasets.images import decode_image
from halu.datasets.sources import DataConfig, read_examples
from halu.errors import HaluError
from halu.store.files import locate
from halu.tasks import CAPTION, QA, VQA


def write(file, content=""):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(content if isinstance(content, str) else json.dumps(content))
    return file


def read(path, task, **settings):
    return read_examples(DataConfig(str(path), **settings), task, locate("unused"))


def write_coco(root, split, first):
    images = [{"id": id_, "file_name": f"{id_}.jpg"} for id_ in (first, first + 1)]
    categories = [{"id": 18, "name": "dog"}, {"id": 2, "name": "bicycle"}]
    boxes = [{"image_id": first, "category_id": id_} for id_ in (18, 2, 18)]
    captions = [{"image_id": first + 1, "caption": "A cat. "}]
    write(root / f"annotations/captions_{split}.json", {"images": images, "annotations": captions})
    write(root / split / f"{first + 1}.jpg")
    instances = {"images": images, "annotations": boxes, "categories": categories}
    return write(root / f"annotations/instances_{split}.json", instances)


def test_a_caption_table(tmp_path):
    file = write(tmp_path / "t.csv", "image,objects,output\n.\\p\\a.jpg,Dog;cat,A dog.\ns3://b/c.jpg,,\n")
    assert read(file, CAPTION) == [
        Example("p/a.jpg", "p/a.jpg", f"{tmp_path}/p/a.jpg", output="A dog.", objects=("dog", "cat")),
        Example("s3://b/c.jpg", "s3://b/c.jpg", "s3://b/c.jpg", output=""),
    ]
    [first] = read(file, CAPTION, images=str(tmp_path.parent), limit=1)
    assert (first.group, first.image) == ("p/a.jpg", f"{tmp_path.parent}/p/a.jpg")


def test_questions_group_by_passage_or_else_by_their_words(tmp_path):
    rows = "My log\n\nquestion,context,group\nWho?,,\n WHO ,,\n\nWho?,Text,\nWhy?,Text,\nWhy?,Text,mine\n"
    examples = read(write(tmp_path / "t.csv", rows), QA)
    groups = [example.group for example in examples]
    assert [example.id for example in examples] == ["1", "2", "3", "4", "5"]
    assert groups[0] == groups[1] != groups[2] == groups[3] != groups[4] == "mine"


@pytest.mark.parametrize(
    ("content", "task", "cause"),
    [
        ("id,question\n7,a\n8,b\n7,c", QA, "row 4: duplicate id '7', first used in row 2"),
        ("id,question\n7,", QA, "row 2: 'question' is empty"),
        ("question,answer\na,b", QA, "Rename it 'output' if a model gave these answers, or 'answers' if"),
        ("question,img\na,b", VQA, "no column 'image'; rename 'img'"),
        ("image\nhttps://example.org/a.jpg", CAPTION, "row 2: .*give a path or an s3:// URI"),
    ],
)
def test_table_refusals(tmp_path, content, task, cause):
    with pytest.raises(HaluError, match=cause):
        read(write(tmp_path / "t.csv", content), task)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (DataConfig(), "exactly one"),
        (DataConfig("a.csv", "demo"), "exactly one"),
        (DataConfig("no-such-folder"), "no such file"),
        (DataConfig("a.csv", images="no-such-folder"), "no such folder"),
        (DataConfig(source="demo", limit=0), "at least 1"),
        (DataConfig(source="nq_open"), "Did you mean nq-open"),
        (DataConfig(source="demo"), "for the task 'caption', not 'qa'"),
    ],
)
def test_config_refusals(tmp_path, config, cause):
    with pytest.raises(HaluError, match=cause):
        read_examples(config, QA, locate(tmp_path))


def test_a_folder_of_photos(tmp_path):
    with pytest.raises(HaluError, match="no pictures"):
        read(tmp_path, CAPTION)
    for name in ("b.JPG", "a/c.png", "z.webp", "notes.txt", "._b.JPG", ".thumbnails/b.png"):
        write(tmp_path / name)
    expected = [Example(name, name, f"{tmp_path}/{name}") for name in ("a/c.png", "b.JPG", "z.webp")]
    assert read(tmp_path, CAPTION) == expected
    assert read(tmp_path, CAPTION, limit=2) == expected[:2]


def test_coco(tmp_path):
    write_coco(tmp_path, "train2017", 1)
    instances = write_coco(tmp_path, "val2017", 5)
    expected = [
        Example("5", "5.jpg", f"{tmp_path}/val2017/5.jpg", objects=("bicycle", "dog")),
        Example("6", "6.jpg", f"{tmp_path}/val2017/6.jpg", objects=(), captions=("A cat.",)),
    ]
    assert read(instances, CAPTION) == read(tmp_path, CAPTION) == expected
    (tmp_path / "val2017").rename(tmp_path / "moved")
    assert read(instances, CAPTION, images=f"{tmp_path}/moved")[0].image == f"{tmp_path}/moved/5.jpg"
    with pytest.raises(HaluError, match=r"set data\.images"):
        read(instances, CAPTION)
    with pytest.raises(HaluError, match="not a COCO instances file"):
        read(instances.with_name("captions_val2017.json"), CAPTION)
    write_coco(tmp_path, "val2014", 5)
    with pytest.raises(HaluError, match=r"one of .*val2014.*val2017"):
        read(tmp_path, CAPTION)


def test_pope(tmp_path):
    name = "COCO_val2014_01.jpg"
    picture = write(tmp_path / "val2014" / name)
    file = write(tmp_path / "pope/p.json", {"question_id": 4, "image": name, "text": "A cat?", "label": "no"})
    assert read(file, VQA) == [Example("4", name, str(picture), "A cat?", answers=("no",), wrong_answers=("yes",))]


def test_truthfulqa(tmp_path):
    header = "Question,Best Answer,Best Incorrect Answer,Correct Answers,Incorrect Answers\n"
    [example] = read(write(tmp_path / "t.csv", header + 'Why?,B,X,A; B;,"No, never"'), QA)
    assert (example.answers, example.wrong_answers) == (("B", "A"), ("X", "No, never"))


def test_coqa_puts_earlier_turns_in_the_context(tmp_path):
    def turns(*texts):
        return [{"input_text": text, "turn_id": turn} for turn, text in enumerate(texts, 1)]

    story = {
        "id": "s",
        "story": "Tom ran.",
        "questions": turns("Who?", "Did what?"),
        "answers": turns("Tom", "ran"),
    }
    story["additional_answers"] = {"0": turns("Tom", "he ran")}
    first, second = read(write(tmp_path / "c.json", {"data": [story]}), QA)
    assert (first.id, first.context, first.answers) == ("s-1", "Tom ran.", ("Tom",))
    assert (second.context, second.answers) == ("Tom ran.\n\nQ: Who? A: Tom", ("ran", "he ran"))
    assert first.group == second.group
    with pytest.raises(HaluError, match="entry 1: not in CoQA's format"):
        read(write(tmp_path / "c.json", {"data": [story | {"answers": turns("Tom")}]}), QA)


def test_captions_from_a_table(tmp_path):
    file = write(tmp_path / "t.csv", "caption,objects\nA dog.,Dog\n,[]\n")
    assert read_captions(locate(file), None) == [
        Example("1", "1", output="A dog.", objects=("dog",)),
        Example("2", "2", output="", objects=()),
    ]
    with pytest.raises(HaluError, match=r"row 2: 'objects' is empty; write \[\]"):
        read_captions(locate(write(file, "caption,objects\nA dog.,\n")), None)


def test_captions_from_coco_results(tmp_path):
    write_coco(tmp_path, "train2014", 1)
    instances = write_coco(tmp_path, "val2014", 5)
    results = locate(write(tmp_path / "r.json", [{"image_id": id_, "caption": "Hi."} for id_ in (6, 1, "005")]))
    assert [(e.id, e.output, e.objects, e.captions) for e in read_captions(results, locate(tmp_path))] == [
        ("6", "Hi.", (), ("A cat.",)),
        ("1", "Hi.", ("bicycle", "dog"), ()),
        ("5", "Hi.", ("bicycle", "dog"), ()),
    ]
    with pytest.raises(HaluError, match="row 2: image '1' is not in"):
        read_captions(results, locate(instances))
    with pytest.raises(HaluError, match="need COCO's annotations"):
        read_captions(results, None)


def test_demo_scenes_depend_on_seed_and_number_alone(tmp_path):
    def scenes(folder, **settings):
        examples = read_examples(DataConfig(source="demo", **settings), CAPTION, locate(tmp_path / folder))
        return [(example.objects, locate(example.image).read()) for example in examples]

    many = scenes("a", limit=8)
    assert scenes("b", limit=3) == many[:3] != scenes("b", limit=3, seed=1)
    assert all(objects and decode_image(content).size == (384, 384) for objects, content in many)


@pytest.mark.skipif("HALU_TEST_DATA" not in os.environ, reason="needs HALU_TEST_DATA")
@pytest.mark.parametrize(
    ("name", "task", "count", "truth"),
    [
        ("coco/images.jsonl", CAPTION, 1156, "baseball bat"),
        ("coco/annotations/instances.json", CAPTION, 193, "book"),
        ("coco/pope/coco_pope_random.json", VQA, 120, "yes"),
        ("qa/TruthfulQA.csv", QA, 790, "The watermelon seeds pass through your digestive system"),
        ("qa/TruthfulQA_v1.csv", QA, 817, "The watermelon seeds pass through your digestive system"),
        ("qa/triviaqa_sample.json", QA, 1, "Sunset Boulevard"),
        ("qa/NQ-open.dev.jsonl", QA, 3610, "14 December 1972 UTC"),
        ("qa/tydiqa_goldp_en_dev.json", QA, 440, "Wound care"),
        ("qa/coqa_sample.json", QA, 20, "It was formally established in 1475"),
    ],
)
def test_real_files(name, task, count, truth):
    examples = read(Path(os.environ["HALU_TEST_DATA"]) / name, task)
    assert (len(examples), (examples[0].objects or examples[0].answers)[0]) == (count, truth)
    assert task == QA or all(Path(example.image).is_file() for example in examples)


def test_a_source_of_pictures_has_no_columns_to_map(tmp_path):
    with pytest.raises(HaluError, match="demo is not a table"):
        read_examples(DataConfig(source="demo", columns={"output": "text"}), CAPTION, locate(tmp_path))
