"""ONNX's own node cases, from the installed package, with its own comparison and tolerances.

Generating the cases is slow. `python test_onnx_nodes.py FILE` saves them, and PRECAST_TEST_NODE_CASES=FILE uses them.
The known failures follow the installed version of onnx, so that one must save them.
"""

import fcntl
import fnmatch
import lzma
import os
import pickle
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.runner import Runner
from support import open_session

import precast
import precast.backend

SHARDS = 32

KNOWN_FAILURES = {
    "test_adagrad*": "outside the default domain",
    "test_adam*": "outside the default domain",
    "test_*momentum*": "outside the default domain",
    "test_image_decoder_*": "ImageDecoder is missing",
    "test_bernoulli*": "expects NumPy's random numbers",
    "test_training_dropout": "expects NumPy's random numbers",
    "test_training_dropout_mask": "expects NumPy's random numbers",
    "test_training_dropout_default*": "expects NumPy's random numbers",
    "test_dft_inverse*": "expects the rounding errors of a float32 FFT where the result is 0",
}
if tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24):  # which corrected these cases
    KNOWN_FAILURES |= {
        "test_maxunpool_export_with_output_shape": "counts the indices in another shape than the output's",
        "test_resize_downsample_scales_*_align_corners": "aligns with the corner of a size that is not rounded down",
    }
else:
    KNOWN_FAILURES |= {
        "test_averagepool_3d_*_is_1_ceil_mode_is_True": "counts taps past the padding, unlike PyTorch and ONNX Runtime",
        "test_logsoftmax_small_*_float[36]*_expanded": "expects digits that the expanded formula rounds away",
        "test_logsoftmax_small_*_float[36]*_expanded_ver18": "expects digits that the expanded formula rounds away",
    }


def is_known_failure(name):
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in KNOWN_FAILURES)


def expected_of(case, inputs, outputs):
    """A float cast to a type too narrow for it is undefined. The reference gives 0, but with an older ml_dtypes it
    wraps. Those elements are held to 0 whichever is installed."""
    expected = as_arrays(list(outputs))
    if fnmatch.fnmatchcase(case.name, "test_cast*_FLOAT*_to_*INT[24]*"):
        fits = expected[0].astype(np.float32) == np.trunc(as_arrays(inputs[0]))
        expected[0] = np.where(fits, expected[0].astype(np.int8), 0).astype(expected[0].dtype)
    return expected


def save_cases(path):
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        cases = sorted(collect_testcases(None), key=lambda case: case.name)
    path.with_suffix(".part").write_bytes(lzma.compress(pickle.dumps(cases), preset=1))
    path.with_suffix(".part").rename(path)


@pytest.fixture(scope="module")
def cases(pytestconfig, tmp_path_factory):
    """One process generates them for all, and they stay in pytest's cache if there is one."""
    if saved := os.environ.get("PRECAST_TEST_NODE_CASES"):
        return pickle.loads(lzma.decompress(Path(saved).read_bytes()))
    folder = tmp_path_factory.getbasetemp()
    if hasattr(pytestconfig, "cache"):
        folder = pytestconfig.cache.mkdir("onnx-nodes")
    elif hasattr(pytestconfig, "workerinput"):
        folder = folder.parent
    path = folder / f"cases-{onnx.__version__}-{np.__version__}.xz"
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            save_cases(path)
    return pickle.loads(lzma.decompress(path.read_bytes()))


def as_arrays(value):
    if isinstance(value, list):
        return [as_arrays(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def assert_similar(actual, expected, case):
    """Takes sequences apart first, because ONNX's comparison cannot handle a scalar in one."""
    if isinstance(expected, list):
        assert isinstance(actual, list)
        for one, other in zip(actual, expected, strict=True):
            assert_similar(one, other, case)
    else:
        Runner.assert_similar_outputs([expected], [actual], case.rtol, case.atol)


def failure_of(case, make_session):
    """Why the case fails, or None."""
    try:
        engine = make_session(case.model)
        for inputs, expected in case.data_sets:
            request = {port.name: as_arrays(x) for port, x in zip(case.model.graph.input, inputs, strict=False)}
            assert_similar(engine.run(None, request), expected_of(case, inputs, expected), case)
    except Exception as error:
        return " ".join(str(error).split())[:300] or type(error).__name__
    return None


@pytest.mark.parametrize("shard", range(SHARDS))
def test_node_cases(device, cases, shard):
    mode = "read-write" if device == "cuda" else "off"  # only compiled kernels are worth sharing
    surprises = []
    for case in cases[shard::SHARDS]:
        failure = failure_of(case, lambda model: open_session(model, device, cache_mode=mode))
        if bool(failure) != is_known_failure(case.name):
            surprises.append(f"{case.name}: {failure or 'passes, though KNOWN_FAILURES lists it'}")
    assert not surprises, "\n".join(surprises)


def test_each_known_failure_names_a_case(cases):
    assert [pattern for pattern in KNOWN_FAILURES if not fnmatch.filter((case.name for case in cases), pattern)] == []


def test_known_failures_are_few(cases):
    assert sum(is_known_failure(case.name) for case in cases) <= 0.03 * len(cases)


def test_backend_runs_nodes_and_models(cases):
    x = np.float32([[1, -2], [3, -4]])
    clipped = precast.backend.run_node(onnx.helper.make_node("Clip", ["x", "", "top"], ["y"]), [x, np.float32(2)])
    np.testing.assert_array_equal(clipped["y"], np.minimum(x, 2))

    case = next(case for case in cases if case.name == "test_sub")
    (a, b), (difference,) = case.data_sets[0]
    prepared = precast.backend.prepare(case.model, "CPU", precision="fp32")
    np.testing.assert_array_equal(prepared.run([a, b])[0], difference)
    np.testing.assert_array_equal(prepared.run({"y": a, "x": b})[0], -difference)
    with pytest.raises(ValueError, match="2 inputs, but 1 were given"):
        prepared.run(a)
    assert precast.backend.supports_device("CPU")
    assert not precast.backend.supports_device("TPU")


if __name__ == "__main__":
    save_cases(Path(sys.argv[1]))
