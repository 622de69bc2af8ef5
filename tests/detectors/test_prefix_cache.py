"""The prefix cache stays within its bounds, and what it leaves out changes no result."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from halu.detectors.ssp import Ssp
from halu.inference.cache import KeyValues
from halu.inference.engine import Engine
from halu.inference.prefill import Prefix
from halu.models.loading import load_model
from halu.store.rows import HeldColumns, Rows
from halu.training import host_memory
from halu.training.context import TrainingContext
from halu.training.prefix_cache import PrefixCache
from tests.contexts import answered, setup_for

IDS = list("abcdefgh")
ROWS = Rows(HeldColumns([{"id": id} for id in IDS]), IDS)


@pytest.fixture(autouse=True)
def node(monkeypatch, tmp_path):
    """A node outside any container, with 1 TB of memory that is all free."""
    memory = SimpleNamespace(total=10**12, available=10**12)
    monkeypatch.setattr(host_memory, "psutil", SimpleNamespace(virtual_memory=lambda: memory))
    monkeypatch.setattr(host_memory, "CGROUP", tmp_path)
    return memory


def prefixes(rows):
    """A prefix of 100 bytes for each row."""
    return [Prefix(id, KeyValues((torch.zeros(25),), ()), 1) for id in rows.ids]


def alone(value):
    return [value]


@pytest.mark.parametrize(("name", "dtype"), [("llama", "float32"), ("llava", "bfloat16")])
def test_training_gives_the_same_bits_whatever_the_budget(checkpoint, name, dtype):
    setup = setup_for(checkpoint(name))
    setup = replace(setup, model=replace(setup.model, dtype=dtype))
    rows, engine = answered(setup, 12), Engine(load_model(setup.model, 2, "cpu"), setup.prompting)

    def fit(budget):
        detector = Ssp(setup, layer=2, epochs=2, width=16)
        detector.training = TrainingContext(engine, cache := PrefixCache(engine, budget))
        scores_N = detector.fit(rows.take(range(7)), rows.take(range(7, 12)))
        return detector.weights | {"scores": scores_N}, cache

    expected, whole = fit(2**30)
    assert len(whole.kept["prefix"]) == 12
    for budget, counts in ((0, [0]), ((2**30 - whole.device_left) / 2, range(1, 12))):
        found, cache = fit(budget)
        assert len(cache.kept["prefix"]) in counts and len(cache.kept["clean"]) == 12
        np.testing.assert_equal(found, expected)


@pytest.mark.parametrize(("on_gpu", "budget", "kept"), [(True, 0, 7), (False, 10**6, 7), (False, 250, 4)])
def test_the_workers_of_a_node_together_leave_a_quarter_of_its_memory_free(node, on_gpu, budget, kept):
    caches = [PrefixCache(SimpleNamespace(on_gpu=on_gpu), budget) for _ in range(2)]
    node.total = 1000
    for row in range(len(ROWS)):
        for cache in caches:
            node.available = 1000 - 100 * sum(len(each.kept.get("prefix", ())) for each in caches)
            assert cache.get("prefix", ROWS.take([row]), prefixes, alone)[0].id == IDS[row]
    assert sum(len(cache.kept["prefix"]) for cache in caches) == kept


def test_states_are_computed_again_when_memory_is_nearly_full(node):
    cache, node.available = PrefixCache(SimpleNamespace(on_gpu=False), 10**6), node.total // 20
    found = cache.get("clean", ROWS, lambda rows: torch.arange(len(rows)), alone)
    assert [int(value) for value in found] == list(range(8)) and not cache.kept["clean"]


def test_only_missing_prefixes_are_computed_unless_another_rank_lacks_more():
    cache, calls = PrefixCache(SimpleNamespace(on_gpu=False), 600), []
    cache.get("prefix", ROWS, prefixes, alone)
    for other_rank, expected in ((0, "gh"), (3, "gha")):
        calls.clear()
        found = cache.get(
            "prefix", ROWS, lambda rows: calls.extend(rows.ids) or prefixes(rows), lambda own, n=other_rank: [own, n]
        )
        assert calls == list(expected) and [prefix.id for prefix in found] == IDS


@pytest.mark.parametrize(("limit", "share"), [("1000", 0.3), ("max", 1.0)])
def test_a_containers_limit_counts_and_its_page_cache_does_not(tmp_path, limit, share):
    for name, text in {"max": limit, "current": "900", "stat": "anon 600\nactive_file 100\ninactive_file 200"}.items():
        (tmp_path / f"memory.{name}").write_text(text + "\n")
    assert host_memory.free_share_after(100) == pytest.approx(share)
