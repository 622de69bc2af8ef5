import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import halu
from halu.detectors.base import DetectorContext
from halu.detectors.calibrated import CalibratedDetector
from halu.detectors.registry import find
from halu.errors import HaluError
from halu.evaluation.calibration import Calibrator
from halu.labels.vocabulary import Vocabulary
from halu.models.config import ModelConfig, Prompting, resolve_revision
from halu.models.info import read_model_info
from halu.models.loading import load_model
from halu.serving.identity import adopted
from halu.store.files import locate
from halu.store.rows import HeldColumns, Rows
from halu.store.runs import read_run
from halu.store.store import Store
from halu.store.sweeps import SweepFolder
from halu.tasks import CAPTION, QA
from tests import tiny

FINALISTS = [
    ("halp", "before"),
    ("objects", "before"),
    ("fusion", "before"),
    ("objects", "after"),
    ("fusion", "after"),
    ("opening", "after"),
]


@pytest.fixture
def exported(caption_run, tmp_path):
    def export(detector, when=None, **options):
        halu.export("captions", tmp_path / f"{detector}-{when}", caption_run[1], detector, when, **options)
        return tmp_path / f"{detector}-{when}"

    return export


@pytest.fixture
def pictures(photos):
    return [photos.parent / f"{i}.png" for i in range(24)]


def stored(caption_run, detector, when):
    store = Store.open(caption_run[1])
    [sweep] = [s for s in read_run(store, "captions").sweeps if (s.detector, s.when) == (detector, when)]
    return SweepFolder(store.sweeps / sweep.folder).scores().to_pandas()


def layer_calls(model):
    calls = []
    for at, layer in enumerate(model.layers):
        layer.register_forward_hook(lambda _m, args, _out, at=at: calls.append((at, *args[0].shape[:2])))
    return calls


@pytest.mark.parametrize(("detector", "when"), FINALISTS)
def test_an_export_gives_its_stored_predictions(caption_run, exported, photos, detector, when):
    test = stored(caption_run, detector, when).query("split == 'test'")
    scored = halu.load(exported(detector, when)).score([photos.parent / f"{id[1:]}.png" for id in test.id])
    np.testing.assert_allclose([row["risk"] for row in scored], test.risk, atol=1e-3)


def test_the_command_scores_in_order_in_a_fresh_process_without_ray(exported, photos, tmp_path):
    (tmp_path / "broken.jpg").write_bytes(b"no picture")
    script = "import sys, halu.cli; status = halu.cli.main(sys.argv[1:]); sys.exit(status + 7 * ('ray' in sys.modules))"
    inputs = [photos.parent / "3.png", tmp_path / "broken.jpg", photos]
    done = subprocess.run(
        [sys.executable, "-c", script, "score", exported("halp"), *inputs, "--format", "json"],
        capture_output=True,
    )
    rows = json.loads(done.stdout)
    assert [row["id"] for row in rows] == [*map(str, inputs[:2]), *(f"p{i}" for i in range(160))]
    assert rows[0]["risk"] == pytest.approx(rows[5]["risk"], abs=1e-5) and rows[1]["risk"] is None
    assert done.returncode == 1 and b"1 of 162 inputs have no risk" in done.stderr


def test_paths_bytes_and_pil_images_score_alike_from_s3(exported, caption_run, pictures, s3_uri):
    halu.export("captions", s3_uri, caption_run[1], "halp")
    inputs = [
        pictures[0],
        pictures[0].read_bytes(),
        Image.open(pictures[0]),
        {"id": "mine", "image": pictures[0]},
    ]
    rows = halu.load(s3_uri).score(inputs)
    assert np.ptp([row["risk"] for row in rows]) < 1e-6 and rows[3]["id"] == "mine"


@pytest.mark.parametrize(("tap", "layer", "width", "loaded"), [("vision", None, 16, 0), ("query", 2, 32, 2)])
def test_scoring_before_generation_loads_no_layer_that_it_does_not_read(
    checkpoint, tmp_path, pictures, tap, layer, width, loaded
):
    config = ModelConfig(checkpoint("llava"), resolve_revision(ModelConfig(checkpoint("llava"))), "float32")
    setup = DetectorContext(config, Prompting(CAPTION, CAPTION.prompt, 12), read_model_info(config), (2, 4), "before")
    probe = find("halp")(setup, tap=tap, layer=layer, epochs=1)
    [column], states = probe.needs(), np.random.default_rng(0).normal(size=(8, width))
    examples = [{"id": str(at), column: state, "hallucinated": at % 2 == 0} for at, state in enumerate(states)]
    rows = Rows(HeldColumns(examples), [example["id"] for example in examples])
    CalibratedDetector(probe, Calibrator.fit(probe.fit(rows, rows), rows.labels)).save(locate(tmp_path / "out"))
    guard = halu.load(tmp_path / "out")
    assert 0 < guard.score(pictures[0])[0]["risk"] < 1 and len(guard.engine(0).model.layers) == loaded


def test_a_promise_sets_the_threshold_on_the_calibration_rows(caption_run, exported):
    threshold = halu.load(exported("halp", promise="false-alarms=40%")).saved.threshold
    faithful = stored(caption_run, "halp", "before").query("split == 'calibration' and label == 0").risk
    assert threshold in set(faithful) and 0 < (faithful > threshold).mean() < 0.4
    with pytest.raises(HaluError, match="needs 230 faithful calibration groups"):
        exported("halp", promise="false-alarms=1%")


def test_a_loaded_model_is_used_and_another_model_prompt_or_processor_is_refused(
    exported, checkpoint, pictures, tmp_path
):
    folder, load = exported("halp"), transformers.AutoModelForImageTextToText.from_pretrained
    module, processor = (
        load(checkpoint("llava")),
        transformers.AutoProcessor.from_pretrained(checkpoint("llava")),
    )
    guard = halu.load(folder, module, processor)
    assert guard.engine().model.module is module
    assert guard.score(pictures[0])[0]["risk"] == pytest.approx(
        halu.load(folder).score(pictures[0])[0]["risk"], abs=1e-3
    )
    other = tiny.save("llava", tmp_path / "other", seed=1)
    processor.image_processor.do_normalize = False
    for arguments, message in [
        ({"model": other}, "was trained for"),
        ({"model": load(other)}, "was trained for"),
        ({"model": module, "processor": processor}, "This processor makes other inputs"),
        ({"prompt": "Say more."}, "trained for the prompt"),
    ]:
        with pytest.raises(HaluError, match=message):
            halu.load(folder, **arguments)


def test_a_loaded_model_of_another_type_or_with_changed_weights_is_refused(baseline, checkpoint):
    folder, load = baseline("perplexity"), transformers.AutoModelForCausalLM.from_pretrained
    with pytest.raises(HaluError, match=r'loaded in bfloat16.*dtype="float32"'):
        halu.load(folder, load(checkpoint("llama"), dtype="bfloat16"))
    module = load(checkpoint("llama"), dtype="float32")
    assert halu.load(folder, module).engine().model.module is module
    module.model.layers[1].self_attn.v_proj.weight.data += 1e-3
    with pytest.raises(HaluError, match=r"layers\.1\.self_attn\.v_proj\.weight is not the one"):
        halu.load(folder, module)


def test_a_guarded_generation_keeps_its_outputs_when_memory_runs_out_partway(baseline):
    guard, inputs = halu.load(baseline("constant")), [{"question": tiny.sentence(i, 3 + i % 5)} for i in range(12)]
    engine, steps = guard.engine(), []
    engine.batch_size = 4
    count = engine.model.module.register_forward_pre_hook(lambda *_: steps.append(None))
    expected = guard.generate(inputs, "mark")
    count.remove()

    def fail_near_the_end(*_):
        del steps[-1:]
        if len(steps) == 2:
            raise torch.OutOfMemoryError("out of memory")

    engine.model.module.register_forward_pre_hook(fail_near_the_end)
    assert guard.generate(inputs, "mark") == expected and engine.batch_size == 2


def test_a_guarded_generation_prefills_once_and_decodes_only_what_passes(exported, pictures):
    guard = halu.load(exported("fusion", "before"))
    plain = guard.generate(pictures, on_risk="mark")
    guard.saved.threshold = float(np.median([row["risk"] for row in plain]))
    calls = layer_calls(guard.engine().model)
    rows = guard.generate(pictures)
    assert [row["output"] for row in rows] == [
        p["output"] if p["risk"] <= guard.saved.threshold else None for p in plain
    ]
    assert sum(size for at, size, length in calls if at == 0 and length > 1) == len(pictures)
    assert max(size for _, size, length in calls if length == 1) <= len(pictures) // 2


def test_a_flagged_opening_is_decoded_no_further_and_the_others_end_as_they_would_have(exported, pictures):
    whole = halu.load(exported("linear")).generate(pictures, on_risk="mark")
    guard = halu.load(exported("opening"))
    marked = guard.generate(pictures, on_risk="mark")
    assert [row["output"] for row in marked] == [row["output"] for row in whole]
    np.testing.assert_allclose([r["risk"] for r in guard.score(pictures)], [r["risk"] for r in marked], atol=1e-4)
    guard.saved.threshold = float(np.median([row["risk"] for row in marked]))
    calls = layer_calls(guard.engine().model)
    rows = guard.generate(pictures)
    assert [row["output"] for row in rows] == [
        None if r["flagged"] else w["output"] for r, w in zip(rows, whole, strict=True)
    ]
    steps = [size for at, size, length in calls if at == 0 and length == 1]
    assert steps[0] > len(pictures) // 2 >= max(steps[guard.detector.tokens :])


def test_rewriting_keeps_the_safe_start_and_drops_the_barred_objects(exported, pictures):
    guard = halu.load(exported("objects", "after"))
    marked = guard.generate(pictures, on_risk="mark")
    threshold = float(np.mean([mention["risk"] for row in marked for mention in row["objects"]]))
    rewritten = guard.generate(pictures, on_risk="rewrite", mention_threshold=threshold)
    assert any(row["barred"] for row in rewritten)
    for before, after in zip(marked, rewritten, strict=True):
        assert all(before["output"][m["start"] : m["end"]] in tiny.OBJECTS for m in before["objects"])
        assert all(mention["risk"] <= threshold for mention in after["objects"])
        if not any(mention["risk"] > threshold for mention in before["objects"]):
            assert (after["output"], after["barred"]) == (before["output"], [])
        elif len(after["barred"]) == 1:
            cut = next(m["start"] for m in before["objects"] if m["risk"] > threshold)
            assert after["output"].startswith(before["output"][:cut].strip())
            assert after["barred"][0] not in [m.category for m in Vocabulary.coco().mentions(after["output"][cut:])]


@pytest.mark.parametrize("name", [*tiny.LANGUAGE_MODELS, *tiny.VISION_MODELS])
def test_an_unchanged_model_of_any_family_is_accepted_and_a_changed_one_is_not(checkpoint, name):
    config = ModelConfig(checkpoint(name), resolve_revision(ModelConfig(checkpoint(name))), "bfloat16")
    model = load_model(config)
    setup = DetectorContext(config, Prompting(QA, "{question}", 1), read_model_info(config), ())
    assert adopted(setup, model.module, None, False).module is model.module
    for weight in model.layers[-1].parameters():
        weight.mul_(1.1)
    with pytest.raises(HaluError, match="is not the one in the detector's checkpoint"):
        adopted(setup, model.module, None, False)
