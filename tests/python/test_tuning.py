"""The choice of tactics: timing, its budget, and the libraries."""

import json
import re

import numpy as np
import pytest
from graphs import steps_in, steps_of
from support import is_emulated, make_model, open_session, python, random, reference, relative_error

RIVALS = "gemm.wgmma*,matvec.*,map.*"  # without these, a build compiles few kernels
EPILOGUES = {
    "none": "y0 = Identity(p)",
    "bias_relu": "s = Add(p, bias) \n y0 = Relu(s)",
    "residual": "s = Add(p, bias) \n y0 = Add(s, h)",
    "other": "y0 = Tanh(p)",
}


def product(epilogue, bias_seed=0):
    """A library reaches only the engine's own memory, so other steps stand on both sides."""
    return make_model(
        f"""product (float[n,128] x) => (float[n,128] y) {{
            h = MatMul(x, first)
            p = MatMul(h, second)
            {EPILOGUES[epilogue]}
            y = Softmax(y0)
        }}""",
        first=random(128, 128) / 11,
        second=random(128, 128, seed=1) / 11,
        bias=random(128, seed=bias_seed),
    )


def convolution(group):
    return make_model(
        f"""convolution (float[n,32,14,14] x) => (float[n,32,14,14] y) {{
            h = Conv<pads=[1,1,1,1]>(x, first)
            p = Conv<pads=[1,1,1,1], group={group}>(h, second, bias)
            y = Relu(p)
        }}""",
        first=random(32, 32, 3, 3) / 17,
        second=random(32, 32 // group, 3, 3, seed=1) / 17,
        bias=random(32),
    )


def tactics_of(session):
    return [tactic for step in steps_of(session) for tactic in step["tactics"]]


def open_tuned(model, device, shape, **options):
    return open_session(
        model, device, tuning_seconds=0.01, opt_shapes=f"x:{shape}", disable_passes="compose", **options
    )


def open_with_library(name, model, device, precision, rest, **options):
    shape = "x".join(map(str, (48, *rest)))
    session = open_tuned(model, device, shape, precision=precision, prefer_tactics=f"{name}*", **options)
    # For exact float32 a library may have nothing, and must then not get the step with a method that rounds to TF32.
    if precision != "fp32" and not any(tactic["name"].startswith(name) for tactic in tactics_of(session)):
        pytest.skip(f"{name} is not here, or offers nothing")
    return session


def check_library(name, model, device, precision, rest):
    session = open_with_library(name, model, device, precision, rest)
    for rows in (48, 37, 48, 5):  # its whole bucket, a part of it, and another
        feeds = {"x": random(rows, *rest)}
        error = relative_error(session.run(None, feeds)[0], reference(model, feeds)[0])
        assert error < (1e-5 if precision == "fp32" else 3e-3)


@pytest.mark.parametrize(
    ("epilogue", "precision"),
    [("none", "tf32"), ("bias_relu", "fp16"), ("residual", "fp16"), ("residual", "fp32"), ("other", "fp16")],
)
def test_cublaslt(gpu, epilogue, precision):
    check_library("cublaslt", product(epilogue), gpu, precision, (128,))


def test_a_nan_passes_the_relu_after_a_librarys_product(gpu):
    session = open_with_library("cublaslt", product("bias_relu"), gpu, "fp16", (128,), disable_tactics=RIVALS)
    x = random(48, 128)
    x[1, 0] = np.nan
    assert np.isnan(session.run(None, {"x": x})[0]).any(1).nonzero()[0].tolist() == [1]


def test_a_swap_reaches_the_bias_that_a_library_adds(gpu):
    session = open_with_library("cublaslt", product("residual"), gpu, "fp16", (128,), disable_tactics=RIVALS)
    feeds = {"x": random(48, 128)}
    session.update_weights({"bias": random(128, seed=1)})
    assert relative_error(session.run(None, feeds)[0], reference(product("residual", 1), feeds)[0]) < 3e-3


@pytest.mark.parametrize(("group", "precision"), [(1, "fp16"), (4, "fp16"), (1, "tf32"), (1, "fp32")])
def test_cudnn(gpu, group, precision):
    check_library("cudnn", convolution(group), gpu, precision, (32, 14, 14))


def test_own_tactics_call_no_library(gpu):
    session = open_tuned(product("none"), gpu, "48x128", tactics="own", prefer_tactics="cublaslt*")
    assert not any(tactic["name"].startswith("cublaslt") for tactic in tactics_of(session))


def test_estimates_decide_without_a_budget(gpu, cache_dir):
    session = open_session(product("other"), gpu, precision="fp16")
    assert session.stats()["tactics_timed"] == 0
    assert not any(tactic["tuned"] for tactic in tactics_of(session))


def test_the_general_plan_takes_the_times_of_the_fast_one(gpu, cache_dir):
    text = "g (float[n,128] x, float[n,128] r) => (float[n,128] y) { p = MatMul(x, w) s = Softmax(p) y = Add(s, r) }"
    options = {"precision": "fp16", "tactics": "own", "opt_shapes": "x:96x128,r:96x128", "tuning_seconds": 4}
    session = open_session(make_model(text, w=random(128, 128)), gpu, **options)
    fast, general = (
        [
            (tactic["name"], tactic["tuned"])
            for step in steps_in(plan["segments"])
            if step["kind"] == "matmul"
            for tactic in step["tactics"]
        ]
        for plan in json.loads(session.explain("json"))["plans"][:2]
    )
    timed = {tactic for tactic in fast if tactic[1]}
    assert timed and timed <= set(general)


def test_close_rivals_are_timed_again_among_their_neighbours(gpu, cache_dir, log):
    """A second build finds all of those times stored."""
    model, feeds = product("other"), {"x": random(8, 128)}
    options = {"precision": "fp16", "tactics": "own", "log_level": "verbose", "disable_tactics": "gemm.*"}
    options |= {"min_shapes": "x:8x128", "max_shapes": "x:8x128"}
    first = open_session(model, gpu, tuning_seconds=20, **options)
    assert relative_error(first.run(None, feeds)[0], reference(model, feeds)[0]) < 3e-3
    lines = "\n".join(log)
    again = set(re.findall(r"(timed .*) took \S+ us with its neighbours", lines))
    assert again <= set(re.findall(r"(timed .*) took \S+ us, estimated", lines))
    assert again or is_emulated(gpu)  # whose times are far apart
    for engine in cache_dir.rglob("*.precast"):
        engine.unlink()
    second = open_session(model, gpu, tuning_seconds=20, **options)
    assert (second.stats()["builds"], second.stats()["tactics_timed"]) == (1, 0)
    assert tactics_of(second) == tactics_of(first)


def test_a_model_with_a_cache_has_more_trials_at_the_sizes_of_decoding(gpu, cache_dir, log):
    """The second build finds the first one's times stored, and takes only those that it wants besides."""
    if is_emulated(gpu):
        pytest.skip("too slow in the emulator")
    weights = {"u": random(64, 2048).astype(np.float16), "w": random(2048, 1024).astype(np.float16)}
    options = {"tactics": "own", "disable_tactics": "attention.*,decode.*", "log_level": "verbose"}

    def trials_at_16_rows(keys):
        text = f"""g (float16[b,1,s,64] x, float16[b,1,t,64] cache) => (float16[b,1,s,1024] y) {{
            a = Attention(x, {keys}, {keys})
            h = MatMul(a, u)
            r = Relu(h)
            y = MatMul(r, w)
        }}"""
        log.clear()
        open_session(make_model(text, opset=23, **weights), gpu, precision="fp16", tuning_seconds=200, **options)
        return set(re.findall(r"timed matmul 1x16x1024 .*: (\S+) took \S+ us, estimated", "\n".join(log)))

    usual, further = trials_at_16_rows("x"), trials_at_16_rows("cache")
    assert usual and further and not usual & further


@pytest.mark.parametrize(("bound", "is_timed"), [("length", False), ("query", True)])
def test_attention_is_not_timed_where_made_up_lengths_would_hide_its_keys(gpu, cache_dir, log, bound, is_timed):
    """With a length of 1 all tiles take the same time, and chance would choose."""
    model = make_model(
        f"""g (float16[1,1,160,32] x, int64[1] length) => (float16[1,1,160,32] y) {{
            key = Range(zero, count, one)
            query = Unsqueeze(key, last)
            seen = LessOrEqual(key, {bound})
            y = Attention(x, x, x, seen)
        }}""",
        opset=23,
        zero=np.array(0),
        one=np.array(1),
        count=np.array(160),
        last=np.array([1]),
    )
    options = {
        "tactics": "own",
        "disable_tactics": "attention.pipelined*,attention.resident*,attention.wgmma*",
        "log_level": "verbose",
    }
    open_session(model, gpu, precision="fp16", tuning_seconds=5, **options)
    assert any("timed attention" in line for line in log) == is_timed


def test_a_step_is_not_timed_where_it_would_leave_its_tensors(gpu, cache_dir):
    """Past 24 rows no request is valid, and the product's epilogue would read beyond the table."""
    model = make_model(
        """limited (float[n,64] x) => (float[n,64] y) {
            n = Shape<end=1>(x)
            rows = Slice(table, zero, n)
            p = MatMul(x, w)
            y = Add(p, rows)
        }""",
        table=random(24, 64),
        zero=np.array([0]),
        w=random(64, 64) / 8,
    )
    session = open_session(model, gpu, precision="fp16", tuning_seconds=0.01)
    feeds = {"x": random(20, 64)}
    assert relative_error(session.run(None, feeds)[0], reference(model, feeds)[0]) < 3e-3


def test_an_engine_of_own_tactics_needs_only_the_driver(gpu, tmp_path):
    open_tuned(product("other"), gpu, "48x128", tactics="own", precision="fp16").save(tmp_path / "own.precast")
    code = """
        import sys, numpy, precast
        print(precast.InferenceSession(sys.argv[1]).run(None, {"x": numpy.ones((48, 128), "f")})[0].sum().round())
        print(open("/proc/self/maps").read())
    """
    total, mapped = python(code, tmp_path / "own.precast").split("\n", 1)
    assert float(total) == 48
    assert "libcuda.so" in mapped
    assert not any(name in mapped for name in ("libnvrtc", "libcublas", "libcudnn"))
