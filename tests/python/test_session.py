"""The Python API: sessions, values and bindings, as programs written for ONNX Runtime use them."""

import gc
import json
import pickle
import queue
import sys
import threading
import weakref

import ml_dtypes
import numpy as np
import onnx
import pytest
from support import assert_close, make_model, open_session, random

import precast
from precast import OrtValue

TWO = (
    "g (float[N,3] a, float[N,3] b) => (float[N,3] sum, float[3,N] turned) { sum = Add(a, b)\n turned = Transpose(a) }"
)
A, B = random(4, 3), random(4, 3, seed=1)
FOREVER = """g (float[1] x, bool go) => (float[1] y) {
    y = Loop(, go, x) <body = body (int64 i, bool c, float[1] v) => (bool again, float[1] next) {
        again = Identity(c)
        next = Neg(v)
    }>
}"""


def identity(type_name, shape="[N]"):
    return make_model(f"g ({type_name}{shape} x) => ({type_name}{shape} y) {{ y = Identity(x) }}", opset=23)


# Inputs and outputs.


def test_outputs_by_name_and_in_any_order(device):
    session = open_session(TWO, device)
    feeds = {"b": B, "a": A}
    assert_close(session.run(["turned"], feeds), [A.T])
    assert_close(session.run(["turned", "sum"], feeds), [A.T, A + B])
    assert_close(session.run([], feeds), [A + B, A.T])


def test_outputs_are_the_callers_to_keep_and_change(device):
    model = make_model(
        "g (float[2] x) => (float[2] same, float[2] fixed) { same = Identity(x)\n fixed = Identity(w) }",
        w=np.ones(2, np.float32),
    )
    session = open_session(model, device)
    x = np.zeros(2, np.float32)
    first = session.run(None, {"x": x})
    for output in first:
        output += 5
    assert_close(session.run(None, {"x": x}), [np.zeros(2, np.float32), np.ones(2, np.float32)])
    del session
    gc.collect()
    assert [output.tolist() for output in first] == [[5, 5], [6, 6]]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("double", np.float64), ("float16", np.float16), ("bool", np.bool_), ("uint64", np.uint64), ("int8", np.int8)]
    + [("bfloat16", ml_dtypes.bfloat16), ("float8e4m3fn", ml_dtypes.float8_e4m3fn), ("int4", ml_dtypes.int4)],
)
def test_element_types(device, name, dtype):
    x = np.array([0, 1, 3, -2]).astype(dtype)
    assert_close(open_session(identity(name), device).run(None, {"x": x}), [x], 0, 0)


@pytest.mark.parametrize(
    "x",
    [
        A[::2],
        np.asfortranarray(A),
        A.astype(">f4"),
        np.broadcast_to(A[0], (4, 3)),
        A[:0],
        A.tolist(),
        A.view(np.recarray),
    ]
    + [np.frombuffer(b"\0" + A.tobytes(), np.float32, offset=1).reshape(4, 3), OrtValue.ortvalue_from_numpy(A)],
    ids=["strided", "fortran", "big-endian", "broadcast", "empty", "list", "subclass", "unaligned", "value"],
)
def test_inputs_in_any_layout(x):
    assert_close(open_session(identity("float", "[N,3]")).run(None, {"x": x}), [np.array(x, np.float32)])


def test_scalars():
    session = open_session(identity("int64", ""))
    for x in (7, np.int64(7), np.array(7)):
        assert_close(session.run(None, {"x": x}), [np.array(7)])
    with pytest.raises(precast.InvalidArgument, match="input 'x'.*holds values"):
        session.run(None, {"x": 7.5})


def test_strings(device):
    session = open_session(identity("string"), device)
    words = ["", "naïve", "a\0b"]
    for x in (words, np.array(words), np.array(words, object), np.array([word.encode() for word in words])):
        (y,) = session.run(None, {"x": x})
        assert (y.dtype, y.tolist()) == (object, words)
    with pytest.raises(precast.InvalidArgument, match="input 'x'.*must hold strings"):
        session.run(None, {"x": np.array([1], object)})


def test_sequences_and_optionals(device):
    text = """g (seq(float[N]) items, optional(float[N]) maybe)
        => (seq(float[N]) same, bool has, optional(float[N]) echo) {
        same = Identity(items)
        has = OptionalHasElement(maybe)
        echo = Identity(maybe)
    }"""
    session = open_session(text, device)
    items = [A[0], A.ravel()]
    assert_close(session.run(None, {"items": items, "maybe": B[0]}), [items, np.array(True), B[0]])
    assert_close(session.run(None, {"items": [], "maybe": None}), [[], np.array(False), None])
    assert_close(session.run(["has"], {"items": items}), [np.array(False)])


@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (None, {"a": A}, "input 'b' is missing"),
        (None, {"a": A, "bb": B}, "no input 'bb'; did you mean 'b'"),
        (["total"], {"a": A, "b": B}, "no output 'total'; its outputs are sum, turned"),
        (None, {"a": A, "b": B.astype(np.float64)}, "input 'b' has the type float64, but the model takes float32"),
        (None, {"a": A, "b": B.astype(np.complex64)}, "input 'b'.*complex64"),
        (None, {"a": A, "b": B[0]}, "input 'b'.*rank"),
        (None, {"a": A, "b": None}, "input 'b' is not optional"),
        (None, {"a": A, "b": [[1], [1, 2]]}, "input 'b': a list cannot be made"),
        (None, {"a": A, "b": "text"}, "input 'b'"),
    ],
)
def test_a_bad_request_names_its_cause_and_the_next_is_right(device, names, feeds, message):
    session = open_session(TWO, device)
    session.run(None, {"a": B, "b": A})
    with pytest.raises(precast.InvalidArgument, match=message) as caught:
        session.run(names, feeds)
    assert isinstance(caught.value, ValueError)
    assert_close(session.run(["sum"], {"a": A, "b": B}), [A + B])


def test_models_that_cannot_be_opened(tmp_path):
    with pytest.raises(precast.FileError, match="absent.onnx"):
        precast.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(precast.InvalidModel):
        open_session(b"not a model")
    with pytest.raises(TypeError, match="path or bytes"):
        precast.InferenceSession(make_model(TWO))


def test_errors_survive_pickling():
    error = pickle.loads(pickle.dumps(precast.CacheMiss("why")))
    assert (type(error), str(error), error.code) == (precast.CacheMiss, "why", 8)


# The session.


def test_ports_and_metadata_are_those_of_onnx_runtime():
    import onnxruntime

    model = make_model("name (float[N,?,3] x, seq(int64[2]) s) => (float[N,?,3] y) { y = Neg(x) }")
    model.producer_name, model.doc_string, model.model_version, model.domain = "a tool", "é", 7, "org.example"
    onnx.helper.set_model_props(model, {"character": "a\nb"})
    ours, theirs = open_session(model), onnxruntime.InferenceSession(model.SerializeToString())
    for ports in ("get_inputs", "get_outputs"):
        described = [[(p.name, p.type, p.shape) for p in getattr(s, ports)()] for s in (ours, theirs)]
        assert described[0] == described[1]
    for field in precast.ModelMetadata.__annotations__:
        assert getattr(ours.get_modelmeta(), field) == getattr(theirs.get_modelmeta(), field)


def test_threads_share_a_session(device):
    session = open_session(TWO, device)
    failures = []

    def work(seed):
        for rows in range(1, 30):
            a = random(rows, 3, seed=seed)
            if not np.array_equal(session.run(["sum"], {"a": a, "b": a})[0], 2 * a):
                failures.append((seed, rows))

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures
    assert session.stats()["runs"] == 6 * 29


def test_terminate_stops_a_run_that_has_released_the_gil(device):
    session = open_session(FOREVER, device)
    options = precast.RunOptions()
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    for _ in range(2):
        with pytest.raises(precast.Cancelled):
            session.run(None, {"x": [1.0], "go": True}, options)
    options.terminate = False
    assert session.run(None, {"x": [1.0], "go": False}, options)[0] == 1


def test_run_async():
    session, replies = open_session(TWO), queue.Queue()
    session.run_async(["sum"], {"a": A, "b": B}, lambda *reply: replies.put(reply), "mine")
    outputs, user_data, error = replies.get(timeout=60)
    assert_close(outputs, [A + B])
    assert (user_data, error) == ("mine", "")
    session.run_async(None, {"a": A}, lambda *reply: replies.put(reply), None)
    assert "missing" in replies.get(timeout=60)[2]


def test_a_session_whose_hook_refers_to_it_is_collected():
    def make():
        session = open_session(TWO)
        session.set_output_hook(lambda *_: session.stats())
        session.run(None, {"a": A, "b": B})
        return weakref.ref(session._pool)

    pool = make()
    gc.collect()
    assert pool() is None


def test_a_run_keeps_no_reference_to_its_inputs():
    session, a = open_session(TWO), A.copy()
    before = sys.getrefcount(a)
    session.run(None, {"a": a, "b": a})
    assert sys.getrefcount(a) == before


def test_a_subclass_can_reopen_itself_as_insightface_does(tmp_path):
    class Reopening(precast.InferenceSession):
        def __init__(self, model_path, **keywords):
            super().__init__(model_path, **keywords)
            self.model_path = model_path

    onnx.save(make_model(TWO), tmp_path / "model.onnx")
    session = Reopening(str(tmp_path / "model.onnx"), providers=["CPUExecutionProvider"], provider_options=None)
    assert (session._providers, session._provider_options) == (["CPUExecutionProvider"], {"CPUExecutionProvider": {}})
    assert session._model_path == session.model_path
    session.set_providers(["CPUExecutionProvider"], [{"precision": "fp16"}])
    assert session.manifest()["key"]["options"] == {"precision": "fp16"}


# Values.


def test_values_go_to_a_device_and_back(device):
    value = OrtValue.ortvalue_from_numpy(A.copy(), device)
    assert (value.shape(), value.data_type(), value.element_type()) == ([4, 3], "tensor(float)", onnx.TensorProto.FLOAT)
    assert (value.is_tensor(), value.tensor_size_in_bytes()) == (True, 48)
    assert value.device_name() == ("cpu" if device == "cpu" else "cuda")
    address = value.data_ptr()
    value.update_inplace(B)
    assert_close(value.numpy(), B)
    assert value.data_ptr() == address
    with pytest.raises(precast.InvalidArgument, match="cannot overwrite"):
        value.update_inplace(B[:2])
    assert_close(
        OrtValue.ortvalue_from_shape_and_type([2, 0, 1], np.int32, device).numpy(), np.zeros((2, 0, 1), np.int32)
    )
    assert_close(
        OrtValue.ortvalue_from_shape_and_type([3], onnx.TensorProto.BFLOAT16, device).numpy(),
        np.zeros(3, ml_dtypes.bfloat16),
    )


def test_values_stay_on_the_device_between_runs(device):
    session = open_session(TWO, device)
    total = OrtValue.ortvalue_from_numpy(A, device)
    for _ in range(3):
        (total,) = session.run_with_ort_values(["sum"], {"a": total, "b": B})
    assert total.device_name() == ("cpu" if device == "cpu" else "cuda")
    assert_close(total.numpy(), A + 3 * B)


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.bool_, np.float16])
def test_dlpack_shares_memory_both_ways_and_keeps_it_alive(dtype):
    array = A.astype(dtype)
    address, alive = array.ctypes.data, weakref.ref(array)
    back = np.from_dlpack(OrtValue.from_dlpack(array))
    del array
    assert back.ctypes.data == address
    assert_close(back, A.astype(dtype))
    del back
    assert alive() is None


def test_any_dlpack_tensor_is_an_input(device):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    session = open_session(TWO, device)
    on_device = OrtValue.ortvalue_from_numpy(B, device)
    assert_close(session.run(["sum"], {"a": Foreign(A), "b": Foreign(on_device)}), [A + B])
    with pytest.raises(precast.InvalidArgument, match="input 'a'.*not contiguous"):
        session.run(None, {"a": Foreign(A[::2]), "b": B[::2]})


# Bindings.


def test_a_binding_runs_on_the_callers_memory_as_optimum_does(device):
    session = open_session(TWO, device)
    kind = "cpu" if device == "cpu" else "cuda"
    a, b = OrtValue.ortvalue_from_numpy(A.copy(), device), OrtValue.ortvalue_from_numpy(B, device)
    room = OrtValue.ortvalue_from_shape_and_type([9, 3], np.float32, device)
    binding = precast.IOBinding(session)
    binding.bind_input("a", kind, 0, np.float32, (4, 3), a.data_ptr())
    binding.bind_input("b", kind, 0, onnx.TensorProto.FLOAT, (4, 3), b.data_ptr())
    binding.bind_output("turned", kind)
    binding.bind_output("sum", kind, 0, np.float32, (9, 3), room.data_ptr())
    kept = []
    for scale in (1, 2):
        a.update_inplace(scale * A)
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        assert_close(room.numpy()[:4], scale * A + B)
        turned, total = binding.get_outputs()
        assert (total.data_ptr(), total.shape()) == (room.data_ptr(), [4, 3])
        kept.append((turned, binding.copy_outputs_to_cpu()[1]))
    assert_close([(turned.numpy(), total) for turned, total in kept], [(A.T, A + B), (2 * A.T, 2 * A + B)])


def test_a_binding_keeps_its_objects_alive_and_checks_them(device):
    session = open_session(TWO, device)
    binding = session.io_binding()
    binding.bind_cpu_input("a", A + 1)
    binding.bind_ortvalue_input("b", OrtValue.ortvalue_from_numpy(B, device))
    binding.bind_ortvalue_output("sum", OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32, device))
    with pytest.raises(precast.BufferTooSmall, match="sum"):
        session.run_with_iobinding(binding)
    with pytest.raises(precast.InvalidArgument, match="bound to int32"):
        binding.bind_ortvalue_output("sum", np.zeros((4, 3), np.int32))
    with pytest.raises(precast.InvalidArgument, match="another session"):
        open_session(TWO, device).run_with_iobinding(binding)
    binding.bind_ortvalue_output("sum", np.zeros((4, 3), np.float32))
    session.run_with_iobinding(binding)
    (total,) = binding.get_outputs()
    del binding
    gc.collect()
    assert_close(session.run(["sum"], {"a": B, "b": B}), [2 * B])
    assert_close(total.numpy(), A + 1 + B)


def test_a_binding_for_each_request_reuses_the_graphs(gpu):
    session = open_session(TWO, gpu)
    for _ in range(4):
        binding = session.io_binding()
        binding.bind_cpu_input("a", A)
        binding.bind_cpu_input("b", B)
        binding.bind_output("sum", "cuda")
        session.run_with_iobinding(binding)
        assert_close(binding.copy_outputs_to_cpu(), [A + B])
        del binding
    assert session.stats()["graph_captures"] == 1


def test_runs_that_only_enqueue_on_the_callers_stream(gpu):
    device = precast.values.open_device(gpu)
    stream = device.create_stream()
    session = open_session(TWO, gpu, user_compute_stream=stream)
    total = OrtValue.ortvalue_from_numpy(A, gpu)
    binding = session.io_binding()
    binding.bind_ortvalue_input("a", total)
    binding.bind_ortvalue_input("b", OrtValue.ortvalue_from_numpy(B, gpu))
    binding.bind_ortvalue_output("sum", total)
    options = precast.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    for _ in range(5):
        session.run_with_iobinding(binding, options)
    assert session.stats()["host_waits"] == 0
    device.wait(stream)
    assert_close(total.numpy(), A + 5 * B)
    del binding, session
    device.free_stream(stream)


def test_an_outputs_fixed_sizes_are_known_though_the_model_leaves_them_open():
    model = "g (float[N, 4] x, float[M, 4] z) => (float[rows, width] y) { y = Concat<axis=0>(x, z) }"
    assert open_session(model).get_outputs()[0].shape == ["rows", 4]


def test_a_cached_engine_and_its_report_give_the_same_sizes(cache_dir):
    model = "g (float[N, 4] x) => (float[rows, width] y) { y = Relu(x) }"
    open_session(model)
    cached = open_session(model)
    assert (cached.stats()["cache_hits"], cached.get_outputs()[0].shape) == (1, ["rows", 4])
    assert json.loads(cached.explain("json"))["outputs"] == [
        {"name": "y", "type": "tensor(float)", "shape": ["rows", 4]}
    ]


def test_prepare_names_an_input_that_it_is_not_given():
    session = open_session("g (float[N] x, float[M] z) => (float[K] y) { y = Concat<axis=0>(x, z) }")
    with pytest.raises(precast.InvalidArgument, match="the shape of input 'z' is missing"):
        session.prepare({"x": [3]})


@pytest.mark.parametrize("domain", ["", "ai.onnx"])
def test_a_custom_operator_takes_either_name_of_the_default_domain(domain):
    op = precast.CustomOp("Triple", shape=lambda inputs, _: inputs, compute=lambda x, _: [3 * x[0]], domain=domain)
    session = open_session("g (float[N] x) => (float[N] y) { y = Triple(x) }", custom_ops=[op])
    assert session.run(None, {"x": np.float32([1, 2])})[0].tolist() == [3, 6]
