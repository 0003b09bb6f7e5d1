"""The GPU's kernels for attention over a cache: true lengths, grouped heads, windows, sinks and pages."""

import numpy as np
import pytest
from support import make_model, open_session, random, relative_error
from test_kv_cache import CACHES, MICROSOFT, attend, ints, paged, paged_step, run_in_place

BOUNDS = {np.float16: 2e-3, np.float32: 1e-5}
NAMES = {np.float16: "float16", np.float32: "float"}


def open_with(tactic, model, device, dtype):
    session = open_session(model, device, precision="fp16" if dtype == np.float16 else "fp32", prefer_tactics=tactic)
    if "pipelined" in tactic and "sm_90a" not in session.explain():
        pytest.skip("needs sm_90a")
    return session


def assert_ran(session, feeds, tactic):
    assert any(str(step["tactic"]).startswith(tactic.rstrip("*")) for step in session.profile(feeds)["steps"])


@pytest.mark.parametrize(
    ("tactic", "dtype", "heads", "width", "window", "tokens", "lengths"),
    [
        ("decode.grouped.2", np.float16, (8, 2), 64, None, 1, (1, 1500, 129, 40)),
        ("decode.grouped.2", np.float16, (3, 1), 128, 70, 7, (7, 300)),
        ("decode.grouped.2", np.float32, (20, 1), 24, None, 2, (200, 3)),
        ("decode.grouped.1", np.float16, (2, 2), 256, None, 1, (150,)),
        ("decode.grouped.2", np.float16, (1, 1), 16, None, 1, (*range(1, 131), *[290] * 50)),
        ("attention.pipelined.128x128.turns", np.float16, (2, 1), 64, 100, 150, (150, 420)),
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
    session = open_with(tactic, model, gpu, dtype)
    y = run_in_place(session, gpu, feeds, CACHES)["y"]
    for row, end in enumerate(lengths):
        assert relative_error(y[row], attend(q[row], whole[0][row, :end], whole[1][row, :end], window)) < BOUNDS[dtype]
    assert_ran(session, feeds, tactic)


@pytest.mark.parametrize(
    ("tactic", "page", "window", "sequences"),
    [
        ("decode.grouped.2", 5, None, [(200, 1), (0, 37), (5, 0), (16, 1), (130, 9)]),
        ("attention.pipelined.128x128.turns", 64, None, [(200, 1), (3, 8), (0, 9), (5, 0), (70, 150)]),
        ("attention.pipelined.128x128.turns", 16, 3, [(200, 1), (33, 10), (70, 150)]),
        ("attention.pipelined.128x128.turns", 16, None, [(row % 20, 1) for row in range(140)]),
    ],
)
def test_pages(gpu, tactic, page, window, sequences):
    feeds, whole = paged_step(page, sequences, np.float16)
    for row, (old, _) in enumerate(sequences if window else []):
        unseen = np.arange(old + 1 - window)
        feeds["past_v"][feeds["table"][row, unseen // page], unseen % page] = np.nan
    session = open_with(tactic, paged(page, window, "float16"), gpu, np.float16)
    expected = np.concatenate([attend(*parts, window) for parts in whole if len(parts[0])])
    assert relative_error(run_in_place(session, gpu, feeds, CACHES)["y"], expected) < BOUNDS[np.float16]
    assert_ran(session, feeds, tactic)


@pytest.mark.parametrize(
    ("tactic", "tokens"), [("decode.grouped.2", 2), ("attention.pipelined*", 40), ("attention.mma*", 40)]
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
    session = open_with(tactic, model, gpu, np.float16)
    assert relative_error(session.run(None, feeds)[0], open_session(model).run(None, feeds)[0]) < BOUNDS[np.float16]
    assert_ran(session, feeds, tactic)
