"""A script can make many runs, since each gives back its model's memory."""

import gc
import weakref

import pytest

import forkgym
from forkgym.core import garbage
from forkgym.engine import weights


@pytest.fixture
def loaded(monkeypatch):
    """Weak references to the embeddings of each model loaded, while nothing else is collected."""
    references = []

    def watch_model(model, size):
        references.append(weakref.ref(model.get_input_embeddings().weight))
        garbage.watch_model(model, garbage.LARGE_BYTES)

    monkeypatch.setattr(weights, "watch_model", watch_model)
    gc.disable()
    yield references
    gc.enable()


def test_a_finished_run_holds_no_weights(toy, loaded):
    forkgym.train(**toy | {"steps": 1, "tasks_per_step": 2, "out": "run"})
    assert [reference() for reference in loaded] == [None]
    forkgym.evaluate(env=toy["env"], model="run", limit=2, quiet=True)
    assert [reference() for reference in loaded] == [None, None]
