"""A sweep whose collection is in the store, and whose trials start from nothing."""

from dataclasses import replace

from halu.cluster.resources import Cluster
from halu.config.experiment import load_experiment
from halu.pipeline.labelled_splits import labelled_splits
from halu.pipeline.plan import plan
from halu.pipeline.sweep import Sweep
from halu.store.files import locate
from halu.store.store import Store
from halu.store.sweeps import SweepFolder


def fresh_sweep(preset, changes, store, folder):
    """The cluster, and the sweep of the experiment's last detector, to be written under `folder`."""
    experiment, store = load_experiment(preset, changes), Store.open(store, write=True)
    cluster = Cluster(experiment.resources, store)
    [collection] = plan(experiment, cluster)
    collection.ingest()
    collection.collect()
    collection.run_extra_passes()
    detector_plan, splits = collection.detector_plans[-1], labelled_splits(collection, experiment.split.train_labels)
    sweep = Sweep.of(store, detector_plan, splits)
    cluster.light_pool(1)
    return cluster, replace(sweep, folder=SweepFolder(locate(folder)))
