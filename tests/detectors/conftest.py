import functools

import pytest
from threadpoolctl import threadpool_limits

from halu.detectors.registry import find
from halu.models.loading import load_model
from tests.contexts import setup_for


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """These matrices are so small that more threads only spin while they wait for each other."""
    with threadpool_limits(1):
        yield


@pytest.fixture(scope="session")
def setup(checkpoint):
    return setup_for(checkpoint("llama"))


@pytest.fixture(scope="session")
def loaded(checkpoint):
    """A whole tiny model by its name, loaded once. A test must leave no hook on it."""
    return functools.cache(lambda name: load_model(setup_for(checkpoint(name)).model))


@pytest.fixture(scope="session")
def make(setup, nli_folder):
    """A function that makes a detector by its name, for the tiny Llama and the tiny NLI model."""

    def make(name, **settings):
        kind = find(name)
        return kind(setup, **({"nli_model": nli_folder} if hasattr(kind, "nli_model") else {}) | settings)

    return make
