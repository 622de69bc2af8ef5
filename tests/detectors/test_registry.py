import subprocess
import sys

import pytest

from halu.detectors import registry
from halu.detectors.base import DetectorContext
from halu.errors import HaluError
from halu.inference.samples import SamplesPass
from halu.models.config import ModelConfig, Prompting
from halu.models.info import ModelInfo
from halu.tasks import TASKS


def context(task, when="after", **model):
    info = ModelInfo("made-up", 8, 16, 0, task.takes_image, task.takes_image, **model)
    return DetectorContext(ModelConfig("made-up"), Prompting(task, task.prompt, 8), info, (4, 8), when, task.span_kind)


@pytest.mark.parametrize("task", TASKS.values(), ids=str)
def test_a_tasks_default_detectors_exist_suit_it_and_need_no_extra_pass(task):
    for kind in map(registry.find, task.default_detectors):
        for setup in (context(task, when) for when in kind.sides):
            detectors = [kind(setup, **settings) for settings in kind.grid(setup)]
            assert kind.unsupported_reason(setup) is None and registry.passes_for(detectors) == []


@pytest.mark.parametrize("member", ["perplexity", "least_probability", "entropy", "objects"])
def test_a_members_new_version_is_a_new_version_of_the_whole(member, monkeypatch):
    kinds = [registry.find(name) for name in ("fusion", "opening", "linear")]
    before = [kind.version() for kind in kinds]
    monkeypatch.setattr(registry.find(member), "changed_in", "9.0.0", raising=False)
    assert [kind.version() != old for kind, old in zip(kinds, before, strict=True)] == [True, True, False]


def test_each_pass_is_listed_with_exactly_its_columns():
    for listed in registry.PASSES.values():
        assert tuple(registry.passes_filling(listed[:1])[-1].schema.names) == listed
    everything = [*SamplesPass.schema.names, *(column for listed in registry.PASSES.values() for column in listed)]
    assert len(everything) == len(set(everything))


def test_detectors_refuse_a_task_or_a_model_that_they_cannot_work_on():
    def refusing(setup, reason):
        return {name for name in registry.DETECTORS if registry.find(name).unsupported_reason(setup) == reason}

    setup = context(TASKS["qa"], batchable=False)
    assert refusing(setup, "it is for captions") == {"object_count", "opening", "glsim"}
    assert refusing(setup, setup.model_info.unbatchable_reason) == {"ssp", "tsv", "ccs", "egh", "p_true", "verbalised"}


def test_a_misspelt_detector_gets_a_suggestion():
    with pytest.raises(HaluError, match=r"no detector 'fussion'. Did you mean fusion\?"):
        registry.find("fussion")


def test_only_ssp_and_tsv_import_torch():
    script = """
import sys
import halu.pipeline.detector_plans, halu.pipeline.extra_passes
from halu.detectors import registry
[registry.find(name) for name in registry.DETECTORS.keys() - {"ssp", "tsv"}]
assert len(registry.passes_filling(listed[0] for listed in registry.PASSES.values() if listed != ("noise",))) == 6
print({"torch", "transformers", "sklearn"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
