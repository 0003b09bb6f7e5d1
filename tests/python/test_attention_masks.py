"""What flash attention skips: only keys that cannot change a result.

Values that must be skipped hold NaN, which would reach the result through any weight, even 0.
"""

import numpy as np
import pytest
from support import make_model, open_session, random, relative_error
from test_attention import open_with

TACTICS = ["pipelined.128x128", "wgmma.64x64s2.mapped", "mma.64x32s2"]
WIDTH = 16


def masked_model(inputs, nodes, queries_and_keys="nm", **constants):
    """`nodes` make `s` from `scaled`. The operands are the caller's own tensors."""
    n, m = queries_and_keys
    return make_model(
        f"""masked (float16[b,1,{n},{WIDTH}] q, float16[b,1,{m},{WIDTH}] k, float16[b,1,{m},{WIDTH}] v{inputs})
                => (float16[b,1,{n},{WIDTH}] y) {{
            kt = Transpose<perm=[0,1,3,2]>(k)
            products = MatMul(q, kt)
            scaled = Mul(products, scale)
            {nodes}
            p = Softmax(s)
            y = MatMul(p, v)
        }}""",
        scale=np.float16(0.25),
        **constants,
    )


def operands(batch, queries, keys):
    sizes = {"q": queries, "k": keys, "v": keys}
    return {name: random(batch, 1, n, WIDTH, dtype=np.float16, seed=ord(name)) for name, n in sizes.items()}


def expected(feeds, score):
    q, k, v = (feeds[name].astype(np.float64) for name in "qkv")
    s = score(q @ k.swapaxes(2, 3) / 4)
    p = np.exp(s - s.max(-1, keepdims=True))
    return p / p.sum(-1, keepdims=True) @ v


def assert_right(session, feeds, right):
    assert relative_error(session.run(None, feeds)[0], right) < 2e-3


@pytest.mark.parametrize("tactic", TACTICS)
def test_a_mask_given_as_a_tensor(gpu, tactic):
    model = masked_model(", float16[b,1,n,m] mask", "s = Add(scaled, mask)")
    session = open_with(f"attention.{tactic}", model, gpu, "fp16")
    feeds = operands(2, 70, 2300)
    key, query = np.arange(2300), np.arange(70)[:, None]
    feeds["mask"] = np.where((abs(key - query - 300) < 90) | (key > 2200), 0, -10000).astype(np.float16)
    feeds["mask"] = np.stack([feeds["mask"], feeds["mask"] + random(70, 2300, dtype=np.float16)])[:, None]
    right = expected(feeds, lambda s: s + feeds["mask"])
    assert_right(
        session, feeds | {"v": np.where((abs(key - 1300) < 700)[:, None], np.float16("nan"), feeds["v"])}, right
    )

    # In the first sequence a hidden key's product outweighs its bias. In the second, one query has no other keys.
    feeds = {name: x[..., :700] if name == "mask" else x[:, :, :700] for name, x in feeds.items()}
    feeds["q"][0, 0, 5], feeds["k"][0, 0, 650] = 8, 400
    feeds["mask"][1, 0, 66] = -10000
    assert_right(session, feeds, expected(feeds, lambda s: s + feeds["mask"]))
    feeds["mask"][0], feeds["mask"][1, 0, :64] = -10000, -10000
    assert_right(session, feeds, expected(feeds, lambda s: s + feeds["mask"]))


@pytest.mark.parametrize("tactic", TACTICS[:2])
def test_padding_on_either_side(gpu, tactic):
    model = masked_model(", bool[b,1,1,m] kept", "s = Where(kept, scaled, low)", low=np.float16(-65504))
    session = open_with(f"attention.{tactic}", model, gpu, "fp16")
    feeds, key = operands(3, 9, 1100), np.arange(1100)
    feeds["kept"] = np.stack([key < 200, key > 900, key < 0]).reshape(3, 1, 1, -1)
    right = expected(feeds, lambda s: np.where(feeds["kept"], s, -65504))
    feeds["v"][:2, :, 400:700] = np.nan
    assert_right(session, feeds, right)


@pytest.mark.parametrize("tactic", TACTICS)
def test_a_causal_window_needs_no_survey(gpu, tactic):
    operand = f"float16[b,1,n,{WIDTH}]"
    model = make_model(
        f"""window ({operand} q, {operand} k, {operand} v) => ({operand} y) {{
            y = Attention<is_causal=1, left_window_size=150>(q, k, v)
        }}""",
        25,
    )
    session = open_with(f"attention.{tactic}", model, gpu, "fp16")
    feeds = operands(1, 600, 600)
    distance = np.arange(600)[:, None] - np.arange(600)
    right = expected(feeds, lambda s: np.where((distance >= 0) & (distance <= 150), s, -np.inf))
    feeds["v"][:, :, 140] = np.nan
    y = session.run(None, feeds)[0]
    for rows in (slice(0, 128), slice(512, 600)):
        assert relative_error(y[:, :, rows], right[:, :, rows]) < 2e-3
    assert sum(step["launches"] for step in session.profile(feeds)["steps"]) == 1


@pytest.mark.parametrize(
    "spelling", ["s = Where(seen, scaled, low)", "bias = Where(seen, zero, low) s = Add(scaled, bias)"]
)
@pytest.mark.parametrize("tactic", TACTICS[:2])
def test_a_finite_window_under_padding(gpu, tactic, spelling):
    """Queries far into the padding have no key, and so attend to all."""
    nodes = f"""distance = Sub(queries, keys)
                size = Abs(distance)
                near = LessOrEqual(size, reach)
                seen = And(kept, near)
                {spelling}"""
    key, query = np.arange(640), np.arange(400)[:, None]
    constants = {"queries": query, "keys": key, "reach": 40, "low": np.float16(-65504), "zero": np.float16(0)}
    model = masked_model(", bool[b,1,1,640] kept", nodes, queries_and_keys=(400, 640), **constants)
    feeds = operands(2, 400, 640) | {"kept": key < np.array([640, 120]).reshape(2, 1, 1, 1)}
    seen = feeds["kept"] & (abs(query - key) <= 40)
    right = expected(feeds, lambda s: np.where(seen, s, -65504 + s * ("Add" in spelling)))
    feeds["v"][0, :, 600:] = np.nan
    assert_right(open_with(f"attention.{tactic}", model, gpu, "fp16"), feeds, right)


@pytest.mark.parametrize("tactic", TACTICS)
def test_scores_near_the_greatest(gpu, tactic):
    session = open_with(f"attention.{tactic}", masked_model("", "s = Identity(scaled)"), gpu, "fp16")
    feeds = operands(1, 20, 300)
    feeds["q"], feeds["k"] = feeds["q"] * 10000, feeds["k"] * 10000
    assert_right(session, feeds, expected(feeds, lambda s: s))


def test_a_static_cache_is_read_as_far_as_its_positions(device):
    if device == "mirror":
        pytest.skip("the mirror has neither the CPU's pass nor the GPU's kernels")
    nodes = """rooms = Shape<start=2, end=3>(k)
               room = Squeeze(rooms)
               places = Range(zero, room, one)
               seen = LessOrEqual(places, positions)
               s = Where(seen, scaled, hidden)"""
    model = masked_model(", int64[n,1] positions", nodes, hidden=np.float16("-inf"), zero=0, one=1)
    feeds = operands(1, 3, 700) | {"positions": np.array([[140], [-1], [139]])}
    with np.errstate(invalid="ignore"):
        right = expected(feeds, lambda s: np.where(np.arange(700) <= feeds["positions"], s, -np.inf))
    feeds["v"][:, :, 141:] = np.nan
    y = open_session(model, device, precision="fp16").run(None, feeds)[0]
    np.testing.assert_allclose(y, right, atol=2e-3)


@pytest.mark.parametrize("batch", [8, 9, 13])
def test_causal_heads_go_in_sections(gpu, batch):
    """With so many keys the final section has eight heads, and each other two."""
    queries, keys = (f"float16[b,1,{n},{WIDTH}]" for n in "nm")
    text = f"g ({queries} q, {keys} k, {keys} v) => ({queries} y) {{ y = Attention<is_causal=1>(q, k, v) }}"
    session = open_with("attention.pipelined.64x64", make_model(text, 23), gpu, "fp16")
    seen = operands(batch, 130, 130)
    padding = [(0, 0), (0, 0), (0, 32768 - 130), (0, 0)]
    feeds = seen | {name: np.pad(seen[name], padding) for name in "kv"}
    assert_right(session, feeds, expected(seen, lambda s: np.where(np.tri(130), s, -np.inf)))


@pytest.mark.parametrize("tactic", ["pipelined.128x128", "resident.192x128", "resident.256x64"])
def test_a_bias_for_each_pair_under_padding(gpu, tactic):
    operand = f"float16[b,2,136,{WIDTH}]"
    model = make_model(
        f"""t5 ({operand} q, {operand} k, {operand} v, int64[b,1,1,136] mask) => ({operand} y) {{
            kept = Cast<to=9>(mask)
            bias = Where(kept, table, low)
            y = Attention(q, k, v, bias)
        }}""",
        23,
        table=(table := 3 * random(1, 2, 136, 136, dtype=np.float16)),
        low=np.float16(-65504),
    )
    feeds = {name: x.reshape(2, 2, 136, WIDTH) for name, x in operands(4, 136, 136).items()}
    feeds["mask"] = (np.arange(136) < np.array([136, 50]).reshape(2, 1, 1, 1)).astype(np.int64)
    session = open_with(f"attention.{tactic}", model, gpu, "fp16")
    assert_right(session, feeds, expected(feeds, lambda s: s + np.where(feeds["mask"], table, -65504)))


@pytest.mark.parametrize("tactic", ["pipelined.192x128", "resident.192x128", "wgmma.64x64s2.mapped", "mma.64x32s2"])
@pytest.mark.parametrize(("rows", "columns"), [(3, 64), (13, 16)])
def test_a_bias_for_the_rows_and_one_for_the_columns_of_an_image(gpu, tactic, rows, columns):
    keys = rows * columns
    inputs = f", float16[b,1,70,{rows},1] by_row, float16[b,1,70,1,{columns}] by_column"
    nodes = "both = Add(by_row, by_column) bias = Reshape(both, flat) s = Add(scaled, bias)"
    model = masked_model(inputs, nodes, queries_and_keys=(70, keys), flat=np.array([0, 0, 0, keys]))
    feeds = operands(2, 70, keys)
    feeds["by_row"] = random(2, 1, 70, rows, 1, dtype=np.float16)
    feeds["by_column"] = random(2, 1, 70, 1, columns, dtype=np.float16, seed=1)
    bias = (feeds["by_row"].astype(np.float64) + feeds["by_column"]).reshape(2, 1, 70, keys)
    assert_right(open_with(f"attention.{tactic}", model, gpu, "fp16"), feeds, expected(feeds, lambda s: s + bias))
