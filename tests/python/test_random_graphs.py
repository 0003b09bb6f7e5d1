"""The passes change no answer: random graphs over random shapes, optimised against unfused and ONNX Runtime.

PRECAST_TEST_SEEDS=1000:3000 runs other seeds.
"""

import os

import pytest
from graphs import assert_near
from random_graphs import RandomGraph
from support import open_session, reference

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
