import functools
import json
import os
import shutil
import uuid

import numpy as np
import pytest

# No client may look for credentials at a cloud's metadata address.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# The tests run more processes than a small machine has cores, where threads that spin would starve them.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Each Ray would otherwise list its log files ten times a second.
os.environ.setdefault("RAY_LOG_MONITOR_MANY_FILES_THRESHOLD", "0")
for name in ("RAY_ADDRESS", "HALU_STORE", "HALU_EXPERIMENT", "HALU_SET", "HALU_TOKEN", "HALU_TRAIN_RESOURCE"):
    os.environ.pop(name, None)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a tiny model, by its name in `tests.tiny`."""
    from tests import tiny

    return functools.cache(lambda name: tiny.save(name, tmp_path_factory.mktemp("models") / name))


@pytest.fixture(scope="session")
def nli_folder(tmp_path_factory):
    import torch
    import transformers as T

    from tests import tiny

    folder = tmp_path_factory.mktemp("nli")
    labels = dict(enumerate(["NEUTRAL", "CONTRADICTION", "ENTAILMENT"]))
    config = T.BertConfig(**tiny.TEXT | {"num_hidden_layers": 1}, id2label=labels, initializer_range=0.5)
    torch.manual_seed(0)
    T.BertForSequenceClassification(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """A table of 160 pictures, each with some of the tiny models' objects."""
    from tests import tiny

    folder, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    rows = []
    for i in range(160):
        (folder / f"{i}.png").write_bytes(tiny.picture(i))
        rows.append(
            {
                "id": f"p{i}",
                "image": f"{i}.png",
                "objects": [o for o in tiny.OBJECTS if random.random() < 0.6],
            }
        )
    (folder / "photos.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "photos.jsonl"


@pytest.fixture(scope="session")
def questions(tmp_path_factory):
    """A table of 120 questions, whose right answers are words that the tiny models often say."""
    from tests import tiny

    file = tmp_path_factory.mktemp("questions") / "questions.jsonl"
    rows = [
        {
            "id": f"q{i}",
            "question": tiny.sentence(i, 4 + i % 5),
            "answers": tiny.sentence(1000 + i, 8).split(),
        }
        for i in range(120)
    ]
    file.write_text("\n".join(map(json.dumps, rows)))
    return file


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    if not shutil.which("weed"):
        assert not os.environ.get("CI"), "CI must have SeaweedFS"
        pytest.skip("needs SeaweedFS's `weed` on PATH")
    from tests import servers

    server = servers.Seaweed(tmp_path_factory.mktemp("seaweed"))
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        server.make_bucket("halu")
        yield server
    servers.end(server.process)


@pytest.fixture
def s3_uri(seaweed):
    return f"s3://halu/a prefix/{uuid.uuid4().hex[:8]}"


@pytest.fixture(scope="session")
def caption_run(checkpoint, photos, tmp_path_factory):
    """A finished run on embedded Ray: its experiment, its store and its results."""
    import halu

    experiment = {
        "name": "captions",
        "model": checkpoint("llava"),
        "data": str(photos),
        "max_new_tokens": 12,
        "taps": {"layers": [2, 4]},
        "split": {"calibration": 0.2},
        "detectors": ["halp", "linear", "objects", "fusion", "opening"],
        "sweep": {"halp": {"trials": 3, "settings": {"epochs": 3}}, "opening": {"settings": {"tokens": 5}}},
        "resources": {"max_workers": 1},
    }
    store = tmp_path_factory.mktemp("store")
    return experiment, store, halu.run(experiment, store)
