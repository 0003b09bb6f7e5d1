"""Programs that were written for ONNX Runtime, with Precast under its name."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from support import assert_close, make_model, open_session, python, random, reference, relative_error

import precast
import precast.compat

ADD = "g (float[N, 3] a, float[N, 3] b) => (float[N, 3] sum) { sum = Add(a, b) }"
INSTALL = "import precast.compat\nprecast.compat.install()\n"

PROGRAM = """
import multiprocessing, sys
import numpy, onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

def work(path):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    ones = numpy.ones((1, 3), "f")
    try:
        session.run(None, {"a": ones})
    except InvalidArgument:
        return type(session).__module__, session.run(["sum"], {"a": ones, "b": ones})[0].tolist()

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(work(sys.argv[1]) == pool.apply(work, sys.argv[1:]), *work(sys.argv[1]))
"""


@pytest.mark.parametrize("how", [["program.py"], ["-m", "program"]], ids=["script", "module"])
def test_compat_runs_a_program_and_its_workers_unchanged(tmp_path, how):
    (tmp_path / "program.py").write_text(PROGRAM)
    onnx.save(make_model(ADD), tmp_path / "model.onnx")
    line = [sys.executable, "-m", "precast.compat", *how, "model.onnx"]
    printed = subprocess.run(line, cwd=tmp_path, stdout=subprocess.PIPE, text=True, timeout=120, check=True).stdout
    assert printed == "True precast.session [[2.0, 2.0, 2.0]]\n"


def test_compat_installs_before_the_import_and_refuses_after():
    python("""
        import precast.compat
        precast.compat.install()
        import onnxruntime, onnxruntime.quantization
        precast.compat.install()
        assert onnxruntime.InferenceSession is precast.InferenceSession
    """)
    import onnxruntime  # noqa: F401

    with pytest.raises(RuntimeError, match="already imported"):
        precast.compat.install()


def product():
    return make_model("g (float[N, 32] x) => (float[N, 16] y) { y = MatMul(x, w) }", w=random(32, 16))


def test_unknown_keywords_are_ignored_only_under_onnx_runtimes_name(tmp_path):
    onnx.save(product(), tmp_path / "model.onnx")
    with pytest.raises(precast.InvalidArgument, match="unknown option 'provider'"):
        open_session(product(), provider=["CPUExecutionProvider"])
    program = """
import onnxruntime, warnings
with warnings.catch_warnings(record=True) as caught:
    session = onnxruntime.InferenceSession("model.onnx", provider="CPU", device="cpu", cache_mode="off")
print(*[warning.message for warning in caught], session.stats()["builds"], sep="; ")
try:
    onnxruntime.InferenceSession("model.onnx", precision="fp17")
except onnxruntime.InvalidArgument as error:
    print("fp17" in str(error))
"""
    assert python(INSTALL + program, cwd=tmp_path) == "InferenceSession ignores the keyword 'provider'; 1\nTrue\n"


def test_names_that_programs_import_are_there_and_others_say_why_not():
    program = """
import onnxruntime as ort, pytest
from onnxruntime.capi.onnxruntime_inference_collection import Session
from onnxruntime.capi.onnxruntime_pybind11_state import ModelLoaded
assert (Session, ort.SessionIOBinding, ModelLoaded) == (ort.InferenceSession, ort.IOBinding, precast.Error)
assert ort.get_version_string() == ort.__version__ and "Precast" in ort.get_build_info()
with pytest.raises(AttributeError, match="no 'SparseTensor' here: precast.compat"):
    ort.SparseTensor
"""
    python(INSTALL + program)


def test_onnx_runtimes_quantisers_work(tmp_path):
    onnx.save(product(), tmp_path / "model.onnx")
    program = """
import onnx
from onnxruntime.quantization import quant_pre_process
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
quant_pre_process("model.onnx", "prepared.onnx", skip_symbolic_shape=True)
quantizer = MatMulBnb4Quantizer(onnx.load("prepared.onnx"), MatMulBnb4Quantizer.NF4, 16)
quantizer.process()
quantizer.model.save_model_to_file("small.onnx")
"""
    python(INSTALL + program, cwd=tmp_path)
    small, request = onnx.load(tmp_path / "small.onnx"), {"x": random(8, 32)}
    assert [node.op_type for node in small.graph.node] == ["MatMulBnb4"]
    assert relative_error(open_session(small).run(None, request)[0], reference(product(), request)[0]) < 0.15


@pytest.mark.parametrize("target", ["model.onnx", "beside.onnx", "other/model.onnx"])
@pytest.mark.parametrize("external", [False, True])
def test_optimized_model_filepath_gets_a_model_that_stands_alone(tmp_path, target, external):
    (tmp_path / "other").mkdir()
    onnx.save(product(), tmp_path / "model.onnx", save_as_external_data=external, location="weights")
    options, request = precast.SessionOptions(), {"x": random(2, 32)}
    options.optimized_model_filepath = str(tmp_path / target)
    for _ in range(2):
        open_session(tmp_path / "model.onnx", sess_options=options)
    assert_close(reference(tmp_path / target, request), reference(product(), request))
    assert all(path.stat().st_size < 2 * 32 * 16 * 4 for path in (tmp_path / "other").iterdir())


def test_an_optimized_model_filepath_that_cannot_be_written_says_so(tmp_path):
    options = precast.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "absent" / "model.onnx")
    with pytest.raises(precast.FileError, match=r"absent/model\.onnx, the optimized_model_filepath: No such"):
        open_session(product(), sess_options=options)
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    with pytest.warns(UserWarning, match=r"model\.ort is not written"):
        open_session(product(), sess_options=options)
    assert list(tmp_path.iterdir()) == []


def test_a_scalar_input_takes_an_array_of_one_element(device):
    model = "g (float[N] x, float step) => (float[N] y) { y = Mul(x, step) }"
    session, request = open_session(model, device), {"x": random(3), "step": np.float32([2])}
    assert_close(session.run(None, request), reference(model, request))
    binding = session.io_binding()
    for name, array in request.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert_close(binding.copy_outputs_to_cpu(), reference(model, request))
    with pytest.raises(precast.InvalidArgument, match="'step' has the shape"):
        session.run(None, request | {"step": np.float32([2, 3])})


def test_an_ortdevice_has_onnx_runtimes_numbers():
    peer = pytest.importorskip("onnxruntime")
    for name, number in ("cpu", 0), ("cuda", 1):
        ours, theirs = (package.OrtDevice.make(name, number) for package in (precast, peer))
        for method in "device_type", "device_id", "device_vendor_id", "device_mem_type":
            assert getattr(ours, method)() == getattr(theirs, method)()
    with pytest.raises(precast.InvalidArgument, match="'dml' is neither"):
        precast.OrtDevice.make("dml", 0)


def test_enable_profiling_writes_each_runs_steps_until_it_is_ended(device, tmp_path):
    model = make_model("g (float[N,8] x) => (float[N,8] y) { z = MatMul(x, w)\n y = Relu(z) }", w=random(8, 8))
    options, feed = precast.SessionOptions(), {"x": random(2, 8)}
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = precast.InferenceSession(model.SerializeToString(), options, device=device, precision="fp32")
    for run_options in None, precast.RunOptions():
        assert_close(session.run(None, feed, run_options), [np.maximum(feed["x"] @ random(8, 8), 0)])
    path = session.end_profiling()
    session.run(None, feed)
    assert (session.end_profiling(), list(map(str, tmp_path.glob("trace_*.json")))) == ("", [path])

    with open(path) as file:
        events = json.load(file)
    names = [event["name"] for event in events if event["cat"] == "Session"]
    assert names == ["session_initialization", "model_run", "model_run"]
    products = [event for event in events if event["cat"] == "Node" and "MatMul" in event["args"]["op_name"]]
    assert len(products) == 2 and all(event["name"].endswith("_kernel_time") for event in products)
    assert products[0]["ts"] < products[1]["ts"] and session.get_profiling_start_time_ns() > 0

    options.profile_file_prefix = str(tmp_path / "missing" / "trace")
    with pytest.raises(precast.FileError, match="cannot write the profile"):
        precast.InferenceSession(model.SerializeToString(), options)
