"""Postponed garbage collections."""

import gc

import pytest

from forkgym.core.garbage import full_collections_postponed


def full_collections():
    return gc.get_stats()[2]["collections"]


def test_no_full_collection_runs_however_many_objects_are_made():
    with full_collections_postponed():
        before = full_collections()
        # Python starts a full collection once the objects have grown by a quarter.
        kept = [[] for _ in range(len(gc.get_objects()) + 100_000)]
        assert kept and full_collections() == before


def test_the_thresholds_come_back_after_an_error_and_after_two_runs_that_overlap():
    before = gc.get_threshold()
    with pytest.raises(KeyError), full_collections_postponed():
        raise KeyError
    assert gc.get_threshold() == before

    first, second = full_collections_postponed(), full_collections_postponed()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert gc.get_threshold() == before
