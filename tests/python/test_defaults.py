"""The options that users get: TF32 products, tactics chosen by timing, and NVIDIA's libraries beside our kernels.

The other tests turn these off, so that they can be exact and quick.
"""

import pytest
from graphs import assert_near
from random_graphs import RandomGraph
from small_workloads import DENSE
from support import is_emulated, reference
from test_workloads import prepared

import precast

# TF32 keeps as many bits of an operand as float16 does.
TOLERANCES = {"cpu": 1e-4, "mirror": 1e-4, "cuda": 3e-3}


@pytest.fixture(autouse=True)
def _tuning_as_for_users(monkeypatch):
    monkeypatch.delenv("PRECAST_TUNING_SECONDS")
    monkeypatch.delenv("PRECAST_THREADS")


@pytest.mark.parametrize("workload", DENSE)
def test_a_workload_with_no_options(device, workload, cache_dir):
    if is_emulated(device):
        pytest.skip("tuning a whole model is too slow in the emulator")
    model, cases = prepared(workload)
    session = precast.InferenceSession(model, device=device)
    for request, expected in cases:
        assert_near(session.run(None, request), expected, TOLERANCES[device])
    assert (session.stats()["tactics_timed"] > 0) == (device == "cuda")


@pytest.mark.parametrize("seed", range(8))
def test_a_random_graph_with_no_options(device, seed):
    if is_emulated(device):
        pytest.skip("tuning at every size of the ladder is too slow in the emulator")
    graph = RandomGraph(seed + 3_000_000, length=8 + seed)
    session = precast.InferenceSession(graph.model, device=device)
    for _ in range(3):
        feed = graph.feed()
        assert_near(session.run(None, feed), reference(graph.model, feed), TOLERANCES[device])
