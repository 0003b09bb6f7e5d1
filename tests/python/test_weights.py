"""Named weights: swaps, sharing and stripped engine files."""

import ctypes
import json
import shutil
import struct
import threading

import numpy as np
import onnx
import pytest
import quantised
from decoders import Decoder, prompt_of
from graphs import Graph, assert_near
from onnxruntime.quantization import QuantType
from small_workloads import WORKLOADS
from support import ROOT, assert_close, command, is_emulated, make_model, open_session, random, reference

import precast


def weights_of(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def with_weights(model, weights):
    changed = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in changed.graph.initializer:
        if tensor.name in weights:
            tensor.CopyFrom(onnx.numpy_helper.from_array(weights[tensor.name], tensor.name))
    return changed


def retrained(model, seed=1, change=1):
    """New values for the floating weights of more than one element. What was positive stays so, like a variance."""
    new = {}
    for index, (name, old) in enumerate(weights_of(model).items()):
        if old.dtype.kind == "f" and old.size > 1:
            noise = random(*old.shape, seed=1000 * seed + index) * (old.std() or 0.25) * change
            new[name] = (old * np.exp(noise) if (old > 0).all() else old * (1 - change / 2) + noise).astype(old.dtype)
    return new


def saved(model, path, **keywords):
    onnx.save(onnx.ModelProto.FromString(model.SerializeToString()), path, **keywords)
    return path


def safetensors(tensors, path):
    header, data = {"__metadata__": {"format": "np"}}, b""
    for name, array in tensors.items():
        header[name] = {"dtype": "F32", "shape": array.shape, "data_offsets": [len(data), len(data) + array.nbytes]}
        data += array.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def encoder(width=64):
    """Untrained, with zero biases and unit norms. Its products are merged, composed and take a folded norm."""
    g = Graph()

    def linear(x, inputs, outputs):
        return g.Add(g.MatMul(x, g.weights(inputs, outputs, fan_in=inputs)), np.zeros(outputs))

    def norm(x):
        return g.LayerNormalization(x, np.ones(width), np.zeros(width))

    x = g.input("x", ["n", width])
    h = norm(linear(x, width, width))
    q, k, v = (linear(h, width, width) for _ in range(3))
    h = norm(g.Add(h, g.MatMul(g.Softmax(g.Mul(g.MatMul(q, g.Transpose(k)), 0.125)), v)))
    y = linear(linear(g.Relu(linear(h, width, 2 * width)), 2 * width, width), width, 1)
    return onnx.ModelProto.FromString(g.model(y, h)), g.feed(n=5)


def convolution():
    """Its batch norm is folded into the filters."""
    model = make_model(
        """g (float[1,3,8,8] x) => (float[1,8,8,8] y) { c = Conv <pads = [1,1,1,1]> (x, filters)
            n = BatchNormalization(c, gain, shift, mean, variance) y = Relu(n) }""",
        filters=random(8, 3, 3, 3),
        gain=np.ones(8, "f"),
        shift=np.zeros(8, "f"),
        mean=np.zeros(8, "f"),
        variance=np.ones(8, "f"),
    )
    return model, {"x": random(1, 3, 8, 8)}


def recurrent():
    g = Graph()
    y = g.LSTM(
        g.input("x", [3, 2, 8]), g.weights(1, 32, 8), g.weights(1, 32, 8, fan_in=8), np.zeros((1, 64)), hidden_size=8
    )
    return onnx.ModelProto.FromString(g.model(y)), g.feed()


def odd_steps():
    """What is folded here is beyond the interpreting kernel, or is an output, or lies in a branch."""
    g = Graph()
    x, table = g.input("x", [4, 8]), g.weights(8, 8)
    sorted_rows = g.TopK(g.CumSum(g.Exp(table), 1), [8], outputs=2)[0]
    branch = Graph(parent=g)
    inner = branch.graph([branch.MatMul(x, "inner")], [onnx.numpy_helper.from_array(random(8, 8), "inner")])
    other = Graph(parent=g)
    taken = g.If(g.Less(g.ReduceMin(x, keepdims=0), 0.0), then_branch=inner, else_branch=other.graph([other.Neg(x)]))
    return onnx.ModelProto.FromString(g.model(g.MatMul(x, sorted_rows), g.Neg(table), taken)), g.feed()


def layers(count=4, width=256):
    g = Graph()
    x = g.input("x", [2, width])
    for _ in range(count):
        x = g.Tanh(g.linear(x, width, width))
    return onnx.ModelProto.FromString(g.model(x)), g.feed()


AFFINE = "g (float[2,4] x) => (float[2,3] y) { p = MatMul(x, weight) s = Mul(p, factor) t = Add(s, bias) y = Relu(t) }"
X = {"x": random(2, 4)}


def affine():
    return make_model(AFFINE, weight=random(4, 3), factor=np.float32(2), bias=np.ones(3, "f"))


def assert_runs_as(session, model, feeds, tolerance=1e-4):
    assert_near(session.run(None, feeds), reference(model, feeds), tolerance)


# Swapping.


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("make", [encoder, convolution, recurrent, odd_steps])
def test_a_frozen_swap_gives_what_a_fresh_build_does(device, make, precision):
    model, feeds = make()
    open_session(model, device, precision=precision)
    session = open_session(model, device, precision=precision, cache_mode="frozen")
    session.run(None, feeds)
    before = session.stats()
    new = retrained(model)
    session.update_weights(new)
    fresh = open_session(with_weights(model, new), device, precision=precision)
    assert_close(session.run(None, feeds), fresh.run(None, feeds), 0, 0)
    assert_runs_as(session, with_weights(model, new), feeds, 1e-4 if precision == "fp32" else 2e-2)
    unchanged = ("builds", "kernels_compiled", "tactics_timed", "graph_captures", "weight_bytes")
    assert [session.stats()[name] for name in unchanged] == [before[name] for name in unchanged]


@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_frozen_swap_reaches_every_weight_of_the_benchmarks_models(workload):
    g = Graph()
    outputs, (feeds, *_) = workload(g)
    model = onnx.ModelProto.FromString(g.model(*outputs))
    open_session(model, "mirror", precision="fp16")
    session = open_session(model, "mirror", precision="fp16", cache_mode="frozen")
    # A detector's anchors and scales are no learned weights.
    built_in = {name for name, *_, is_built_in, _ in session._pool.engine.weights() if is_built_in}
    new = {name: value for name, value in retrained(model, change=0.02).items() if name not in built_in}
    assert all(value.size <= 4 for name, value in retrained(model).items() if name in built_in)
    session.update_weights(new)
    assert_close(
        session.run(None, feeds),
        open_session(with_weights(model, new), "mirror", precision="fp16").run(None, feeds),
        0,
        0,
    )


@pytest.mark.parametrize("form", ["qdq", "operators"])
def test_a_frozen_swap_reaches_quantised_weights_and_biases(device, form):
    source, feeds = quantised.residual_net()
    model = quantised.by_onnx_runtime(source, feeds, form, per_channel=True)
    own = {name: value for name, value in weights_of(model).items() if value.size > 1 and "zero_point" not in name}
    untrained = with_weights(model, {n: np.zeros_like(x) if x.dtype == np.int32 else x[::-1] for n, x in own.items()})
    open_session(untrained, device)
    session = open_session(untrained, device, cache_mode="frozen")
    session.update_weights(own)
    assert_near(session.run(None, feeds[0]), open_session(model, device).run(None, feeds[0]))


def test_a_swap_of_dynamically_quantised_weights_is_exact_in_fp16(device):
    """There the least difference in a weight would move an activation to another code."""
    source, feeds = quantised.transformer()
    model = quantised.by_onnx_runtime(source, feeds, "dynamic", per_channel=True, weight_type=QuantType.QUInt8)
    own = {name: value for name, value in weights_of(model).items() if value.size > 1 and value.dtype != np.int64}
    session = open_session(with_weights(model, {name: x[::-1] for name, x in own.items()}), device, precision="fp16")
    session.update_weights(own)
    assert session.stats()["weight_swaps"] == 1
    assert_close(session.run(None, feeds[0]), open_session(model, device, precision="fp16").run(None, feeds[0]), 0, 0)


def test_weights_are_listed_by_the_models_own_names(cache_dir, tmp_path):
    session = open_session(affine())
    assert [(w.name, w.type, w.shape) for w in session.weights()] == [
        ("weight", "tensor(float)", [4, 3]),
        ("factor", "tensor(float)", []),
        ("bias", "tensor(float)", [3]),
    ]
    values = weights_of(affine())
    renamed = make_model(AFFINE.replace("weight", "w"), w=values.pop("weight"), unread=random(2), **values)
    session = open_session(renamed)
    assert session.stats()["cache_hits"] == 1
    session.update_weights({"unread": random(2, seed=1)})
    session.save(tmp_path / "renamed.precast")
    assert [w.name for w in open_session(tmp_path / "renamed.precast").weights()] == ["w", "factor", "bias"]


def test_weights_swapped_one_by_one_are_folded_with_each_other(device, tmp_path):
    model, feeds = convolution()
    session, other = (open_session(saved(model, tmp_path / "model.onnx"), device) for _ in range(2))
    present = model
    for name, value in retrained(model).items():
        session.update_weights({name: value})
        present = with_weights(present, {name: value})
        assert_runs_as(session, present, feeds)
    assert_runs_as(other, model, feeds)
    assert_runs_as(open_session(tmp_path / "model.onnx", device), model, feeds)


def test_a_lone_bias_a_branchs_weight_and_an_integer_table_are_swapped_in_place(device):
    model = make_model(
        """g (float[2,4] x, int64[3] i) => (float[2,1] y, int64[3] z) {
            p = MatMul(x, w) y = Add(p, b) z = Gather(table, i) }""",
        w=random(4, 1),
        b=np.zeros(1, "f"),
        table=np.arange(40)[::-1],
    )
    branched, branch_feeds = odd_steps()
    new = {"b": np.ones(1, "f"), "table": np.arange(40)}
    open_session(model, device)
    session = open_session(model, device, cache_mode="frozen")
    session.update_weights(new)
    assert_runs_as(session, with_weights(model, new), {**X, "i": np.array([0, 5, 39])})
    open_session(branched, device)
    session = open_session(branched, device, cache_mode="frozen")
    session.update_weights({"inner": np.eye(8, dtype="f")})
    assert_close(session.run(None, branch_feeds)[2], branch_feeds["x"])


def test_a_swap_takes_tensors_on_the_device(accelerator):
    model, feeds = convolution()
    session, new = open_session(model, accelerator), retrained(model)
    for names in (["filters"], list(new)[1:]):
        session.update_weights({n: precast.OrtValue.ortvalue_from_numpy(new[n], accelerator) for n in names})
    assert_runs_as(session, with_weights(model, new), feeds)


def test_a_swap_takes_a_file(device, tmp_path):
    model, feeds = encoder()
    session, first, second = open_session(model, device), retrained(model), retrained(model, 2)
    session.update_weights(safetensors(first, tmp_path / "first.safetensors"))
    assert_runs_as(session, with_weights(model, first), feeds)
    external = {"save_as_external_data": True, "location": "data"}
    session.update_weights(saved(with_weights(model, second), tmp_path / "second.onnx", **external))
    assert_runs_as(session, with_weights(model, second), feeds)


def test_each_request_sees_one_version(device):
    model, feeds = layers(width=128 if device == "cuda" else 32)
    versions = [retrained(model, seed) for seed in (1, 2)]
    session, other = open_session(model, device), open_session(model, device)
    answers = []
    for version in versions:
        session.update_weights(version)
        answers.append(session.run(None, feeds)[0].tobytes())
    seen, done = [], threading.Event()

    def ask():
        while not done.is_set():
            seen.append(session.run(None, feeds)[0].tobytes())

    threads = [threading.Thread(target=ask) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        for turn in range(20):
            session.update_weights(versions[turn % 2])
            assert session.run(None, feeds)[0].tobytes() == answers[turn % 2]
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert seen
    assert set(seen) <= set(answers)
    assert_runs_as(other, model, feeds)


def test_a_swap_waits_for_runs_that_were_only_enqueued(gpu):
    model, feeds = layers(count=12)
    session, new = open_session(model, gpu), retrained(model)
    binding, options = session.io_binding(), precast.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    binding.bind_ortvalue_input("x", precast.OrtValue.ortvalue_from_numpy(feeds["x"], gpu))
    binding.bind_output(session.get_outputs()[0].name, gpu)
    for _ in range(3):
        session.run_with_iobinding(binding, options)
    session.update_weights(new)
    assert_near(binding.copy_outputs_to_cpu(), reference(model, feeds))


def test_a_hook_cannot_swap():
    session = open_session(affine())
    session.set_output_hook(lambda *_: session.update_weights({"bias": random(3)}))
    with pytest.raises(precast.Error, match="a hook cannot swap"):
        session.run(None, X)


def test_a_saved_engine_and_a_capture_have_the_new_weights(device, tmp_path):
    model, feeds = convolution()
    new, later = retrained(model), retrained(model, 2)
    session = open_session(model, device, capture=tmp_path / "capture")
    session.run(None, feeds)
    session.update_weights(new)
    session.run(None, feeds)
    session.save(tmp_path / "new.precast")
    loaded = open_session(tmp_path / "new.precast", device)
    assert_close(loaded.run(None, feeds), session.run(None, feeds), 0, 0)
    assert loaded.manifest()["key"]["weights"] != session.manifest()["key"]["weights"]
    assert len(list((tmp_path / "capture").glob("engine-*/request-000001.json"))) == 2
    command("replay", tmp_path / "capture")
    loaded.update_weights(later)
    assert_runs_as(loaded, with_weights(model, later), feeds)


def test_weights_at_load_are_checked_completed_and_built_again(tmp_path):
    model, feeds = convolution()
    new = {"gain": retrained(model)["gain"]}
    path = safetensors(new, tmp_path / "gain.safetensors")
    assert_runs_as(open_session(model, weights=path), with_weights(model, new), feeds)
    command("run", saved(model, tmp_path / "model.onnx"), "--device", "cpu", "--weights", path, "--check")

    scaled = with_weights(affine(), {"factor": np.float32(11)})
    path = saved(scaled, tmp_path / "scaled.onnx")
    open_session(affine())
    with pytest.raises(precast.CacheMiss, match="'factor' need a new build"):
        open_session(affine(), weights=path, cache_mode="frozen")
    assert_runs_as(open_session(affine(), weights=path), scaled, X)


@pytest.mark.parametrize("form", ["genai", "optimum"])
def test_a_generators_requests_see_one_version_and_no_stale_prefix(device, tmp_path, form):
    def reply_of(generator):
        return generator.submit([prompt_of(70)], max_new_tokens=8)[0]

    def start(decoder, name):
        return precast.Generator(decoder.save(tmp_path / name), device=device, precision="fp32", cache_tokens=1024)

    def assert_same(request, expected):
        assert request.result().tokens == expected.tokens
        assert request.result().reused_tokens == 0

    old = Decoder(form)
    new = Decoder(form, weights=old.weights | {"k0": old.weights["k0"][::-1], "v0": -old.weights["v0"]})
    generator, expected = start(old, "old"), [reply_of(start(*each)).result() for each in ((old, "a"), (new, "new"))]
    assert expected[0].tokens != expected[1].tokens
    before = reply_of(generator)
    generator.update_weights({name: new.weights[name] for name in ("k0", "v0")})
    assert_same(before, expected[0])
    assert_same(reply_of(generator), expected[1])
    with pytest.raises(precast.InvalidArgument, match="did you mean 'head'"):
        generator.update_weights({"heda": old.weights["head"]})
    generator._session.update_weights(tmp_path / "old/model.onnx")  # on the engine, as a C program may
    assert_same(reply_of(generator), expected[0])
    assert generator.stats()["weight_swaps"] == 2


# What a swap cannot do.


@pytest.mark.parametrize("line", [["build"], ["quantize", "--to=fp16"], ["reduce"]], ids=lambda line: line[0])
def test_what_reads_a_model_refuses_other_weights(tmp_path, line):
    model, other = saved(affine(), tmp_path / "model.onnx"), safetensors({"bias": random(3)}, tmp_path / "other")
    output = tmp_path / ("out.precast" if line == ["build"] else "out.onnx")
    done = command(*line, model, "--weights", other, "--output", output, status=1)
    assert "takes the model's own" in done.stderr


def test_missing_sources_are_named(tmp_path):
    model, feeds = convolution()
    new = retrained(model)
    session = open_session(saved(model, tmp_path / "model.onnx"))
    session.save(tmp_path / "model.precast")
    loaded = open_session(tmp_path / "model.precast")
    with pytest.raises(precast.InvalidArgument, match=r"an engine file does not hold its model: 'gain', .*'variance'"):
        loaded.update_weights({"filters": new["filters"]})
    saved(with_weights(model, {"gain": new["gain"]}), tmp_path / "model.onnx")
    with pytest.raises(precast.InvalidArgument, match=r"model.onnx has changed since it was opened: 'gain'$"):
        session.update_weights({"filters": new["filters"]})
    assert_runs_as(loaded, model, feeds)
    assert_runs_as(session, model, feeds)


@pytest.mark.parametrize(
    ("name", "value", "precision"), [("factor", np.float32(3), "fp32"), ("weight", random(4, 3) * 1e6, "fp16")]
)
def test_a_broken_conclusion_builds_again_or_names_the_weight(device, cache_dir, name, value, precision):
    model = make_model(
        AFFINE.replace("[2,4]", "[2,16]"), weight=random(16, 3), factor=np.float32(2), bias=np.ones(3, "f")
    )
    feeds, value = {"x": random(2, 16)}, np.resize(value, (16, 3)) if name == "weight" else value
    session, bias = open_session(model, device, precision=precision), {"bias": random(3)}
    frozen = open_session(model, device, precision=precision, cache_mode="frozen")
    with pytest.raises(precast.Unsupported, match=f"'{name}'.* need a new build"):
        frozen.update_weights({name: value, **bias})
    assert_runs_as(frozen, model, feeds, 1e-2)

    binding = session.io_binding()
    binding.bind_cpu_input("x", feeds["x"])
    binding.bind_output("y")
    session.update_weights(bias)
    session.update_weights({name: value})
    expected = reference(with_weights(model, {name: value, **bias}), feeds)
    session.run_with_iobinding(binding)
    assert_near(binding.copy_outputs_to_cpu(), expected, 1e-2)
    session.set_providers(session.get_providers())
    assert_near(session.run(None, feeds), expected, 1e-2)


def test_other_constant_nodes_build_again(tmp_path):
    text = "g (float[2] x) => (float[2] y) { c = Constant <value = float[2] {%s, 2}> () s = Mul(x, c) y = Add(s, b) }"
    first, second = (make_model(text % value, b=random(2, seed=value)) for value in (1, 5))
    session = open_session(first)
    session.update_weights(saved(second, tmp_path / "second.onnx"))
    assert_runs_as(session, second, {"x": random(2)})


def test_bad_input_leaves_the_old_weights(device, tmp_path):
    model, good = affine(), {"bias": random(3)}
    session = open_session(model, device)
    whole = safetensors({**good, "weight": random(4, 3, seed=1)}, tmp_path / "whole.safetensors").read_bytes()
    (tmp_path / "short.safetensors").write_bytes(whole[:-4])
    (tmp_path / "header.safetensors").write_bytes(whole[:20])
    (tmp_path / "short.onnx").write_bytes(with_weights(model, good).SerializeToString()[:-30])
    for source, message in [
        ({**good, "wieght": random(4, 3)}, "no weight 'wieght'; did you mean 'weight'"),
        (
            {**good, "weight": random(4, 3, dtype=np.float64)},
            "'weight' has the type float64, but the model's is float32",
        ),
        ({**good, "weight": random(3, 4)}, r"'weight' has the shape \[3,4\], but the model's is \[4,3\]"),
        (tmp_path / "short.safetensors", "short.safetensors: it is cut short: tensor 'weight'"),
        (tmp_path / "header.safetensors", "cut short"),
        (tmp_path / "short.onnx", "short.onnx: .*cut short"),
        (tmp_path / "absent.onnx", "absent.onnx"),
        (saved(convolution()[0], tmp_path / "other.onnx"), "other.onnx has another graph"),
    ]:
        with pytest.raises(precast.Error, match=message):
            session.update_weights(source)
        assert_runs_as(session, model, X)


def test_an_engine_file_of_the_last_release_has_no_names():
    session = open_session(ROOT / "tests/formats/engine-1.precast")
    assert session.weights() == []
    with pytest.raises(precast.InvalidArgument, match="no names to swap: an earlier Precast built it"):
        session.update_weights({"w": random(2)})


# Sharing.


def free_bytes():
    driver, context, free = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_size_t()
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == driver.cuCtxPushCurrent_v2(context) == 0
    assert driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(ctypes.c_size_t())) == 0
    assert driver.cuCtxPopCurrent_v2(ctypes.byref(context)) == 0
    return free.value


@pytest.fixture
def emulated(gpu):
    """Only there is the count of free memory this process's alone."""
    if not is_emulated(gpu):
        pytest.skip("bench/weights.py measures this on a card")
    return gpu


def test_equal_weights_are_held_once(emulated):
    model, feeds = layers(count=16)
    last = dict(list(retrained(model).items())[-2:])
    start = free_bytes()
    first = open_session(model, emulated)
    size = start - free_bytes()
    assert first.stats()["weight_bytes"] <= size < 1.05 * first.stats()["weight_bytes"]
    built = open_session(with_weights(model, last), emulated)
    assert start - free_bytes() < 1.1 * size
    swapped = open_session(model, emulated)
    swapped.update_weights(last)
    assert start - free_bytes() < 1.2 * size
    assert built.stats()["weight_bytes"] == first.stats()["weight_bytes"]
    assert_runs_as(first, model, feeds)
    del first
    for session in (built, swapped):
        assert_runs_as(session, with_weights(model, last), feeds)
    del session, built, swapped
    assert free_bytes() == start


@pytest.mark.parametrize("norm", ["RMSNormalization", "LayerNormalization"])
def test_an_adapters_engine_shares_the_weights_that_a_norm_is_folded_into(emulated, norm):
    text = f"""g (float16[M,256] x, float16[256,R] down, float16[R,16384] up) => (float16[M,16384] y) {{
        n = {norm}(x, gain) p = MatMul(n, w) q = MatMul(n, down) r = MatMul(q, up) y = Add(p, r) }}"""
    weights = {
        "gain": 1 + random(256) / 4,
        "w": random(256, 16384) / 16,
        "down": random(256, 0),
        "up": random(0, 16384),
    }
    model = make_model(text, opset=23, **{name: value.astype(np.float16) for name, value in weights.items()})
    plain = open_session(model, emulated, precision="fp16")
    start = free_bytes()
    adapted = open_session(model, emulated, precision="fp16", weight_inputs="down,up")
    assert start - free_bytes() < 0.5 * plain.stats()["weight_bytes"]
    feeds = {"x": random(2, 256), "down": random(256, 8) / 16, "up": random(8, 16384) / 3}
    feeds = {name: value.astype(np.float16) for name, value in feeds.items()}
    assert_close(adapted.run(None, feeds), reference(model, feeds), rtol=1e-2, atol=1e-2)


def test_no_memory_for_the_new_copy_leaves_the_old_weights(emulated):
    model, feeds = layers()
    session, other = open_session(model, emulated), open_session(model, emulated)
    new, size, outcomes = retrained(model), session.stats()["weight_bytes"], set()
    session.run(None, feeds)
    driver, ballast = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
    # Too little for the prepared weights; for the copies of the shared pages; and enough.
    for room in (0.5, 1.8, 4):
        assert driver.cuMemAlloc_v2(ctypes.byref(ballast), ctypes.c_size_t(free_bytes() - int(room * size))) == 0
        try:
            session.update_weights(new)
            outcomes.add("swapped")
        except precast.OutOfMemory as error:
            outcomes.add(str(error).split(":")[0])
        driver.cuMemFree_v2(ballast)
        assert_runs_as(session, with_weights(model, new) if room == 4 else model, feeds)
    assert outcomes == {"the copy of the new weights", "swapped"}
    assert_runs_as(other, model, feeds)


def test_equal_weights_of_one_model_part_when_one_is_swapped(gpu):
    model, feeds = layers(count=3, width=256 if is_emulated(gpu) else 1024)
    first, second = list(weights_of(model))[0:4:2]
    model = with_weights(model, {second: weights_of(model)[first]})
    session, other = open_session(model, gpu), open_session(model, gpu)
    assert session.stats()["weight_bytes"] < 0.7 * sum(value.nbytes for value in weights_of(model).values())
    for name in (second, first):
        new = {name: retrained(model)[name]}
        session.update_weights(new)
        assert_runs_as(other, model, feeds)
        assert_runs_as(open_session(model, gpu), model, feeds)
    assert_runs_as(session, with_weights(model, {n: retrained(model)[n] for n in (first, second)}), feeds)


# Stripped engine files.


def test_a_stripped_engine_takes_its_weights_from_the_model(device, tmp_path):
    model, feeds = encoder()
    for folder in ("models", "engines"):
        (tmp_path / "here" / folder).mkdir(parents=True)
    source, small = saved(model, tmp_path / "here/models/model.onnx"), tmp_path / "here/engines/small.precast"
    options = ["--device", device, "--precision", "fp32"]
    command("build", source, "--output", small, "--strip-weights", *options)
    command("build", source, "--output", tmp_path / "whole.precast", *options)
    lost = (tmp_path / "whole.precast").stat().st_size - small.stat().st_size
    assert lost > 0.7 * sum(value.nbytes for value in weights_of(model).values())

    shutil.move(tmp_path / "here", tmp_path / "there")
    small = tmp_path / "there/engines/small.precast"
    session = open_session(small, device)
    session.save(tmp_path / "again.precast")
    assert (tmp_path / "again.precast").read_bytes() == (tmp_path / "whole.precast").read_bytes()
    new = retrained(model)
    (tmp_path / "link.precast").symlink_to(small)
    assert_runs_as(open_session(tmp_path / "link.precast", device), model, feeds)
    one = dict([next(iter(new.items()))])
    session.update_weights(one)
    assert_runs_as(session, with_weights(model, one), feeds)

    (tmp_path / "there/models/model.onnx").unlink()
    with pytest.raises(precast.FileError, match=r"small.precast: .*\.\./models/model.onnx is not there"):
        open_session(small, device)
    assert "models/model.onnx is not there" in json.loads(command("explain", small, "--json").stdout)["reason"]
    other = saved(with_weights(model, new), tmp_path / "other.onnx")
    for engine in (small, tmp_path / "whole.precast"):
        assert_runs_as(open_session(engine, device, weights=other), with_weights(model, new), feeds)
    with pytest.raises(precast.InvalidArgument, match="another graph"):
        open_session(small, device, weights=saved(affine(), tmp_path / "affine.onnx"))
