"""The passes change no answer: random graphs over random shapes, optimised against unfused and ONNX Runtime.

PRECAST_TEST_SEEDS=1000:3000 runs other seeds.
"""

import itertools
import json
import os

import numpy as np
import pytest
from graphs import assert_near, steps_in
from random_graphs import AwkwardGraph, ExtremeGraph, RandomGraph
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
    """The outputs, with a number each for NaN and the infinities; None if the request is refused."""
    try:
        return [np.nan_to_num(y, nan=77, posinf=55, neginf=-55) for y in session.run(None, feed)]
    except (precast.InvalidArgument, precast.OutOfRange):
        return None


def assert_alike(optimised, unfused, feed):
    found, expected = outcome(optimised, feed), outcome(unfused, feed)
    assert (found is None) == (expected is None)
    assert_near(found or [], expected or [], 1e-3)


@pytest.mark.parametrize("seed", SEEDS)
def test_awkward_graphs_are_answered_or_refused_alike(seed):
    for length in (4, 7, 10):
        graph = AwkwardGraph(16 * seed + length, length)
        optimised, unfused = (open_session(graph.model, "mirror", disable_passes=passes) for passes in ("", "*"))
        for _ in range(4):
            assert_alike(optimised, unfused, graph.feed())


@pytest.mark.parametrize("seed", SEEDS)
def test_nans_and_infinities_go_where_they_do_unfused(seed):
    graph = AwkwardGraph(seed + 2_000_000, length=2 + seed % 6)
    optimised, unfused = (open_session(graph.model, "mirror", disable_passes=passes) for passes in ("", "*"))
    for name, value in itertools.product("xy", (np.nan, np.inf, -np.inf)):
        feed = graph.g.feed(n=2, m=4)
        feed[name].flat[graph.random.integers(feed[name].size)] = value
        assert_alike(optimised, unfused, feed)


def assert_as_accurate(found, unfused, exact):
    """Where the unfused plan has float64's NaN or infinity so must this, and elsewhere no more than a few times its
    error. Where float32 itself has overflowed, nothing is asked."""
    special = ~np.isfinite(exact) & ((unfused == exact) | (np.isnan(unfused) & np.isnan(exact)))
    np.testing.assert_array_equal(found[special], unfused[special])
    finite = np.isfinite(exact) & np.isfinite(unfused)
    ours, theirs = (np.linalg.norm(y[finite] - exact[finite]) for y in (found, unfused))
    assert ours <= 8 * theirs + 2e-6 * np.linalg.norm(exact[finite]) + 1e-30


@pytest.mark.parametrize("seed", SEEDS)
def test_extreme_values_lose_no_more_than_they_do_unfused(device, seed):
    graph = ExtremeGraph(seed + 3_000_000, length=2 + seed % 6)
    optimised, unfused = (open_session(graph.model, device, disable_passes=passes) for passes in ("", "*"))
    exact = open_session(graph.in_float64(), disable_passes="*")
    for kind in graph.KINDS:
        feed = graph.feed(kind)
        expected = exact.run(None, {name: x.astype(np.float64) for name, x in feed.items()})
        for outputs in zip(optimised.run(None, feed), unfused.run(None, feed), expected, strict=True):
            assert_as_accurate(*outputs)


@pytest.mark.parametrize("seed", SEEDS)
def test_fp16_never_overflows_unseen(device, seed):
    graph = RandomGraph(seed + 4_000_000, length=4 + seed % 8)
    session = open_session(graph.model, device, precision="fp16")
    feed = {name: x * np.float32(10 ** (3.5 + seed % 4 / 2)) for name, x in graph.feed().items()}
    for found, expected in zip(session.run(None, feed), open_session(graph.model).run(None, feed), strict=True):
        np.testing.assert_array_equal(np.isfinite(found), np.isfinite(expected))
    last = json.loads(session.explain("json"))["plans"][-1]
    assert "float16" not in {tensor["type"] for step in steps_in(last["segments"]) for tensor in step["writes"]}
