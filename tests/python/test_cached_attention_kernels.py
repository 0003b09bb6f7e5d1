"""The GPU's kernels for attention over a cache: true lengths, grouped heads, windows, sinks and pages."""

import numpy as np
import pytest
from support import assert_close, make_model, open_session, random, relative_error
from test_kv_cache import (
    CACHES,
    MICROSOFT,
    TABLES,
    WIDTH,
    attend,
    group_query,
    ints,
    paged,
    paged_step,
    run_in_place,
    step,
)

BOUNDS = {np.float16: 2e-3, np.float32: 1e-5}
NAMES = {np.float16: "float16", np.float32: "float"}


def run_with(tactic, model, device, feeds):
    """Gives all outputs. With the feeds' sizes fixed, the build compiles few kernels and the step has one tactic."""
    for value in model.graph.input:
        for dim, size in zip(value.type.tensor_type.shape.dim, feeds[value.name].shape, strict=True):
            dim.dim_value = size
    precision = "fp16" if feeds["q"].dtype == np.float16 else "fp32"
    session = open_session(model, device, precision=precision, prefer_tactics=tactic)
    if "pipelined" in tactic and "sm_90a" not in session.explain():
        pytest.skip("needs sm_90a")
    assert f"tactic {tactic.rstrip('*')}" in session.explain()
    return run_in_place(session, device, feeds, CACHES)


@pytest.mark.parametrize(
    ("tactic", "dtype", "heads", "width", "window", "tokens", "lengths"),
    [
        ("decode.grouped", np.float16, (8, 2), 64, None, 1, (1, 1500, 129, 40)),
        ("decode.grouped", np.float16, (2, 2), 16, None, 1, (200, 140, 256)),
        ("decode.grouped.fused", np.float16, (16, 4), 64, None, 1, (1100,)),  # clusters of 8
        ("decode.grouped.fused", np.float16, (6, 2), 128, None, 4, (900, 4, 330, 70, 500, 129, 260, 640)),  # of 4
        ("decode.grouped", np.float32, (20, 20), 40, None, 1, (700, 300)),  # of 2
        ("decode.grouped", np.float16, (4, 4), 16, None, 1, (*[30] * 15, 5000)),  # too uneven for them
        ("decode.grouped", np.float16, (3, 1), 128, 70, 7, (7, 300)),
        ("decode.grouped.fused", np.float16, (8, 2), 64, None, 1, (1, 1500, 129, 40)),
        ("decode.grouped.fused", np.float32, (20, 1), 24, 50, 9, (200, 9, 36)),
        ("decode.grouped", np.float32, (20, 1), 24, None, 2, (200, 3)),
        ("decode.grouped", np.float16, (2, 2), 256, None, 1, (150,)),
        ("decode.grouped", np.float16, (1, 1), 16, None, 1, (*[2] * 129, 140)),
        ("attention.pipelined.128x128", np.float16, (2, 1), 64, 100, 150, (150, 420)),
        ("attention.mma*", np.float32, (2, 1), 16, 50, 70, (70, 300)),
    ],
)
def test_a_row_of_the_cache_for_each_sequence(gpu, tactic, dtype, heads, width, window, tokens, lengths):
    real, (count, shared), batch = NAMES[dtype], heads, len(lengths)
    fresh, past = f"{real}[B,S,{shared * width}]", f"{real}[B,{shared},P,{width}]"
    model = make_model(
        f"""g ({real}[B,S,{count * width}] q, {fresh} k, {fresh} v, {past} past_k, {past} past_v, int32[B] lasts,
               int32 total) => (y, present_k, present_v) {{
            y, present_k, present_v = com.microsoft.GroupQueryAttention
                <num_heads={count}, kv_num_heads={shared}, local_window_size={window or -1}>
                (q, k, v, past_k, past_v, lasts, total)
        }}""",
        domains=MICROSOFT,
    )
    q = random(batch, tokens, count, width, dtype=dtype)
    feeds = {"q": q.reshape(batch, tokens, -1), "lasts": ints(*lengths) - 1, "total": np.array(max(lengths), np.int32)}
    whole = [random(batch, max(lengths) + 5, shared, width, dtype=dtype, seed=seed) for seed in (1, 2)]
    for name, x in zip("kv", whole, strict=True):
        feeds[name] = np.stack([x[row, end - tokens : end].reshape(tokens, -1) for row, end in enumerate(lengths)])
        feeds[f"past_{name}"] = x.transpose(0, 2, 1, 3).copy()
        for row, end in enumerate(lengths):
            feeds[f"past_{name}"][row, :, end - tokens :] = np.nan
            feeds[f"past_{name}"][row, :, : max(end - tokens + 1 - (window or end), 0)] = np.nan
    y, *caches = run_with(tactic, model, gpu, feeds).values()
    for row, end in enumerate(lengths):
        for cache, x in zip(caches, whole, strict=True):
            np.testing.assert_array_equal(cache[row, :, end - tokens : end], x[row, end - tokens : end].swapaxes(0, 1))
        assert relative_error(y[row], attend(q[row], whole[0][row, :end], whole[1][row, :end], window)) < BOUNDS[dtype]


@pytest.mark.parametrize(
    ("tactic", "page", "window", "sequences"),
    [
        ("decode.grouped", 64, None, [(200, 1), (0, 37), (5, 0), (127, 2), (130, 9)]),
        ("decode.grouped", 5, None, [(200, 1), (0, 37), (5, 0), (16, 1), (130, 9)]),
        ("attention.pipelined.128x128", 64, None, [(200, 1), (3, 8), (0, 9), (5, 0), (70, 150)]),
        ("attention.pipelined.128x128", 16, 3, [(200, 1), (33, 10), (70, 150)]),
        ("attention.pipelined.128x128", 16, 3, [(row % 3, 1) for row in range(36)] + [(0, 100)]),
        ("attention.mma.64x32s2", 5, 40, [(50, 1), (33, 17), (70, 130)]),
    ],
)
def test_pages(gpu, tactic, page, window, sequences):
    feeds, whole = paged_step(page, sequences, np.float16)
    for row, (old, _) in enumerate(sequences if window else []):
        unseen = np.arange(old + 1 - window)
        feeds["past_v"][feeds["table"][row, unseen // page], unseen % page] = np.nan
    y = run_with(tactic, paged(page, window, "float16"), gpu, feeds)["y"]
    expected = np.concatenate([attend(*parts, window) for parts in whole if len(parts[0])])
    assert relative_error(y, expected) < BOUNDS[np.float16]


def test_a_block_that_takes_more_pages_than_it_looks_up_at_once(gpu):
    page, pages = 32, 40_000  # over 32 units of 128 keys for each of 264 blocks
    model = make_model(
        f"""g (float16[T,16] q, float16[T,16] k, float16[T,16] v, float16[N,{page},1,16] past_k,
               float16[N,{page},1,16] past_v, int32[S] starts, int32[R] lengths, int32[R,W] table)
               => (y, present_k, present_v) {{
            y, present_k, present_v = com.microsoft.PagedAttention<num_heads=1, kv_num_heads=1>
                (q, k, v, past_k, past_v, starts, lengths, table)
        }}""",
        domains=MICROSOFT,
    )
    table = np.random.default_rng(0).permutation(pages).astype(np.int32)
    k, v = (random(pages, page, 1, 16, dtype=np.float16, seed=seed) for seed in (1, 2))
    feeds = {"q": random(1, 16, dtype=np.float16), "k": k[table[-1], -1], "v": v[table[-1], -1]}
    feeds |= {"past_k": k, "past_v": v, "starts": ints(0, 1), "lengths": ints(page * pages - 1), "table": table[None]}
    expected = attend(feeds["q"][None], k.reshape(-1, 1, 16), v.reshape(-1, 1, 16))
    assert relative_error(run_with("decode.grouped", model, gpu, feeds)["y"], expected) < BOUNDS[np.float16]


@pytest.mark.parametrize(
    ("tactic", "tokens"), [("decode.grouped", 2), ("attention.pipelined*", 40), ("attention.mma*", 40)]
)
def test_sinks_a_cap_and_a_bias(gpu, tactic, tokens):
    model = make_model(
        """g (float16[B,S,64] q, float16[B,S,32] k, float16[B,S,32] v, float16[B,2,P,16] past_k,
              float16[B,2,P,16] past_v, int32[B] lasts, int32 total, float16[B,4,S,T] bias)
              => (y, present_k, present_v) {
            y, present_k, present_v = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, softcap=3.0>
                (q, k, v, past_k, past_v, lasts, total, "", "", "", bias, sinks)
        }""",
        domains=MICROSOFT,
        sinks=np.array([-3, 0, 4, 9], np.float16),
    )
    shapes = {"q": (2, tokens, 64), "k": (2, tokens, 32), "v": (2, tokens, 32), "bias": (2, 4, tokens, 171)}
    shapes |= {"past_k": (2, 2, 171, 16), "past_v": (2, 2, 171, 16)}
    feeds = {name: random(*shape, dtype=np.float16, seed=i) for i, (name, shape) in enumerate(shapes.items())}
    feeds |= {"lasts": ints(170, 50), "total": np.array(171, np.int32)}
    expected = open_session(model).run(None, feeds)[0]
    assert relative_error(run_with(tactic, model, gpu, feeds)["y"], expected) < BOUNDS[np.float16]


@pytest.mark.parametrize("norms", [False, True])
def test_a_decoding_step_norms_rotates_and_appends_in_one_launch(gpu, norms):
    gains = {"qn": random(WIDTH, seed=5), "kn": random(WIDTH, seed=6)} if norms else {}
    more = ', cos, sin, "", "", "", "", "", qn, kn' if norms else ", cos, sin"
    model = group_query(more=more, initializers=TABLES | gains, do_rotary=1)
    for fresh in model.graph.input[1:3]:
        fresh.type.tensor_type.shape.dim[1].dim_param = "S"
    session, cpu = open_session(model, gpu, prefer_tactics="decode.grouped.fused"), open_session(model)
    assert f"absorbs {4 if norms else 2} before it" in session.explain()
    feeds = step((130, 3, 65), 2, 140)
    assert_close(
        list(run_in_place(session, gpu, feeds, CACHES).values()), list(run_in_place(cpu, "cpu", feeds, CACHES).values())
    )
    assert_close(session.run(None, feeds)[0], cpu.run(None, feeds)[0])
