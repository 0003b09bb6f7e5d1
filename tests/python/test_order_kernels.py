"""The GPU's kernels whose results depend on order: scans, compaction, sorting, NMS and scatters."""

import numpy as np
import pytest
from support import assert_close, make_model, open_session, random
from tactic_support import check_tactic

pytestmark = pytest.mark.usefixtures("gpu")


def integers(limit, *shape):
    return np.random.default_rng([limit, *shape]).integers(0, limit, shape)


@pytest.mark.parametrize("tactic", ["scan.serial", "scan.blocks", "scan.columns"])
def test_running_sums(tactic):
    text = "g (int64[A, L, B] x) => (int64[A, L, B] y) { y = CumSum(x, axis) }"
    shapes = [(1, 1, 1), (2, 33, 3), (1, 1025, 1), (3, 530, 23), (2, 9001, 1), (3, 0, 2)]
    check_tactic(tactic, text, [{"x": integers(1 << 40, *shape)} for shape in shapes], initializers={"axis": 1})


def test_a_running_sum_of_halves_keeps_float32():
    text = "g (real[L] x) => (real[L] y) { y = CumSum(x, axis) }"
    check_tactic("scan.blocks", text, [{"x": np.ones(5000, np.float32)}], np.float16, initializers={"axis": 0})


def test_compaction():
    requests = [{"x": random(n) > cut} for n in (0, 1, 15, 4096, 4097, 20011) for cut in (-9, 1, 9)]
    check_tactic("compact.blocks", "g (bool[N] x) => (int64[1, ?] y) { y = NonZero(x) }", requests)


@pytest.mark.parametrize(
    ("tactic", "element", "largest"),
    [("sort.merge", "real", 1), ("sort.merge", "int64", 0), ("sort.merge.wide", "real", 0)],
)
def test_top_k(tactic, element, largest):
    text = f"""g ({element}[R, L] x, int64[1] k) => ({element}[R, ?] v, int64[R, ?] i) {{
        v, i = TopK<largest = {largest}>(x, k) }}"""
    cases = [(1, 1, 1), (3, 65, 65), (2, 1024, 7), (1, 1025, 1025), (2, 5003, 100), (1, 4096, 4000)]
    dtype = np.float32 if element == "real" else np.int64
    requests = [{"x": np.round(random(r, n) * 200).astype(dtype), "k": np.array([k])} for r, n, k in cases]
    check_tactic(tactic, text, requests)


def test_top_k_through_two_merges():
    text = "g (real[1, 70001] x) => (real[1, 40] v, int64[1, 40] i) { v, i = TopK(x, k) }"
    check_tactic("sort.merge", text, [{"x": np.arange(70001.0)[None] % 5000}], initializers={"k": [40]})


def test_nan_sorts_last_and_zeros_are_equal():
    model = make_model("g (float16[6] x) => (float16[6] v, int64[6] i) { v, i = TopK<largest = 0>(x, k) }", k=[6])
    x = np.array([-np.nan, 0.0, np.inf, -0.0, -np.inf, np.nan], np.float16)
    assert_close(open_session(model, "cuda").run(["i"], {"x": x})[0], np.array([4, 1, 3, 2, 0, 5]))


def boxes_request(batch, classes, count, most, side):
    corner = np.abs(random(batch, count, 2)) * side
    boxes = np.concatenate([corner, corner + 1 + np.abs(random(batch, count, 2, seed=1))], -1)
    return {"boxes": boxes, "scores": random(batch, classes, count), "most": np.array([most])}


@pytest.mark.parametrize("tactic", ["nms.masks", "nms.direct"])
def test_nms(tactic):
    text = """g (real[B, N, 4] boxes, real[B, C, N] scores, int64[1] most) => (int64[?, 3] y) {
        y = NonMaxSuppression(boxes, scores, most, overlap, least) }"""
    cases = [(1, 1, 1, 5, 1), (2, 3, 70, 9, 2), (1, 1, 1500, 1 << 40, 12), (1, 2, 2100, 600, 30), (1, 1, 600, 0, 9)]
    requests = [boxes_request(*case) for case in cases]
    left = np.arange(90, dtype=np.float32) / 4  # each overlaps the next, in one long chain
    chain = np.stack([0 * left, left, 0 * left + 1, left + 1], -1)
    requests.append({"boxes": chain[None], "scores": 99 - left[None, None], "most": np.array([90])})
    check_tactic(tactic, text, requests, initializers={"overlap": [0.4], "least": [-1.0]})


@pytest.mark.parametrize("suffix", ["", ".wide"])
@pytest.mark.parametrize("reduction", ["none", "add"])
def test_rows_are_scattered_in_order(reduction, suffix):
    text = f"""g (float[N, 12] x, int64[M, 1] i, float[M, 12] u) => (float[N, 12] y) {{
        y = ScatterND<reduction = "{reduction}">(x, i, u) }}"""
    tactic = ("scatter.claimed" if reduction == "none" else "scatter.sorted") + suffix
    session = open_session(text, "cuda", prefer_tactics=tactic)
    assert tactic in session.explain()
    for rows, writers in [(1, 1), (9, 0), (50, 31), (7, 1500)]:
        x, i, u = random(rows, 12), integers(rows, writers, 1), random(writers, 12)
        expected = x.copy()
        for row, update in zip(i[:, 0], u, strict=True):
            expected[row] = update if reduction == "none" else expected[row] + update
        assert_close(session.run(None, {"x": x, "i": i, "u": u})[0], expected, 0, 0)


@pytest.mark.parametrize(("reduction", "tactic"), [("none", "scatter.claimed"), ("max", "scatter.sorted")])
def test_elements_are_scattered_in_order(reduction, tactic):
    text = f"""g (real[A, B] x, int64[A, M] i, real[A, M] u) => (real[A, B] y) {{
        y = ScatterElements<axis = 1, reduction = "{reduction}">(x, i, u) }}"""
    check_tactic(tactic, text, [{"x": random(5, 33), "i": integers(66, 5, 50) - 33, "u": random(5, 50)}], np.float16)
