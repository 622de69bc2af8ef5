"""One model on one data set, from the experiment to labelled rows: what to make, and making it."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from halu.cluster.data import connect_data
from halu.cluster.resources import Cluster
from halu.config.experiment import Experiment
from halu.config.spaces import Search, SweepConfig, boundary_configs, search_for
from halu.datasets.example import Example
from halu.datasets.sources import DataConfig, read_examples
from halu.detectors import registry
from halu.detectors.base import Detector, DetectorContext
from halu.detectors.baselines.consistency import nli_of
from halu.errors import HaluError
from halu.features import columns
from halu.labels.rules import LABELS, Labeller
from halu.models.config import DEFAULT_PROMPTS, FAMILY_PROMPTS, ModelConfig, Prompting, resolve_revision
from halu.models.info import ModelInfo, read_model_info
from halu.models.info_process import read_model_info_during
from halu.pipeline.extra_passes import run_extra_passes
from halu.pipeline.generate import GenerationSpec, generate, plan_shards
from halu.pipeline.ingest import INPUTS, ingest, input_artifacts, with_copies_grouped
from halu.pipeline.label import LabelShard, find_objects, found_artifact, label
from halu.progress import say
from halu.store.artifact import Artifact
from halu.store.files import locate
from halu.store.records import encode_record, read_record
from halu.store.rows import StoredColumns
from halu.store.store import Store


@dataclass
class Data:
    name: str
    examples: list[Example]
    inputs: Artifact
    truth: Artifact
    labeller: Labeller

    @staticmethod
    def read(experiment: Experiment, config: DataConfig, task: str, store: Store) -> "Data":
        examples = read_examples(config, task, store.downloads)
        if config.path and len(examples) == config.limit:
            say(f"Taking the first {config.limit:,} examples of {config.path}; data.limit=null takes all")
        examples = with_copies_grouped(examples)
        folder = config.path is not None and locate(config.path).is_folder()
        bare_photos = folder and all(example.objects is None for example in examples)
        labeller = Labeller.for_examples(experiment.labels, task, examples, bare_photos)
        return Data(data_name(config), examples, *input_artifacts(store, examples), labeller)


@dataclass
class DetectorPlan:
    """One detector on one side of generation."""

    kind: type[Detector]
    setup: DetectorContext
    search: Search

    @functools.cached_property
    def boundary_configs(self) -> list[Detector]:
        return boundary_configs(self.kind, self.setup, self.search)


class Collection:
    """Making one checks all that can be checked, and loads no weights."""

    def __init__(
        self, experiment: Experiment, cluster: Cluster, model: ModelConfig, model_info: ModelInfo, data: Data
    ) -> None:
        self.experiment, self.cluster, self.data, store = experiment, cluster, data, cluster.store
        prompting = prompting_for(experiment, model, model_info)
        self.spec = spec = GenerationSpec.of(
            store, model, model_info, prompting, data.inputs, cluster.resources.batch_size
        )
        self.detector_plans, groups, passes = required_features(experiment, cluster, model, model_info, data.labeller)
        self.taps = {group: spec.taps(store, group) for group in groups}
        self.nli = nli = nli_of(d for e in self.detector_plans for d in e.boundary_configs)
        judge = {"nli": model_name(ModelConfig(nli.name)), "nli_revision": nli.revision} if nli else {}
        self.passes = {
            name: spec.derived(store, name, asks=name, **judge if name in columns.NLI_PASSES else {}) for name in passes
        }
        self.found = found_artifact(store, data.labeller, data.inputs)
        truth = {"truth": data.truth.name, "found": self.found and self.found.name}
        self.labels = spec.derived(store, "labels", **truth, **data.labeller.spec)

    @property
    def title(self) -> str:
        return f"{model_name(self.subject.model)} on {self.data.name}"

    @property
    def artifacts(self) -> dict[str, Artifact]:
        found = {"found": self.found} if self.found else {}
        sources = {"inputs": self.data.inputs, "truth": self.data.truth, **found}
        return sources | {
            "generations": self.spec.generations,
            **self.taps,
            "labels": self.labels,
            **self.passes,
        }

    @property
    def columns(self) -> StoredColumns:
        schemas = {"inputs": INPUTS, "generations": columns.GENERATIONS, "labels": LABELS}
        schemas |= {group: columns.schema(group, self.spec.model_info) for group in self.taps}
        schemas |= {name: columns.PASSES[name] for name in self.passes}
        artifacts = self.artifacts
        held = {column: artifacts[role] for role, schema in schemas.items() for column in schema.names}
        return StoredColumns(held | {"group": self.data.truth})

    def ingest(self) -> None:
        ingest(self.data.examples, self.data.inputs, self.data.truth)
        self._errors([self.data.inputs])

    def collect(self) -> None:
        """Up to the labels."""
        data = self.data
        if self.found:
            find_objects(self.cluster, data.labeller, data.inputs, self.found)
        plan_shards(self.cluster, self.spec, [*self.taps.values(), self.labels])
        labelling = LabelShard(data.labeller, self.spec, data.truth, self.found, self.labels)
        # A rule labels a shard in less time than another worker takes to start.
        generate(self.cluster, self.spec, self.taps, None if data.labeller.config.rule == "judge" else labelling)
        self._errors([self.spec.generations, *self.taps.values()])
        label(self.cluster, labelling)

    def ask_more(self) -> None:
        run_extra_passes(self.cluster, self.spec, self.passes, self.nli)

    def labelled(self) -> dict[str, bool]:
        """The label of each example that detectors can use."""
        bad = self.errors()
        rows = self.labels.read(["hallucinated"]).to_pylist()
        return {
            row["id"]: row["hallucinated"] for row in rows if row["hallucinated"] is not None and row["id"] not in bad
        }

    def check_resources(self) -> None:
        """Refuse a request for more GPUs than the cluster can have."""
        if self.cluster.resources.gpus_per_worker and not self.spec.generations.is_planned:
            self.spec.pool(self.cluster, 1)

    def check_both_classes(self, labels: dict[str, bool], where: str, remedy: str = "") -> None:
        """Refuse labels of one class, and show a few outputs, since a wrong prompt or column is the usual cause."""
        if len(set(labels.values())) > 1:
            return
        kind = "hallucinated" if any(labels.values()) else "faithful"
        found = f"all {len(labels)} are {kind}" if labels else "no output has a label"
        shown = self.spec.generations.read(["text"], (list(labels) or [e.id for e in self.data.examples])[:3])
        outputs = "".join(f"\n  {row['id']}: {(row['text'] or '')[:200]!r}" for row in shown.to_pylist())
        raise HaluError(
            f"The labels of {where} are of one class: {found}. A detector needs both classes. "
            f"Check the prompt and the label rule against these outputs, use more examples{remedy}.{outputs}"
        )

    def errors(self) -> dict[str, str]:
        return self._errors([artifact for artifact in self.artifacts.values() if artifact.is_planned])

    def summary(self) -> dict[str, Any]:
        errors, labelled = self.errors(), self.labelled()
        rows = [
            row for row in self.labels.read(["status", "mentions", "present"]).to_pylist() if row["id"] not in errors
        ]
        statuses = Counter(row["status"] for row in rows)
        outputs = self.spec.generations.read(["text", "truncated"], list(labelled))
        summary = {
            "examples": len(self.data.examples),
            "bad": len(errors),
            **{status: statuses[status] for status in ("empty", "refusal", "unlabelled", "labelled")},
            "hallucinated": sum(labelled.values()),
            "truncated": sum(outputs["truncated"].to_pylist()),
            "words": sum(len(text.split()) for text in outputs["text"].to_pylist()) / max(len(labelled), 1),
        }
        if scored := [row for row in rows if row["mentions"] is not None]:
            mentions = [mention["hallucinated"] for row in scored for mention in row["mentions"]]
            mentions = [hallucinated for hallucinated in mentions if hallucinated is not None]
            recalled = sum(
                len({m["category"] for m in row["mentions"] if m["hallucinated"] is False}) for row in scored
            )
            summary["chair_i"] = sum(mentions) / max(len(mentions), 1)
            summary["recall"] = recalled / max(sum(len(row["present"]) for row in scored), 1)
        return summary

    def _errors(self, artifacts: Sequence[Artifact]) -> dict[str, str]:
        errors = {id: why for artifact in artifacts for id, why in artifact.errors.items()}
        total, limit = len(self.data.examples), self.experiment.max_bad_share
        if len(errors) > limit * total:
            raise HaluError(
                f"{len(errors)} of {total} examples are bad, past max_bad_share={limit}:\n{some_errors(errors)}"
            )
        return errors


def plan(experiment: Experiment, cluster: Cluster, will_run: bool = False) -> list[Collection]:
    """Every model on every data set. The data is read first, since its faults are the quickest to find.

    With `will_run`, Ray may start while a model that is new to the store is looked at.
    """
    for name in set(experiment.detectors or ()) - {"all"}:
        registry.find(name)
    for names in ([model_name(m) for m in experiment.model], [data_name(d) for d in experiment.data]):
        if repeated := [name for name in names if names.count(name) > 1]:
            raise HaluError(f"two models or data sets are both called {repeated[0]}: results could not tell them apart")
    # Several models are read sooner by one import of torch here.
    resolve = functools.partial(resolve_model, cluster=cluster, start_ray=will_run and len(experiment.model) == 1)
    task = experiment.task or task_for(experiment, resolve(experiment.model[0])[1])
    data = [Data.read(experiment, config, task, cluster.store) for config in experiment.data]
    models = [resolve(config) for config in experiment.model]
    return [Collection(experiment, cluster, *model, each) for model in models for each in data]


def resolve_model(config: ModelConfig, cluster: Cluster, start_ray: bool = False) -> tuple[ModelConfig, ModelInfo]:
    """The model with its revision and type settled. The store remembers its shape, which spares importing torch."""
    dtype = cluster.dtype if config.dtype == "auto" else config.dtype
    config = replace(config, revision=resolve_revision(config), dtype=dtype)
    file = cluster.store.model_info_file(config.identity)
    if record := read_record(file):
        return config, ModelInfo(**record)
    model_info = read_model_info_during(config, connect_data) if start_ray else read_model_info(config)
    file.write(encode_record(asdict(model_info)))
    return config, model_info


def task_for(experiment: Experiment, model_info: ModelInfo) -> Any:
    return experiment.task or ("caption" if model_info.sees_images else "qa")


def prompting_for(experiment: Experiment, model: ModelConfig, model_info: ModelInfo) -> Prompting:
    task = task_for(experiment, model_info)
    if task != "qa" and not model_info.sees_images:
        raise HaluError(f"{model.name} takes no image, so it cannot do the task {task}")
    if task == "qa" and model_info.sees_images:
        raise HaluError(f"{model.name} is a vision-language model: its tasks are caption and vqa")
    if (model_info.model_type, task) == ("blip", "vqa"):
        raise HaluError("BLIP's captioning model takes no question: its task is caption")
    prompt, tokens = DEFAULT_PROMPTS[task]
    choices = (model.prompt, experiment.prompt, FAMILY_PROMPTS.get((model_info.model_type, task)), prompt)
    prompt = next(choice for choice in choices if choice is not None)
    if task != "caption" and "{question}" not in prompt:
        raise HaluError(f"the prompt of a {task} task must hold {{question}}, where each question goes")
    return Prompting(task, prompt, experiment.max_new_tokens or tokens, experiment.reply_start)


def required_features(
    experiment: Experiment, cluster: Cluster, model: ModelConfig, model_info: ModelInfo, labeller: Labeller
) -> tuple[list[DetectorPlan], list[str], list[str]]:
    """The run's detectors, and the tap groups and extra passes that it collects."""
    chosen = experiment.taps.layers
    layers = (
        model_info.paper_layers
        if chosen == "paper"
        else range(1, model_info.n_layers + 1)
        if chosen == "all"
        else chosen
    )
    prompting, has_chair = prompting_for(experiment, model, model_info), labeller.config.rule == "chair"
    setup = DetectorContext(
        model,
        prompting,
        model_info,
        tuple(sorted(set(layers))),
        "after",
        has_chair,
        labeller.synonyms,
        experiment.seed,
    )
    groups = {
        "logits",
        *["vision"] * model_info.sees_images,
        *(f"states_{k}" for k in layers),
        *experiment.taps.also,
    }
    for group in groups:
        columns.check_group(group, model_info)
    detector_plans = _detector_plans(experiment, setup, bool(cluster.gpus_per_worker))
    needs = {
        column
        for detector_plan in detector_plans
        for detector in detector_plan.boundary_configs
        for column in detector.needs()
    }
    groups |= {group for group in map(columns.group_of, needs) if group}
    for group in groups:
        columns.check_group(group, model_info)
    return detector_plans, sorted(groups), columns.passes_for(needs)


def _detector_plans(experiment: Experiment, setup: DetectorContext, on_gpu: bool) -> list[DetectorPlan]:
    named = experiment.detectors
    names = registry.DETECTORS if named in (None, ["all"]) else dict.fromkeys([*registry.ALWAYS_BESIDE, *(named or ())])
    kinds = [registry.find(name) for name in names if named or name not in registry.NEED_ANOTHER_PASS]
    for name, count in Counter(kind.name for kind in kinds).items():
        if count > 1:
            raise HaluError(f"Two detectors are both called {name!r}. Give each class its own `name`.")
    for name in experiment.sweep:
        if name not in [kind.name for kind in kinds]:
            registry.find(name)
    detector_plans = []
    for kind in kinds:
        config = experiment.sweep.get(kind.name, SweepConfig())
        config = replace(config, trials=experiment.trials if config.trials is None else config.trials)
        refusals = {when: kind.unsupported_reason(replace(setup, when=when)) for when in kind.sides}
        if all(refusals.values()) and named not in (None, ["all"]):
            message = f"{kind.name} cannot run on {setup.model.name}: {refusals[kind.sides[0]]}"
            if len(experiment.model) == 1:
                raise HaluError(message)
            say(message)
        for side in (replace(setup, when=when) for when, refusal in refusals.items() if not refusal):
            detector_plans.append(DetectorPlan(kind, side, search_for(kind, side, config, on_gpu)))
    return detector_plans


def model_name(config: ModelConfig) -> str:
    return PurePosixPath(config.name).name if config.is_folder else config.name


def data_name(config: DataConfig) -> str:
    return config.name or config.source or PurePosixPath(config.path or "").name.partition(".")[0]


def some_errors(errors: dict[str, str], most: int = 5) -> str:
    lines = [f"  {id}: {why}" for id, why in list(errors.items())[:most]]
    return "\n".join(lines + [f"  and {len(errors) - most} more"] * (len(errors) > most))
