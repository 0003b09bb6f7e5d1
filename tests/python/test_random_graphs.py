"""The passes change no answer: random graphs over random shapes, optimised against unfused and ONNX Runtime.

PRECAST_TEST_SEEDS=1000:3000 runs other seeds.
"""

import os

import numpy as np
import pytest
from graphs import assert_near
from random_graphs import AwkwardGraph, RandomGraph
from support import open_session, reference

import precast

SEEDS = range(*map(int, os.environ.get("PRECAST_TEST_SEEDS", "0:24").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_optimised_equals_unfused(device, seed):
    graph = RandomGraph(seed, length=4 + seed % 12)
    optimised = open_session(graph.model, device)
    unfused = open_session(graph.model, device, disable_passes="*")
    for _ in range(3):
        feed = graph.feed()
        found = optimised.run(None, feed)
        assert_near(found, unfused.run(None, feed))
        assert_near(found, reference(graph.model, feed))


@pytest.mark.parametrize("seed", SEEDS)
def test_reduced_precision_and_partitions_stay_close(device, seed):
    graph = RandomGraph(seed + 1_000_000, length=4 + seed % 12)
    excluded = ",".join(graph.pick(graph.g.nodes).name for _ in range(seed % 3))
    session = open_session(graph.model, device, precision="fp16", exclude_ops=excluded)
    feed = graph.feed()
    assert_near(session.run(None, feed), reference(graph.model, feed), 1e-2)


def outcome(session, feed):
    """The outputs, with a mark in place of what is not finite; None if the request is refused."""
    try:
        return [np.where(np.isfinite(y), y, np.float32(77)) for y in session.run(None, feed)]
    except (precast.InvalidArgument, precast.OutOfRange):
        return None


@pytest.mark.parametrize("seed", SEEDS)
def test_awkward_graphs_are_answered_or_refused_alike(seed):
    for length in (4, 7, 10):
        graph = AwkwardGraph(16 * seed + length, length)
        optimised, unfused = (open_session(graph.model, "mirror", disable_passes=passes) for passes in ("", "*"))
        for _ in range(4):
            feed = graph.feed()
            found, expected = outcome(optimised, feed), outcome(unfused, feed)
            assert (found is None) == (expected is None)
            assert_near(found or [], expected or [], 1e-3)
