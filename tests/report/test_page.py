import base64
import io
import json
import re
import shutil
import subprocess
import sys
from html import unescape
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pytest
import yaml
from PIL import Image

from halu.evaluation.leaderboard import grid_rows, leaderboard
from halu.evaluation.selection import Finalist
from halu.features.columns import GENERATIONS
from halu.labels.rules import LABELS
from halu.report import page as pages
from halu.report.curve_charts import reliability, risk_coverage
from halu.report.figures import save_figures
from halu.report.findings import findings_of
from halu.report.gallery import gallery, pieces
from halu.report.importance import importance
from halu.report.object_charts import count_mentions
from halu.report.verdict import verdict
from halu.store.files import locate
from halu.store.index import ExampleIndex
from halu.store.rows import HeldColumns, Rows
from halu.store.run_record import RunRecord
from halu.store.store import Store
from halu.store.sweeps import SweepFolder

ODD = "<script>x()</script>$x^$"
TEXTS = pa.list_(pa.string())
SCHEMAS = {
    "inputs": pa.schema({"image": pa.large_binary(), "question": pa.string(), "context": pa.string()}),
    "truth": pa.schema({"answers": TEXTS}),
    "generations": GENERATIONS,
    "labels": LABELS,
}
# How far apart each detector puts the classes, in standard deviations.
SKILLS = {
    ("constant", "before"): None,
    ("halp", "before"): 1.5,
    ("length", "after"): 0.2,
    ("ssp", "after"): 1,
    ("objects", "after"): 3,
}


def captions(count):
    """Every third one invents an object: two times in three a cat."""
    picture = io.BytesIO()
    Image.new("RGB", (900, 600), "teal").save(picture, "JPEG")
    for at in range(count):
        invents, name = at % 3 == 0, "cat" if at % 9 else "$x^$"
        mentions = [{"category": "dog", "start": 4, "end": 7, "hallucinated": False}]
        mentions += [{"category": name, "start": 12, "end": 15, "hallucinated": True}] * invents
        text = f"🙂 A dog, no {'cat' if invents else 'one'} {ODD} {'w' * 80}"
        labels = {"hallucinated": invents, "mentions": mentions, "present": ["dog"], "chair_i": invents / 2}
        yield {"id": f"{at}{ODD}", "image": picture.getvalue(), "text": text} | labels


def questions(count):
    for at in range(count):
        asked = {"question": f"Who is {ODD}?", "context": "A passage.", "answers": ["Ada"], "mentions": None}
        yield {"id": f"q{at}", "text": "Bob" if at % 3 == 0 else "Ada", "hallucinated": at % 3 == 0} | asked


def render_page(store, run):
    return pages.render_page(store, RunRecord.from_json(run))


def new_run(state="complete"):
    experiment = {"name": "demo", "labels": {"judge_url": "https://me:hunter2@judge.test/v1?key=hunter2"}}
    tables = {name: [] for name in ("collections", "sweeps", "results", "grid")}
    return {"name": "demo", "state": state, "version": "0.1.0", "experiment": experiment} | tables


def collect(store, run, examples, model, data, labels="chair"):
    artifacts, ids = {}, [example["id"] for example in examples]
    index = ExampleIndex(pa.table({"id": ids, "group": ids}))
    for role, schema in SCHEMAS.items():
        artifact = store.artifact(role, len(run["collections"]), schema)
        for at in range(0, len(examples), 32):
            artifact.append([example | {"key": example["id"], "seconds": 2} for example in examples[at : at + 32]])
        artifacts[role], index.pointers[role] = artifact.name, artifact.find(pa.array(ids))
    summary = dict.fromkeys(("bad", "empty", "refusal", "unlabelled", "truncated"), 0)
    summary |= {
        "labelled": len(examples),
        "hallucinated": sum(e["hallucinated"] for e in examples),
        "words": 7,
    }
    summary |= {"chair_i": 0.25, "recall": 0.6} if "chair_i" in examples[0] else {}
    config = {
        "model_config": {"name": model, "revision": "abc123"},
        "prompting": {"prompt": ODD},
        "n_layers": 4,
    }
    names = {"model": model, "data": data, "labels": labels}
    run["collections"].append(names | config | {"artifacts": artifacts, "index": index.save(store), "summary": summary})


def trials_of(detector, random):
    if detector == "halp":
        taps = [("vision", None), *((tap, layer) for tap in ("image", "query") for layer in (2, 4))]
        return [{"tap": tap, "layer": k, "target": t} for t in ("binary", "chair_i") for tap, k in taps]
    draw = {"layer": [1, 2, 3], "mu": [0.0, 0.5, 1.0], "tau_t": random.random(9), "tau_h": random.random(9)}
    count = 12 if detector == "ssp" else 0
    return [{name: random.choice(values).item() for name, values in draw.items()} for _ in range(count)]


def sweep(store, run, examples, skills=SKILLS, budget=None):
    """Of the last collection. The first half of the examples is for validation, the second for the test."""
    random, collection, half = np.random.default_rng(budget or 0), run["collections"][-1], len(examples) // 2
    place = {"model": collection["model"], "data": collection["data"], "trained_on": collection["data"]}
    place |= {"train_labels": budget, "n_train": budget or 500, "n_validation": half}
    ids, labels = [e["id"] for e in examples], np.array([int(e["hallucinated"]) for e in examples])
    test = Rows(HeldColumns([e | {"group": e["id"]} for e in examples]), ids[half:])
    finalists = []
    for (detector, when), skill in skills.items():
        name = {"detector": detector, "when": when, "folder": f"sweep-{len(run['sweeps'])}"}
        folder, trials = SweepFolder(store.sweeps / name["folder"]), trials_of(detector, random)
        score = skill * (labels - 0.5) + random.normal(size=len(ids)) if skill else np.zeros(len(ids))
        risk = 1 / (1 + np.exp(-(skill or 0) * score) * (1 / labels.mean() - 1))
        scores = {"id": ids, "group": ids, "label": labels, "score": score, "risk": risk}
        scores["split"] = ["validation"] * half + ["test"] * len(test)
        if (detector, when) == ("objects", "before"):
            scores["spans"] = [[{"category": "cat", "risk": 0.4}]] * len(ids)
        elif detector == "objects":
            scores["spans"] = [
                [m | {"risk": 0.9 if m["hallucinated"] else 0.1} for m in e["mentions"]] for e in examples
            ]
        for number, settings in enumerate(trials):
            auroc = 0.6 + (settings["layer"] or 0) / 30 + random.random() / 50
            outcome = {"auroc": auroc, "state": "complete", "grid": detector == "halp"}
            folder.write_trial({"number": number, "settings": settings} | outcome)
            guesses = risk / 3 + random.normal(0, 0.08, len(ids))
            folder.write_grid_scores(settings, pa.table({"id": ids, "score": guesses}))
        run["sweeps"].append(place | name)
        run["grid"] += [place | name | cell.row for cell in grid_rows(folder, test, test)]
        chosen, validation = trials[-1] if trials else {}, 0.5 + (skill or 0) / 7
        record = {"files": "best", "settings": chosen, "validation_auroc": validation, "seconds_per_row": 0.05}
        folder.write_finalist(record, pa.table(scores))
        finalists.append(Finalist.load(detector, when, folder))
    run["results"] += [place | result.row for result in leaderboard(finalists, test)]


def words(page):
    return " ".join(unescape(re.sub(r"<style>.*</style>|<[^>]*>", " ", page, flags=re.S)).split())


def figures_in(page):
    """The texts inside each figure, by its title."""
    found = re.findall(r'<img alt="([^"]*)" src="data:image/svg\+xml;base64,([^"]*)"', page)
    return {unescape(alt): list(ElementTree.fromstring(base64.b64decode(svg)).itertext()) for alt, svg in found}


@pytest.fixture
def store(tmp_path):
    return Store.open(tmp_path / "store")


@pytest.fixture(scope="module")
def captioned(tmp_path_factory):
    store, run, examples = Store.open(tmp_path_factory.mktemp("store")), new_run(), list(captions(180))
    collect(store, run, examples, ODD, "photos")
    sweep(store, run, examples)
    # A collapsed fit has no figure at all.
    failed = {key: value for key, value in run["grid"][0].items() if "auroc" not in key}
    run["grid"].append(failed | {"tap": "concat", "note": "collapsed"})
    return store, run


@pytest.fixture(scope="module")
def page(captioned):
    return render_page(*captioned)


def test_the_page_opens_with_the_answer(captioned, page):
    opening = words(page).partition("Leaderboard")[0]
    [winner] = [row for row in captioned[1]["results"] if row["detector"] == "objects"]
    assert "60 of 180 outputs are hallucinated (33%)" in opening
    assert (
        f"Winner after generating, recommended objects Test AUROC {winner['auroc']:.3f} [{winner['auroc_low']:.3f},"
        in opening
    )
    assert "50 ms 2.5% of generating (2.0 s)" in opening
    assert "The nearest: ssp is behind by" in opening


def test_every_figure_is_drawn_and_dollar_signs_stay_text(page):
    figures = figures_in(page)
    assert list(figures) == [
        *("AUROC by layer", "MSE of CHAIR_i by layer", "Image tap against query tap"),
        *("ssp (after): layer × μ", "ssp (after): τ_T × τ_H", "halp (before): layer × tap"),
        *("ssp (after): importance of each setting", "halp (before): importance of each setting"),
        *("ROC", "Reliability", "Risk and coverage"),
        *("The most hallucinated objects", "The objects least to be believed"),
    ]
    assert "concat" not in figures["AUROC by layer"]
    assert "Failed fits have no point: 1 of the grid's 11." in words(page)
    assert {"$x^$", "20 of 20", "cat", "40 of 40"} <= set(figures["The most hallucinated objects"])


def test_the_experiment_is_pinned_and_holds_no_secret(page):
    experiment = yaml.safe_load(unescape(re.search(r'<pre id="experiment">(.*?)</pre>', page, re.S)[1]))
    assert experiment["model"] == [{"name": ODD, "revision": "abc123"}]
    assert experiment["labels"] == {"judge_url": "https://judge.test/v1"}


def test_in_a_browser(page, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no Chromium on PATH")
    file = tmp_path / "report.html"
    file.write_text(page, "utf-8")
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=[f"--disable-{x}" for x in quiet])
        tab, requests, complaints = browser.new_page(viewport={"width": 380, "height": 800}), [], []
        tab.on("request", lambda request: requests.append(request.url))
        tab.on("console", lambda message: complaints.append(message.text))
        tab.goto(file.as_uri())
        assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]
        assert complaints == []
        assert tab.evaluate("document.scripts.length") == 0
        assert tab.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert tab.evaluate("getComputedStyle(document.body).maxWidth") == "1180px"
        assert tab.inner_text(".opening h2") == f"{ODD} on photos"
        assert tab.inner_text(".card .meta span").endswith(ODD)
        assert tab.text_content(".card .output").startswith(f"🙂 A dog10%, no cat90% {ODD}")
        assert tab.inner_text(".card mark") == "cat"
        tab.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        assert tab.evaluate("document.documentElement.scrollWidth") <= 380
        browser.close()


def test_the_gallery_shows_the_surest_of_each_kind(captioned):
    [findings] = findings_of(captioned[0], RunRecord.from_json(captioned[1]))
    found = gallery(findings)
    mean_risk = np.mean(findings.scores(found.detector, "validation")["risk"])
    assert (found.detector["detector"], found.threshold) == ("objects", pytest.approx(mean_risk))
    assert found.threshold == pytest.approx(1 / 3, abs=0.05)
    test = sorted(findings.scores(found.detector).to_pylist(), key=lambda row: row["risk"])
    bad, good = ([row for row in test if row["label"] == label] for label in (1, 0))
    expected = [
        [row for row in reversed(bad) if row["risk"] > mean_risk],
        [row for row in bad if row["risk"] <= mean_risk],
        [row for row in reversed(good) if row["risk"] > mean_risk],
        [row for row in good if row["risk"] <= mean_risk],
    ]
    for section, rows, total in zip(found.sections, expected, (30, 30, 60, 60), strict=True):
        assert [card["id"] for card in section.cards] == [row["id"] for row in rows[:3]]
        assert section.note.startswith(f"{len(rows)} of {total} ")
    assert Image.open(io.BytesIO(found.sections[0].cards[0]["image"])).size == (420, 280)
    assert count_mentions(findings) == ({"cat": 40, "$x^$": 20}, {"dog": 180, "cat": 40, "$x^$": 20})


def test_a_winner_that_names_objects_before_generation_gets_a_gallery(store):
    run, examples = new_run(), list(captions(120))
    collect(store, run, examples, "model", "photos")
    sweep(store, run, examples, {("objects", "before"): 3, ("length", "after"): 0.1})
    assert "The test rows where objects (before generating) was surest" in words(render_page(store, run))


def test_a_run_from_before_the_recommendation_names_what_export_writes(store):
    run, examples = new_run(), list(questions(60))
    collect(store, run, examples, "model", "data", "match")
    sweep(store, run, examples, {("linear", "after"): 3, ("lucky", "after"): 3.1})
    for row in run["results"]:
        del row["recommended"]
        row["winner"] = row["detector"] == "lucky"
    text = words(render_page(store, run))
    assert "The recommended detector, which halu export writes, is linear (after generating)" in text
    assert "Winner after generating lucky" in text and "default detector" not in text


def test_overlapping_mentions_repeat_no_text():
    mentions = [{"start": 2, "end": 9}, {"start": 6, "end": 9}]
    assert [piece["text"] for piece in pieces("a hot dog!", mentions, None)] == ["a ", "hot dog", "!"]


def test_several_models_budgets_and_transfer(store, tmp_path):
    run, examples, skills = new_run(), list(questions(60)), {("constant", "before"): None, (ODD, "after"): 2}
    collect(store, run, examples, "$x^$\x01/$x^$\x01", "../a", "model-labelled by judge")
    for budget in (None, 20):
        sweep(store, run, examples, skills, budget)
    moved = {"trained_on": "b", "auroc": 0.612, "auroc_low": 0.5, "auroc_high": 0.7}
    run["results"].append(run["results"][1] | moved)
    collect(store, run, examples, "other", "b", "match")
    page = render_page(store, run)
    text, figures = words(page), figures_in(page)
    assert "<script" not in page
    assert text.count("These labels are model-labelled by judge.") == 1
    assert "There were 500 training rows" in text and "With 20 training rows" in text
    assert f"{ODD} (after) {run['results'][1]['auroc']:.3f}" in text and text.count("0.612 [0.500, 0.700]") == 1
    assert f"Who is {ODD}? Bob Accepted: Ada" in text
    assert {"20", "500"} <= set(figures["AUROC by number of labels"])
    assert {"$x^$ ", "../a", "other"} <= set(figures["The winners, model by model"])

    names = save_figures(store, RunRecord.from_json(run), locate(tmp_path / "figures"))
    assert sorted(names) == sorted(file.name for file in (tmp_path / "figures").iterdir())
    assert len(names) == 2 * len(figures)
    assert (tmp_path / "figures" / "1-x-x-on-a-roc.pdf").read_bytes().startswith(b"%PDF")


def test_too_few_test_groups_give_no_figure(store):
    run, examples = new_run(), list(captions(12))
    collect(store, run, examples, "model", "photos")
    sweep(store, run, examples, {("halp", "before"): 1, ("length", "after"): 1})
    page = render_page(store, run)
    assert "Too few test rows to tell. Only 2 test groups are hallucinated" in words(page)
    assert not {"ROC", "AUROC by layer"} & set(figures_in(page))


@pytest.mark.parametrize("state", ["collecting", "collected", "sweeping"])
def test_a_run_without_results(store, state):
    run = new_run(state)
    collect(store, run, list(questions(9)), "model", "data", "match")
    if state == "collecting":
        # The first collection has been labelled, and the second has not.
        collect(store, run, list(questions(9)), "model", "more", "match")
        del run["collections"][1]["summary"]
        store.artifacts.delete()
    text = words(render_page(store, run))
    assert ("only collected" if state == "collected" else f"not finished ({state})") in text
    assert text.count("Accepted: Ada") == (0 if state == "collecting" else 6)
    assert "Leaderboard" not in text


@pytest.mark.parametrize(
    ("auroc_low", "gaps", "headline", "reason"),
    [
        (
            0.7,
            {"a": (-0.2, -0.3, -0.1), "b": (-0.1, -0.15, -0.02)},
            "more than noise",
            "b is behind by 0.100 [0.020, 0.150]",
        ),
        (
            0.7,
            {"a": (-0.05, -0.06, -0.04), "length": (-0.1, -0.2, 0.01)},
            "within noise",
            "beat the trivial length",
        ),
        (0.7, {"a": (0.03, -0.01, 0.07)}, "No lead", "a is ahead by 0.030 [-0.010, 0.070]"),
        (0.7, {"a": (0.09, -0.01, 0.2), "b": (0.05, 0.01, 0.09)}, "Beaten", "b is ahead by 0.050"),
        (0.49, {"a": (-0.2, -0.3, -0.1)}, "Not shown to beat chance", "0.5"),
        (0.7, {}, "Better than chance", "No other detector"),
    ],
)
def test_the_verdict_follows_the_paired_intervals(auroc_low, gaps, headline, reason):
    winner = {"detector": "w", "when": "after", "winner": True, "auroc": 0.8, "auroc_low": auroc_low}
    columns = ("vs_winner", "vs_winner_low", "vs_winner_high")
    rivals = [winner | {"detector": n, "winner": False} | dict(zip(columns, g, strict=True)) for n, g in gaps.items()]
    found = verdict(winner, [winner, *rivals, {"when": "before", "winner": False}])
    assert headline in found.headline and reason in found.reason


def test_importance_finds_the_setting_that_decides():
    random = np.random.default_rng(0)
    settings = [{"layer": [1, 2, None][at % 3], "rate": random.random(), "fixed": 1} for at in range(60)]
    trials = [{"settings": each, "auroc": 0.5 + (each["layer"] or 0) / 10} for each in settings]
    assert importance(trials) == {"layer": pytest.approx(1, abs=0.1), "rate": pytest.approx(0, abs=0.1)}
    assert importance(trials) == importance(trials)
    assert importance([trial | {"auroc": 0.5} for trial in trials]) == {}
    assert importance(trials[:7]) == {}
    assert "layer" not in importance([trial for trial in trials if trial["settings"]["layer"] != 2])


def test_a_setting_takes_no_credit_for_the_trials_that_it_does_not_apply_to():
    settings = [{"tap": "vision", "layer": None, "sizes": [1]}] * 10
    settings += [{"tap": "query", "layer": at % 5, "sizes": [at % 2]} for at in range(30)]
    shares = importance([{"settings": each, "auroc": 0.9 if each["tap"] == "vision" else 0.6} for each in settings])
    assert shares["layer"] == 0 and next(iter(shares)) == "tap"


def test_the_curves_values():
    labels, risks = np.array([0] * 9 + [1] + [0, 1] * 5), np.repeat([0.2, 0.6], 10)
    assert np.allclose(risk_coverage(labels, risks), [[0.5, 1], [0.1, 0.3]])
    bins = reliability(labels, risks, [str(at) for at in range(20)])
    assert np.allclose([(each["risk"], each["share"]) for each in bins], [(0.2, 0.1), (0.6, 0.5)])


def test_the_report_loads_neither_ray_nor_torch():
    code = "import json, sys, halu.report.page; print(json.dumps(list(sys.modules)))"
    loaded = json.loads(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)
    assert not {"ray", "torch", "optuna", "sklearn"} & set(loaded)
