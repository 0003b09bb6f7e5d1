"""The GEMM family, tactic by tactic. Operands are small integers, so every precision must give the exact answer."""

import fnmatch
import json
import math

import numpy as np
import pytest
from support import make_model, open_session, random, reference, relative_error

from precast import OrtValue

PORTABLE = ["128x128", "128x64", "64x64", "128x32", "32x32"]
HOPPER = [
    "32x16",
    "32x64",
    "64x16",
    "64x32",
    "64x48",
    "64x64",
    "64x96",
    "64x128",
    "64x128.shallow",
    "128x64",
    "32x32.split4",
    "64x96.split3",
    "64x96.split5",
    "64x128.split4",
    "64x32.split2",
    "64x64.split2",
    "64x32.split4",
    "64x64.split4",
    "64x32.split8",
    "128x96.together",
    "128x96.together.split2",
    "128x96.together.split3",
    "128x64.together.split4",
    "128x160.together",
    "128x192.together",
    "128x256.together",
    "128x256.together.paired",
    "256x128.together",
    "128x64.alternate",
    "128x128.alternate",
    "128x128.alternate.paired",
    "128x192.alternate",
    "256x96.together",
    "64x256.alternate.paired",
    "256x64.alternate",
    "128x96.alternate.paired",
    "128x160.alternate.paired",
    "192x64.together",
    "192x192.together",
    "192x160.together.paired",
    "256x160.together",
    "256x160.together.paired",
    "128x160.together.split2",
    "128x128.together.split3",
    "192x96.together.split2",
]


def integers(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-1, 3, shape).astype(np.float32)


def run_tactic(tactic, model, requests, **options):
    """The outputs of each request, after making sure that the tactic made them."""
    session = open_session(model, "cuda", prefer_tactics=tactic, **options)
    if ".wgmma." in tactic and json.loads(session.explain("json"))["target"] != "sm_90a":
        pytest.skip("wgmma needs sm_90a")
    assert fnmatch.filter([step["tactic"] or "" for step in session.profile(requests[0])["steps"]], tactic)
    return [session.run(None, feeds) for feeds in requests]


def check_exact(tactic, text, *requests, precision="fp16", **weights):
    """`text` is a graph with the type T: float16 for that precision, otherwise float."""

    def typed(arrays):
        return {name: a.astype(np.float16) if precision == "fp16" else a for name, a in arrays.items()}

    model = make_model(text.replace("T[", "float16[" if precision == "fp16" else "float["), **typed(weights))
    results = run_tactic(tactic, model, [typed(feeds) for feeds in requests], precision=precision)
    for feeds, outputs in zip(requests, results, strict=True):
        expected = reference(make_model(text.replace("T[", "float["), **weights), feeds)
        for actual, exact in zip(outputs, expected, strict=True):
            np.testing.assert_array_equal(actual, exact.astype(actual.dtype))


def check_layer(tactic, rows, columns, depth, precision="fp16"):
    """Abs puts the operand in the arena, as a model's are."""
    text = f"""g (T[M,{depth}] x, T[M,{columns}] r) => (T[M,{columns}] y) {{
        a = Abs(x)
        p = MatMul(a, w)
        q = Add(p, bias)
        s = Sub(q, r)
        y = Relu(s) }}"""
    requests = [{"x": integers(m, depth), "r": integers(m, columns, seed=1)} for m in rows]
    check_exact(tactic, text, *requests, precision=precision, w=integers(depth, columns), bias=integers(columns))


@pytest.mark.parametrize(
    "tactic", [f"gemm.wgmma.{name}" for name in HOPPER] + [f"gemm.mma.{name}" for name in PORTABLE]
)
def test_tactic_with_partial_tiles(gpu, tactic):
    check_layer(tactic, [1, 131, 0], 288, 1096 if "split" in tactic else 520 if "128x" in tactic else 200)


@pytest.mark.parametrize(
    ("tactic", "tiles", "columns"),
    [
        ("128x64.alternate", 266, 64),
        ("128x64.together", 134, 64),
        ("192x64.together", 201, 64),
        ("128x128.alternate.paired", 134, 128),
        ("128x96.alternate.paired", 134, 96),
    ],
)
def test_blocks_that_take_several_tiles(gpu, tactic, tiles, columns):
    check_layer(f"gemm.wgmma.{tactic}", [1, 128 * tiles + 9], columns, 136)


@pytest.mark.parametrize("rows", [[1, 131, 0], [128 * 132 + 9]], ids=["alone", "before_whole_tiles"])
def test_blocks_share_a_tail(gpu, rows):
    check_layer("gemm.wgmma.128x128.alternate.tail", rows, 160, 2312)


def test_short_weights_stay_in_shared_memory(gpu):
    """A lap of the ring takes two tiles, and some blocks make three."""
    check_layer("gemm.wgmma.128x64.alternate", [128 * 135 + 9], 128, 72)


@pytest.mark.parametrize(
    ("tactic", "precision"),
    [
        ("gemm.wgmma.64x64", "bf16"),
        ("gemm.wgmma.64x64", "tf32"),
        ("gemm.mma.64x64", "bf16"),
        ("gemm.mma.64x64", "tf32"),
        ("gemm.fma.64x64", "fp32"),
        ("gemm.fma.128x128", "fp32"),
    ],
)
def test_precision(gpu, tactic, precision):
    check_layer(tactic, [70], 96, 920, precision)


@pytest.mark.parametrize("tactic", ["128x128.alternate", "256x64.alternate", "256x128.together", "256x160.together"])
def test_a_long_epilogue_takes_two_passes(gpu, tactic):
    text = """g (float16[M,72] x, float16[M,160] r) => (float16[M,160] y) {
        p = Gemm(x, w, bias)
        q = Add(p, r)
        y = Gelu(q) }"""
    x, r = (random(331, width, dtype=np.float16) for width in (72, 160))
    w, bias = (random(72, 160) / 8).astype(np.float16), random(160, dtype=np.float16)
    [[y]] = run_tactic(f"gemm.wgmma.{tactic}", make_model(text, w=w, bias=bias), [{"x": x, "r": r}], precision="fp16")
    q = x.astype(np.float64) @ w + bias + r
    np.testing.assert_allclose(y, q * np.vectorize(math.erfc)(-q / math.sqrt(2)) / 2, 1e-3, 1e-5)


@pytest.mark.parametrize("tactic", ["gemm.wgmma.64x64", "gemm.mma.64x64"])
@pytest.mark.parametrize("columns", [80, 70, 67])
def test_columns_that_allow_only_narrow_stores(gpu, tactic, columns):
    check_layer(tactic, [33], columns, 72)


@pytest.mark.parametrize("tactic", ["gemm.wgmma.64x64", "gemm.mma.64x64"])
def test_tf32_rounds_to_nearest(gpu, tactic):
    x, w = np.abs(random(64, 256)), np.abs(random(256, 64))
    model = make_model("g (float[64,256] x) => (float[64,64] y) { a = Abs(x) y = MatMul(a, w) }", w=w)
    [[y]] = run_tactic(tactic, model, [{"x": x}], precision="tf32")
    # Truncation would make every one of these positive terms too small, by 7e-4 on average.
    assert relative_error(y, x.astype(np.float64) @ w) < 1e-4


@pytest.mark.parametrize("first", ["mk", "km"])
@pytest.mark.parametrize("second", ["kn", "nk"])
@pytest.mark.parametrize(("tactic", "precision"), [("gemm.mma.64x64", "fp16"), ("gemm.general", "fp32")])
def test_batches_of_any_order_and_size(gpu, first, second, tactic, precision):
    text = f"""g (T[b,{",".join(first)}] x, T[b,{",".join(second)}] z) => (T[b,m,n] y) {{
        left = Transpose<perm = [0, {first.index("m") + 1}, {first.index("k") + 1}]>(x)
        right = Transpose<perm = [0, {second.index("k") + 1}, {second.index("n") + 1}]>(z)
        y = MatMul(left, right) }}"""
    requests = [
        {"x": integers(2, *map(size.get, first)), "z": integers(2, *map(size.get, second), seed=1)}
        for size in [{"m": 72, "n": 80, "k": 136}, {"m": 67, "n": 5, "k": 71}, {"m": 9, "n": 8, "k": 0}]
    ]
    check_exact(tactic, text, *requests, precision=precision)


def test_hopper_gathers_a_depth_of_any_size(gpu):
    text = """g (T[B,M,K] x, T[B,N,K] z) => (T[B,M,N] y) {
        right = Transpose<perm = [0, 2, 1]>(z)
        y = MatMul(x, right) }"""
    check_exact("gemm.wgmma.64x64", text, {"x": integers(3, 67, 72), "z": integers(3, 70, 72)})


def test_hopper_maps_inputs_wherever_they_are(gpu):
    """TF32 takes wgmma only with tensor maps. Requests return to a size, and to a bucket, with other addresses."""
    text = """g (T[M,72] x, T[96,72] v, T[64,96] z) => (T[M,64] y) {
        p = Gemm<transB = 1>(x, v)
        y = Gemm<transB = 1>(p, z) }"""
    model = make_model(text.replace("T[", "float["))
    session = open_session(model, "cuda", prefer_tactics="gemm.wgmma.64x64", precision="tf32")
    if json.loads(session.explain("json"))["target"] != "sm_90a":
        pytest.skip("wgmma needs sm_90a")
    kept, feeds = [], {"v": integers(96, 72), "z": integers(64, 96)}
    for seed, (rows, moved) in enumerate([(67, "vz"), (90, ""), (90, "z"), (5, ""), (0, ""), (67, "v"), (67, "")]):
        for name in moved:
            feeds[name] = integers(*feeds[name].shape, seed=seed)
        feeds["x"] = integers(rows, 72, seed=seed)
        kept.append(
            (kept[-1] if kept else {}) | {n: OrtValue.ortvalue_from_numpy(feeds[n], "cuda") for n in "x" + moved}
        )
        [y] = session.run_with_ort_values(None, kept[-1])
        np.testing.assert_array_equal(y.numpy(), feeds["x"] @ feeds["v"].T @ feeds["z"].T)
    assert [step["tactic"] for step in session.profile(feeds)["steps"]] == ["gemm.wgmma.64x64"] * 2


def test_hopper_maps_batches(gpu):
    text = "g (T[3,M,72] x) => (T[3,M,96] y) { a = Abs(x) y = MatMul(a, w) }"
    check_exact("gemm.wgmma.64x64", text, {"x": integers(3, 67, 72)}, w=integers(3, 72, 96))


def test_a_tail_of_the_depth_ignores_what_lies_beyond(gpu):
    text = """g (float16[M,144] x) => (float16[M,64] y, float16[M,72] rest) {
        a = Abs(x)
        first, second = Split<axis = 1, num_outputs = 2>(a)
        rest = Softmax(second)
        y = MatMul(first, w) }"""
    x, w = integers(20, 144).astype(np.float16), integers(72, 64).astype(np.float16)
    x[:, 72:] = np.nan
    for tactic in ["gemm.mma.64x64", "gemm.wgmma.64x64"]:
        [[y, _]] = run_tactic(tactic, make_model(text, w=w), [{"x": x}], precision="fp16")
        np.testing.assert_array_equal(y, np.abs(x[:, :72]) @ w)


@pytest.mark.parametrize(
    ("layout", "rows", "columns", "depth", "precision"),
    [
        ("1x16", 1, 37, 7200, "fp16"),
        ("8x16.split4", 5, 40, 4096, "fp16"),
        ("16x*.split2", 13, 4104, 512, "fp16"),
        ("16x64*", 13, 8200, 128, "bf16"),
        ("32x16", 31, 20, 1056, "fp16"),
        ("64x128", 49, 16400, 96, "fp16"),
        ("8x16", 7, 18, 2064, "fp32"),
    ],
)
def test_streamed_weights(gpu, layout, rows, columns, depth, precision):
    check_layer(f"matvec.stream.{layout}", [rows, 1, 0], columns, depth, precision)


@pytest.mark.parametrize(
    ("tactic", "rows"),
    [
        ("gemm.wgmma.64x64.gated", 70),
        ("gemm.wgmma.64x64.split2.gated", 70),
        ("gemm.wgmma.128x128.alternate.paired.gated", 140),
        ("gemm.wgmma.128x96.alternate.paired.gated", 140),
        ("gemm.wgmma.192x192.together.gated", 210),
        ("matvec.stream.16x16.gated", 11),
    ],
)
def test_a_gating_joins_its_product(gpu, tactic, rows):
    text = """g (T[B,L,264] x) => (T[B,L,96] y) {
        a = Abs(x)
        p = MatMul(a, w)
        q = Add(p, bias)
        gate, up = Split<axis = 2, num_outputs = 2>(q)
        open = Sign(gate)
        y = Mul(open, up) }"""
    depth = 256 if "stream" in tactic else 264
    weights = {"w": integers(depth, 192) - 0.5, "bias": integers(192)}
    check_exact(tactic, text.replace("264", str(depth)), {"x": integers(1, rows, depth)}, **weights)


@pytest.mark.parametrize(
    ("tactic", "rows", "precision"),
    [
        ("64x64", 70, "fp16"),
        ("64x32.split2", 70, "bf16"),
        ("128x128.alternate.paired", 300, "fp16"),
        ("128x96.together", 140, "tf32"),
        ("192x96.together", 210, "fp16"),
    ],
)
def test_two_products_share_their_sums(gpu, tactic, rows, precision):
    """The first product comes early in the model, and reads the caller's memory."""
    text = """g (T[M,200] x, T[M,24] z) => (T[M,96] y) {
        q = Gemm(z, v, bias)
        b = MatMul(x, u)
        a = Sign(b)
        r = MatMul(a, w)
        s = Add(q, r)
        y = Relu(s) }"""
    weights = {"u": integers(200, 264), "w": integers(264, 96), "v": integers(24, 96), "bias": integers(96)}
    requests = [{"x": integers(m, 200), "z": integers(m, 24)} for m in (rows, 1, 0)]
    check_exact(f"gemm.wgmma.{tactic}.joined", text, *requests, precision=precision, **weights)


@pytest.mark.parametrize(
    "ending",
    [
        "y = Mul(p, q)",
        "y = Sub(p, q)",
        "r = Relu(q) y = Add(p, r)",
        "s = Add(p, q) y = Mul(s, q)",
        "s = Add(p, q) y = Add(s, p)",
    ],
)
def test_products_that_are_not_just_added_stay_apart(gpu, ending):
    text = f"g (T[M,64] x, T[M,64] z) => (T[M,64] y) {{ p = MatMul(x, v) q = MatMul(z, w) {ending} }}"
    model = make_model(text.replace("T[", "float["), v=integers(64, 64), w=integers(64, 64, seed=1))
    feeds = {"x": integers(70, 64, seed=2), "z": integers(70, 64, seed=3)}
    session = open_session(model, "cuda", precision="tf32", prefer_tactics="*64x64.joined")
    np.testing.assert_array_equal(session.run(None, feeds)[0], reference(model, feeds)[0])


@pytest.mark.parametrize(
    "rest",
    [
        "q = Gemm(z, w) y = Add(p, q)",
        "gate, up = Split<axis = 1, num_outputs = 2>(p) open = Sign(gate) y = Mul(open, up)",
    ],
)
def test_a_product_that_is_absorbed_keeps_no_tf32(gpu, rest):
    text = f"g (float[M,64] x, float[M,64] z) => (float[M,?] y) {{ p = MatMul(x, v) {rest} }}"
    model = make_model(text, v=np.abs(random(64, 128)), w=integers(64, 128))
    feeds = {"x": np.abs(random(70, 64)), "z": integers(70, 64)}
    session = open_session(model, "cuda", precision="tf32", no_tf32="MatMul", prefer_tactics="*4.joined,*4.gated")
    assert relative_error(session.run(None, feeds)[0], reference(model, feeds)[0]) < 1e-6


# ---- Convolutions ----


def check_conv(tactic, image, weights, attributes, dynamic=False, precision="fp16"):
    sizes = ",".join(f"S{i}" if dynamic else str(size) for i, size in enumerate(image[2:]))
    text = f"""g (T[N,{image[1]},{sizes}] x) => (T[N,{weights[0]},{",".join("?" * len(image[2:]))}] y) {{
        c = Conv<{attributes}>(x, w, bias)
        y = Relu(c) }}"""
    check_exact(
        tactic, text, {"x": integers(*image)}, precision=precision, w=integers(*weights), bias=integers(weights[0])
    )


@pytest.mark.parametrize("order", ["{0} {1}", "{1} {0}"])
@pytest.mark.parametrize(
    ("tactic", "image", "taps", "stride", "dynamic"),
    [
        ("64x64", (9, 7), 1, 2, False),
        ("64x64.split2", (9, 8), 3, 2, True),
        ("128x64.alternate", (11, 13), 3, 1, False),
        ("64x32", (5, 4, 6), 3, 2, False),
        ("64x32", (37,), 3, 3, False),
    ],
)
def test_a_projected_shortcut_joins_its_block(gpu, order, tactic, image, taps, stride, dynamic):
    rank = len(image)
    sizes = ",".join(f"S{i}" if dynamic else str(size) for i, size in enumerate(image))
    block = f"""a = Conv<strides = {[stride] * rank}>(x, u)
        b = Sign(a)
        c = Conv<pads = {[taps // 2] * 2 * rank}>(b, w, bias)"""
    shortcut = f"d = Conv<strides = {[stride] * rank}>(x, v, bias)"
    text = f"""g (T[N,72,{sizes}] given) => (T[N,64,{",".join("?" * rank)}] y) {{
        x = Abs(given)
        {order.format(block, shortcut)}
        s = Add(c, d)
        y = Relu(s) }}"""
    point = [1] * rank
    weights = {"u": integers(64, 72, *point) - 0.5, "v": integers(64, 72, *point, seed=1), "bias": integers(64)}
    check_exact(
        f"gemm.wgmma.{tactic}.joined",
        text,
        {"given": integers(3, 72, *image)},
        w=integers(64, 64, *[taps] * rank),
        **weights,
    )


CONVS = {
    "padded": ((3, 64, 9, 7), (64, 64, 3, 3), "pads = [1, 1, 1, 1]"),
    "deep": ((1, 136, 7, 9), (96, 136, 3, 2), "pads = [1, 0, 1, 1]"),
    "uneven": ((2, 120, 11, 12), (40, 120, 2, 3), "pads = [0, 2, 1, 0], strides = [2, 3], dilations = [3, 2]"),
    "rows_folded": ((2, 16, 12, 13), (64, 16, 4, 4), "strides = [1, 2]"),
    "few_channels": ((2, 8, 9, 9), (64, 8, 3, 3), "pads = [1, 1, 1, 1]"),
    "grouped": ((2, 128, 6, 6), (96, 64, 3, 3), "pads = [1, 1, 1, 1], group = 2"),
    "one_axis": ((2, 64, 75), (48, 64, 5), "pads = [4, 4], dilations = [2]"),
    "three_axes": ((2, 16, 4, 5, 6), (40, 16, 3, 2, 3), "pads = [1, 0, 1, 1, 1, 0], strides = [1, 2, 1]"),
    "volume": (
        (3, 64, 6, 5, 4),
        (40, 64, 2, 2, 3),
        "pads = [1, 0, 1, 2, 1, 0], strides = [2, 1, 1], dilations = [3, 1, 1]",
    ),
}


@pytest.mark.parametrize("tactic", ["gemm.wgmma.64x64", "gemm.mma.64x64"])
@pytest.mark.parametrize("case", CONVS)
def test_conv(gpu, tactic, case):
    check_conv(tactic, *CONVS[case])


@pytest.mark.parametrize(
    ("tile", "case"),
    [
        *(("64x64", case) for case in ("padded", "few_channels", "grouped", "one_axis", "three_axes", "volume")),
        ("64x32.split2", "deep"),
        ("256x64.alternate", "padded"),
        ("128x64.together", "one_axis"),
        ("192x64.together", "padded"),
    ],
)
def test_taps_that_slide(gpu, tile, case):
    check_conv(f"gemm.wgmma.{tile}.sliding", *CONVS[case])


@pytest.mark.parametrize(
    ("tile", "channels", "outputs", "precision"),
    [("256x32.alternate", 24, 32, "fp16"), ("256x16.alternate", 136, 12, "bf16"), ("128x32.alternate", 40, 24, "tf32")],
)
def test_taps_slide_over_images_of_any_size(gpu, tile, channels, outputs, precision):
    text = f"""g (T[N,{channels},H,W] x, T[N,{outputs},H,W] r) => (T[N,{outputs},H,W] y) {{
        c = Conv<pads = [1, 4, 1, 4], dilations = [1, 2]>(x, w)
        y = Add(c, r) }}"""
    sizes = [(2, 19, 23), (2, 21, 22), (1, 3, 1), (0, 4, 4)]
    requests = [{"x": integers(n, channels, h, w), "r": integers(n, outputs, h, w, seed=1)} for n, h, w in sizes]
    weights = integers(outputs, channels, 3, 5) if precision != "bf16" else integers(outputs, channels, 3, 5) // 2
    check_exact(f"gemm.wgmma.{tile}.sliding", text, *requests, precision=precision, w=weights)


def test_the_rows_between_lines_do_not_overflow(gpu):
    """Only a window that takes the end of one line and the start of the next is too large for float16."""
    text = "g (float[1,64,2,70] x) => (float[1,64,2,68] y) { c = Conv(x, w) y = Conv(c, v) }"
    x = np.zeros((1, 64, 2, 70), np.float32)
    x[0, :, 0, -1] = x[0, :, 1, 0] = 640
    model = make_model(text, w=np.ones((64, 64, 1, 3), np.float32), v=integers(64, 64, 1, 1) / 256)
    session = open_session(model, "cuda", precision="fp16", prefer_tactics="*.sliding")
    assert ".sliding" in session.explain()
    assert relative_error(session.run(None, {"x": x})[0], reference(model, {"x": x})[0]) < 1e-3
    assert session.stats()["wide_runs"] == 0


@pytest.mark.parametrize(
    "tactic",
    [
        "64x32.split4",
        "256x64.alternate",
        "128x128.alternate.paired",
        "192x96.together",
        "128x96.alternate.paired.sliding",
        "192x128.together.paired.sliding",
    ],
)
def test_conv_schedules(gpu, tactic):
    check_conv(f"gemm.wgmma.{tactic}", (3, 64, 7, 9), (128, 64, 3, 3), "pads = [1, 1, 1, 1]")


@pytest.mark.parametrize("tactic", ["gemm.wgmma.64x64", "gemm.wgmma.128x64.alternate", "gemm.mma.64x64"])
def test_conv_of_any_image_size(gpu, tactic):
    check_conv(tactic, *CONVS["uneven"], dynamic=True)


@pytest.mark.parametrize("sizes", [[(9, 8), (10, 7), (10, 7), (9, 8)], [(3, 4, 6), (4, 3, 5)]], ids=["2d", "3d"])
def test_the_copy_engine_follows_an_images_size(gpu, sizes):
    """Float32 goes to wgmma by tensor map or not at all."""
    rank, free = len(sizes[0]), ",".join("HWD"[: len(sizes[0])])
    text = f"""g (T[N,32,{free}] x) => (T[N,24,{",".join("?" * rank)}] y) {{
        y = Conv<pads = {[1] * 2 * rank}, strides = {[2] + [1] * (rank - 1)}>(x, w) }}"""
    requests = [{"x": integers(2, 32, *size, seed=i)} for i, size in enumerate(sizes)]
    check_exact("gemm.wgmma.64x32", text, *requests, precision="tf32", w=integers(24, 32, *[3] * rank))


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_conv_with_odd_groups(gpu, precision):
    check_conv("gemm.general", (2, 9, 8, 7), (15, 3, 3, 2), "group = 3, pads = [1, 0, 2, 1]", True, precision)


@pytest.mark.parametrize("patch", ["1x1x*", "*"])
@pytest.mark.parametrize(
    ("image", "kernel", "attributes", "precision"),
    [
        ((2, 136, 9, 10), (3, 3), "pads = [1, 1, 1, 1]", "fp16"),
        ((1, 6, 13, 17), (5, 4), "pads = [2, 0, 1, 3], strides = [2, 2], dilations = [1, 2]", "fp32"),
        ((2, 5, 3, 4, 7), (2, 3, 3), "pads = [1, 1, 1, 0, 1, 1]", "fp16"),
    ],
)
def test_depthwise(gpu, patch, image, kernel, attributes, precision):
    weights = (image[1], 1, *kernel)
    check_conv(f"gemm.depthwise.{patch}", image, weights, f"{attributes}, group = {image[1]}", True, precision)


# ---- Layer norms between products ----


def block_with_norm(residual):
    text = f"""g (float[B,L,64] x) => (float[B,L,136] y) {{
        p = MatMul(x, w0)
        h = Add(p, offset)
        n = LayerNormalization(h, scale, shift)
        q = MatMul(n, w1)
        u = Add(q, bias)
        v = Relu(u)
        o = MatMul(v, w2)
        y = Add(o, {residual}) }}"""
    return make_model(
        text,
        w0=random(64, 136) / 8,
        offset=np.float32(2),
        scale=1 + random(136) / 4,
        shift=random(136, seed=1),
        w1=random(136, 192) / 12,
        bias=random(192),
        w2=random(192, 136) / 14,
    )


@pytest.mark.parametrize("residual", ["n", "h"], ids=["post_norm", "pre_norm"])
def test_a_norm_between_products_stores_only_its_statistics(accelerator, residual):
    model, feeds = block_with_norm(residual), {"x": random(2, 35, 64)}
    session = open_session(model, accelerator, precision="fp16")
    steps = json.loads(session.explain("json"))["plans"][0]["segments"][0]["steps"]
    [norm] = [step for step in steps if any(node["name"] == "n_node" for node in step["nodes"])]
    assert {len(tensor["shape"]) for tensor in norm["writes"]} == {1}
    assert relative_error(session.run(None, feeds)[0], reference(model, feeds)[0]) < 1e-3


@pytest.mark.parametrize("residual", ["n", "h"], ids=["post_norm", "pre_norm"])
@pytest.mark.parametrize(
    "tactic",
    ["32x16", "32x32", "64x32", "64x64", "64x96", "64x128", "128x96.together", "192x96.together", "128x64.alternate"],
)
def test_a_product_absorbs_the_statistics(gpu, tactic, residual):
    model, feeds = block_with_norm(residual), {"x": random(2, 75, 64)}
    [[y]] = run_tactic(f"gemm.wgmma.{tactic}.norm", model, [feeds], precision="fp16")
    errors = [
        relative_error(a, b)
        for a, b in zip(y.reshape(150, -1), reference(model, feeds)[0].reshape(150, -1), strict=True)
    ]
    assert max(errors) < 2e-3


@pytest.mark.parametrize(
    ("tactic", "rows", "columns", "depth"),
    [
        ("matvec.stream.1x*.norm.gated", 1, 48, 256),
        ("matvec.stream.16x*.split*.norm.gated", 13, 96, 2048),
        ("matvec.stream.64x*.norm.gated", 50, 2048, 192),
        ("gemm.wgmma.64x64.norm.gated", 70, 96, 200),
    ],
)
def test_a_gated_product_absorbs_the_statistics(gpu, tactic, rows, columns, depth):
    """The last row is so far from zero that its raw sums cancel, and a later step needs the statistics too."""
    text = f"""g (T[M,{depth}] x) => (T[M,{depth}] y) {{
        n = LayerNormalization(x, scale)
        p = MatMul(n, w)
        gate, up = Split<axis = 1, num_outputs = 2>(p)
        open = Tanh(gate)
        g = Mul(open, up)
        o = MatMul(g, v)
        y = Add(o, n) }}"""
    w, v = random(depth, 2 * columns) / depth**0.5, random(columns, depth) / columns**0.5
    weights = {name: a.astype(np.float16) for name, a in {"scale": 1 + random(depth) / 4, "w": w, "v": v}.items()}
    x = random(rows, depth).astype(np.float16)
    x[-1] += 100
    model = make_model(text.replace("T[", "float16["), **weights)
    # With one row the last product would otherwise take the gating for itself.
    [[y]] = run_tactic(tactic, model, [{"x": x}], precision="fp16", disable_tactics="*staged*")
    exact = make_model(text.replace("T[", "float["), **{name: w.astype(np.float32) for name, w in weights.items()})
    assert max(map(relative_error, y, reference(exact, {"x": x.astype(np.float32)})[0])) < 2e-3


def test_a_norm_does_not_copy_shared_weights(accelerator):
    text = """g (float16[M,64] x) => (float16[M,64] y) {
        p = MatMul(x, w)
        n = LayerNormalization(p, scale)
        y = MatMul(n, w) }"""
    model = make_model(text, w=random(64, 64, dtype=np.float16), scale=random(64, dtype=np.float16))
    session = open_session(model, accelerator, precision="fp16")
    assert json.loads(session.explain("json"))["weight_bytes"] < 2 * 64 * 64 * 2


def test_both_plans_fold_a_norm_of_rows_that_were_flat(accelerator):
    """As in OPT. The general plan cannot tell that the Reshape keeps the count of rows, since a 0 copies an axis."""
    text = """g (float[B,L,64] x, float[B,L,64] positions) => (float[B,L,256] y) <int64[2] rows = {-1, 64}> {
        sum = Add(x, positions) shape = Shape(sum) flat = Reshape(sum, rows)
        p = MatMul(flat, w0) h = Reshape(p, shape)
        n = LayerNormalization(h, scale)
        y = MatMul(n, w1) }"""
    model = make_model(text, w0=random(64, 64) / 8, scale=1 + random(64) / 4, w1=random(64, 256) / 8)
    session = open_session(model, accelerator, precision="fp16")
    assert session.stats()["weight_bytes"] < 1.1 * 2 * 64 * (64 + 256)
    for batch in 3, 1:
        feeds = {"x": random(3, 5, 64), "positions": random(batch, 5, 64, seed=1)}
        assert relative_error(session.run(None, feeds)[0], reference(model, feeds)[0]) < 2e-3


def test_a_folded_norm_bears_a_large_mean(accelerator):
    text = """g (float16[M,256] x) => (float16[M,64] y) {
        n = LayerNormalization(x, scale)
        y = MatMul(n, w) }"""
    x, w = (random(40, 256) + 20).astype(np.float16), (random(256, 64) / 16).astype(np.float16)
    scale = (1 + random(256) / 4).astype(np.float16)
    [y] = open_session(make_model(text, w=w, scale=scale), accelerator, precision="fp16").run(None, {"x": x})
    centred = x - x.mean(1, np.float64, keepdims=True)
    # Weights that are merely centred and rounded give 4e-3.
    assert relative_error(y, centred / centred.std(1, keepdims=True) * scale @ w) < 1e-3
