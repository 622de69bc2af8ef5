"""One model on one data set, from its examples to labelled rows with their states."""

from dataclasses import asdict

import numpy as np
import pyarrow as pa

from halu.cluster.resources import Cluster
from halu.config.experiment import Experiment
from halu.errors import HaluError
from halu.models.config import ModelConfig
from halu.models.info import ModelInfo
from halu.pipeline.detector_plans import prompting_for, required_features
from halu.pipeline.extra_passes import PassWorker, pass_artifacts
from halu.pipeline.generate import GenerateWorker, ReadWorker
from halu.pipeline.generation_spec import GenerationSpec
from halu.pipeline.ingest import Dataset
from halu.pipeline.label import FindWorker, LabelWorker, label_key
from halu.pipeline.stage import StageWorker, run_stage
from halu.store import format1
from halu.store.artifact import Artifact
from halu.store.index import ExampleIndex
from halu.store.keys import content_key
from halu.store.run_record import CollectionRecord


class Collection:
    """The stages that collect, in order: `ingest`, `collect` and `run_extra_passes`.

    Making one checks all that can be checked, and loads no weights. With `dry_run`, the stages only look up what the
    store has.
    """

    index: ExampleIndex
    """Where each example's rows lie, for the stages that have run."""

    def __init__(
        self,
        experiment: Experiment,
        cluster: Cluster,
        model: ModelConfig,
        model_info: ModelInfo,
        data: Dataset,
        dry_run: bool = False,
    ) -> None:
        self.experiment, self.cluster, self.data, self.dry_run = experiment, cluster, data, dry_run
        prompting = prompting_for(experiment, model, model_info)
        self.spec = spec = GenerationSpec(cluster.store, model, model_info, prompting, cluster.resources.batch_size)
        self.detector_plans, groups, passes = required_features(experiment, cluster, model, model_info, data.labeller)
        self.taps = {group: spec.taps(group) for group in groups}
        self.extra_passes, self.passes = passes, pass_artifacts(spec, passes)
        self.finding = FindWorker(cluster.store, data.labeller) if data.labeller.finds_objects else None
        self.labelling = LabelWorker(spec, data.labeller, self.finding)
        self._errors: dict[int, str] = {}

    @property
    def title(self) -> str:
        """What messages call it: the model, and the data set."""
        return f"{self.spec.model.short_name} on {self.data.name}"

    @property
    def artifacts(self) -> dict[str, Artifact]:
        """Every artifact that it reads or writes, by role."""
        found = self.finding.artifacts if self.finding else {}
        outputs = {"generations": self.spec.generations, **self.taps, **self.labelling.artifacts, **self.passes}
        return self.data.artifacts | found | outputs

    @property
    def record(self) -> CollectionRecord:
        """The collection as a run's record describes it, before any stage has run."""
        return CollectionRecord(
            model=self.spec.model.short_name,
            data=self.data.name,
            labels=self.data.labeller.source,
            model_config=asdict(self.spec.model),
            prompting=self.spec.prompting.to_json(),
            n_layers=self.spec.model_info.n_layers,
            artifacts={role: artifact.name for role, artifact in self.artifacts.items()},
        )

    @property
    def good_N(self) -> np.ndarray:
        """Whether each example has come through every stage so far without an error."""
        return ~np.isin(np.arange(len(self.index)), list(self._errors))

    @property
    def errors(self) -> dict[str, str]:
        """Why each bad example failed, by id."""
        return {self.index.examples["id"][at].as_py(): why for at, why in sorted(self._errors.items())}

    def ingest(self) -> None:
        """Copy the examples into the store, and look up the outputs that it already has for them."""
        self.index = self.data.ingest(self.cluster, self.dry_run)
        self._note_errors(self.data.errors)
        if not self.dry_run:
            format1.copy_reusable_rows(
                self.cluster.store, self.spec.generations, [*self.taps.values(), *self.passes.values()]
            )

    def check_resources(self) -> None:
        """Refuse a request for more GPUs than the cluster can have, if there is anything left to generate."""
        if self.cluster.resources.gpus_per_worker:
            stored_N = self.spec.generations.find(self._keys("input_key")).stored_N
            if not stored_N[self.good_N].all():
                self.spec.pool(self.cluster, 1)

    def collect(self) -> None:
        """Give every example its output, its taps and its label."""
        if self.finding:
            self._run(self.finding, self._keys("picture_key"))
        quick_labels = None if self.data.labeller.asks_a_model else self.labelling
        self._run(GenerateWorker(self.spec, self.taps, quick_labels), self._keys("input_key"))
        keys = self.index.pointers["generations"].values("output_key")
        self.index.examples = self.index.examples.append_column("output_key", keys)
        self._run(ReadWorker(self.spec, self.taps), self._keys("output_key"))
        self._run(self.labelling, self.label_keys)

    def run_extra_passes(self) -> None:
        """Ask the model for what some detectors need beyond its output, such as samples."""
        if self.passes:
            self._run(PassWorker(self.spec, self.extra_passes), self._keys("output_key"))
        if (judging := PassWorker(self.spec, self.extra_passes, on_samples=True)).required:
            self._run(judging, self.index.pointers["samples"].values("output_key").combine_chunks())

    @property
    def label_keys(self) -> pa.Array:
        """The key of each example's label. It covers the input, the exact output and the ground truth."""
        keys = label_key(self._keys("output_key"), self._keys("truth_key"))
        if not self.data.labeller.rule.may_read_ids:
            return keys
        names = zip(self.index.examples["id"].to_pylist(), self.index.examples["group"].to_pylist(), strict=True)
        return label_key(keys, pa.array([content_key(name) for name in names]))

    def labels(self) -> dict[str, bool]:
        """Return the label of each example that detectors can use, by id. True is hallucinated."""
        columns = {"id": self.index.examples["id"], "label": self.index.pointers["labels"].values("hallucinated")}
        table = pa.table(columns).filter(self.good_N).drop_null()
        return dict(zip(table["id"].to_pylist(), table["label"].to_pylist(), strict=True))

    def _keys(self, column: str) -> pa.Array:
        """Return a column of keys, with null for the bad examples, which no further stage takes."""
        keys = self.index.examples[column].combine_chunks()
        return keys.take(pa.array(np.arange(len(keys)), mask=~self.good_N)) if self._errors else keys

    def _run(self, worker: StageWorker, keys: pa.Array) -> None:
        """Run one stage, and note the examples that failed in it."""
        run_stage(self.cluster, self.index, keys, worker, self.dry_run)
        for role in worker.required:
            self._note_errors(self.index.pointers[role].errors)

    def _note_errors(self, errors: dict[int, str]) -> None:
        """Add these examples' errors, by position. Raises HaluError once too large a share of examples is bad."""
        self._errors = errors | self._errors
        bad, total, limit = len(self._errors), len(self.index), self.experiment.max_bad_share
        if bad > limit * total and not self.dry_run:
            raise HaluError(
                f"{bad} of {total} examples are bad, which is past max_bad_share={limit}. Correct them, or raise that "
                f"setting to leave them out:\n{first_errors(self.errors)}"
            )


def first_errors(errors: dict[str, str], most: int = 5) -> str:
    """Return a few examples' errors as indented lines, with a count of the rest."""
    lines = [f"  {id}: {why}" for id, why in list(errors.items())[:most]]
    return "\n".join(lines + [f"  and {len(errors) - most} more"] * (len(errors) > most))
