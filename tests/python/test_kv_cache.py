"""Caches that are updated in place, and attention over their filled part or their pages."""

import numpy as np
import pytest
from graphs import labels_of
from onnx import helper
from support import assert_close, make_model, open_session, random, reference

import precast

HEADS, SHARED, WIDTH = 4, 2, 16
MICROSOFT = {"com.microsoft": 1}
ANGLES = np.arange(256)[:, None] * 100.0 ** -np.linspace(0, 1, WIDTH // 2)
TABLES = {"cos": np.cos(ANGLES).astype(np.float32), "sin": np.sin(ANGLES).astype(np.float32)}


def ints(*values):
    return np.array(values, np.int32)


def run_in_place(session, device, feeds, pairs):
    """Binds each output of `pairs` onto its input. Gives all outputs by name."""
    binding = session.io_binding()
    values = {name: precast.OrtValue.ortvalue_from_numpy(np.array(x), device, 0) for name, x in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    names = [output.name for output in session.get_outputs()]
    for name in names:
        if name in pairs:
            binding.bind_ortvalue_output(name, values[pairs[name]])
        else:
            binding.bind_output(name)
    try:
        session.run_with_iobinding(binding)
    except precast.Error as error:
        error.inputs = {name: value.numpy() for name, value in values.items()}
        raise
    return dict(zip(names, binding.copy_outputs_to_cpu(), strict=True))


def rotated(x, positions):
    """x is [tokens, heads, width]."""
    cos, sin = (TABLES[name][positions][:, None] for name in ("cos", "sin"))
    a, b = np.split(x, 2, -1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def attend(q, keys, values, window=None):
    """The queries are the last positions. All are [tokens, heads, width]."""
    keys, values = (np.repeat(x, q.shape[1] // x.shape[1], 1).astype(np.float64) for x in (keys, values))
    distance = np.arange(len(keys) - len(q), len(keys))[:, None] - np.arange(len(keys))
    scores = np.einsum("qhf,khf->hqk", q, keys) / np.sqrt(q.shape[-1])
    weights = np.exp(np.where((distance >= 0) & (distance < (window or np.inf)), scores, -np.inf))
    return np.einsum("hqk,khc->qhc", weights / weights.sum(-1, keepdims=True), values).reshape(len(q), -1)


# ---- GroupQueryAttention ----

CACHES = {"present_k": "past_k", "present_v": "past_v"}


def group_query(more_inputs="", more="", initializers=None, **attributes):
    model = make_model(
        f"""g (float[B,S,64] q, float[B,N,32] k, float[B,N,32] v, float[B,2,P,16] past_k, float[B,2,P,16] past_v,
               int32[B] lasts, int32 total{more_inputs}) => (y, present_k, present_v) {{
            y, present_k, present_v = com.microsoft.GroupQueryAttention(q, k, v, past_k, past_v, lasts, total{more})
        }}""",
        domains=MICROSOFT,
        **(initializers or {}),
    )
    attributes |= {"num_heads": HEADS, "kv_num_heads": SHARED}
    model.graph.node[0].attribute.extend(helper.make_attribute(*item) for item in attributes.items())
    return model


def step(lengths, tokens, room, new=None):
    batch, new = len(lengths), tokens if new is None else new
    return {
        "q": random(batch, tokens, 64),
        "k": random(batch, new, 32, seed=1),
        "v": random(batch, new, 32, seed=2),
        "past_k": random(batch, SHARED, room, WIDTH, seed=3),
        "past_v": random(batch, SHARED, room, WIDTH, seed=4),
        "lasts": ints(*lengths) - 1,
        "total": np.array(max(lengths), np.int32),
    }


@pytest.mark.parametrize(("lengths", "tokens"), [((3, 70, 18), 1), ((40,), 21)])
def test_a_bound_cache_gains_its_new_rows_and_keeps_its_spare_room(place, lengths, tokens):
    model, feeds = group_query(more=", cos, sin", initializers=TABLES, do_rotary=1), step(lengths, tokens, 96)
    y, *expected = reference(model, feeds)
    for name, cache in zip(CACHES.values(), expected, strict=True):
        for row, length in enumerate(lengths):
            feeds[name][row, :, length - tokens :] = np.nan
            cache[row, :, length:] = np.nan
    session = open_session(model, place)
    assert_close(list(run_in_place(session, place, feeds, CACHES).values()), [y, *expected])
    assert_close(session.run(None, feeds), [y, *map(np.nan_to_num, expected)])


def test_one_cache_bound_in_place_and_the_other_apart(place):
    model, feeds = group_query(), step((5, 9), 1, 12)
    outputs = run_in_place(open_session(model, place), place, feeds, {"present_k": "past_k"})
    assert_close(list(outputs.values()), reference(model, feeds))


def test_a_length_out_of_range_leaves_a_bound_cache_alone(place):
    feeds = step((5, 9), 1, 12) | {"lasts": ints(11, -3)}
    with pytest.raises(precast.OutOfRange, match="y_node") as failure:
        run_in_place(open_session(group_query(), place), place, feeds, CACHES)
    assert_close(failure.value.inputs["past_k"], feeds["past_k"])


def test_a_first_prompt_counts_on_from_its_first_position(device):
    model = group_query(", int64[B,S] ids", ", cos, sin, ids", TABLES, do_rotary=1)
    session = open_session(model, device)
    for feeds in (
        step((3, 3), 3, 0) | {"ids": np.array([[7, 1, 50], [2, 2, 2]])},
        step((4, 6), 1, 8) | {"ids": np.array([[9], [30]])},
    ):
        assert_close(session.run(None, feeds), reference(model, feeds))


def test_a_layer_with_no_keys_of_its_own_reads_a_shared_cache(device):
    feeds = step((7,), 2, 7, new=0)
    y, keys, _ = open_session(group_query(), device).run(None, feeds)
    past = [feeds[name][0].transpose(1, 0, 2) for name in CACHES.values()]
    np.testing.assert_allclose(y[0], attend(feeds["q"].reshape(2, HEADS, WIDTH), *past), atol=1e-5)
    assert_close(keys, feeds["past_k"])


def test_queries_and_keys_are_normed_before_they_are_rotated(device):
    gains = {"qn": random(WIDTH, seed=5), "kn": random(WIDTH, seed=6)}
    model = group_query(more=', cos, sin, "", "", "", "", "", qn, kn', initializers=TABLES | gains, do_rotary=1)
    feeds = step((5,), 5, 0)
    q, k, v = (feeds[name].reshape(5, -1, WIDTH) for name in "qkv")
    q, k = (
        x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * g for x, g in zip((q, k), gains.values(), strict=True)
    )
    y = open_session(model, device).run(None, feeds)[0]
    np.testing.assert_allclose(y[0], attend(rotated(q, np.arange(5)), rotated(k, np.arange(5)), v), atol=2e-5)


@pytest.mark.parametrize("room", [4, 6])
def test_a_cache_of_the_windows_size(device, room):
    session = open_session(group_query(local_window_size=4, sliding_window_cache=1), device)
    q, k, v = random(20, HEADS, WIDTH), random(20, SHARED, WIDTH, seed=1), random(20, SHARED, WIDTH, seed=2)
    feeds, start = step((1,), 1, room), 0
    for end in 3, 4, 5, 6, 7, 16, 17, 20:
        feeds |= {name: x[start:end].reshape(1, end - start, -1) for name, x in zip("qkv", (q, k, v), strict=True)}
        feeds |= {"lasts": ints(end - 1), "total": np.array(end, np.int32)}
        y, feeds["past_k"], feeds["past_v"] = session.run(None, feeds)
        np.testing.assert_allclose(y[0], attend(q[start:end], k[:end], v[:end], window=4), atol=1e-5)
        held = end if end <= room else end - (room - 3) * -((room - end) // (room - 3))
        assert_close(feeds["past_k"][0, :, :held], k[end - held : end].transpose(1, 0, 2))
        start = end


def test_padded_chunks_append_only_their_own_tokens(device):
    model = group_query(", int32[B] counts", ', "", "", "", "", "", "", "", "", "", counts')
    feeds = step((9, 4), 3, 16) | {"counts": ints(3, 1)}
    y, keys, _ = open_session(model, device).run(None, feeds)
    for row, (end, count) in enumerate([(9, 3), (4, 1)]):
        q, k, v = (feeds[name][row, :count].reshape(count, -1, WIDTH) for name in "qkv")
        k, v = (
            np.concatenate([feeds[name][row, :, : end - count].transpose(1, 0, 2), x])
            for name, x in zip(CACHES.values(), (k, v), strict=True)
        )
        np.testing.assert_allclose(y[row, :count], attend(q, k, v), atol=1e-5)
        assert_close(keys[row, :, :end], k.transpose(1, 0, 2))
        assert not keys[row, :, end:].any()


# ---- Scatters ----


def test_attention_over_a_cache_that_tensor_scatter_writes(place):
    model = make_model(
        """g (float[B,4,S,16] q, float[B,2,S,16] k, float[B,2,S,16] v, float[B,2,P,16] past_k, float[B,2,P,16] past_v,
              int64[B] starts, int64[B] lengths) => (y, present_k, present_v) {
            present_k = TensorScatter(past_k, k, starts)
            present_v = TensorScatter(past_v, v, starts)
            y = Attention<is_causal=1>(q, present_k, present_v, "", "", "", lengths)
        }""",
        24,
    )
    feeds = {"q": random(2, 4, 2, 16), "k": random(2, 2, 2, 16), "v": random(2, 2, 2, 16, seed=1)}
    feeds |= {"starts": np.array([70, 3]), "lengths": np.array([72, 5])}
    feeds |= {name: random(2, 2, 200, 16, seed=len(name) + i) for i, name in enumerate(CACHES.values())}
    session = open_session(model, place)
    outputs = run_in_place(session, place, feeds, CACHES)
    for row, start in enumerate(feeds["starts"]):
        for (present, past), fresh in zip(CACHES.items(), "kv", strict=True):
            feeds[past][row, :, start : start + 2] = feeds[fresh][row]
            assert_close(outputs[present][row], feeds[past][row])
        k, v = (feeds[name][row, :, : start + 2].transpose(1, 0, 2) for name in CACHES.values())
        y = outputs["y"][row].transpose(1, 0, 2).reshape(2, -1)
        np.testing.assert_allclose(y, attend(feeds["q"][row].transpose(1, 0, 2), k, v), atol=1e-5)


def static_cache(tokens, mask_type, layers=2, room=300):
    """As transformers has it: an index_copy into each cache, and a mask over all their room."""
    caches = {f"next_{part}{i}": f"past_{part}{i}" for i in range(layers) for part in "kv"}
    inputs = ", ".join(f"float[B,2,{room},16] {name}" for name in caches.values())
    nodes = "".join(
        f"""next_k{i} = ScatterElements<axis=2>(past_k{i}, places, k)
            next_v{i} = ScatterElements<axis=2>(past_v{i}, places, v)
            y{i + 1} = Attention(y{i}, next_k{i}, next_v{i}, mask)"""
        for i in range(layers)
    )
    text = f"""g (float[B,4,{tokens},16] y0, float[B,2,{tokens},16] k, float[B,2,{tokens},16] v, int64[{tokens},1] at,
                  {mask_type}[B,1,{tokens},{room}] mask, {inputs}) => (y{layers}, {", ".join(caches)}) {{
        shape = Shape(k) places = Expand(at, shape) {nodes}
    }}"""
    feeds = {"y0": random(2, 4, tokens, 16), "k": random(2, 2, tokens, 16), "v": random(2, 2, tokens, 16, seed=1)}
    feeds |= {name: random(2, 2, room, 16, seed=i) for i, name in enumerate(caches.values())}
    return make_model(text, 23), feeds | {"at": 40 + np.arange(tokens)[:, None]}, caches


@pytest.mark.parametrize("hidden", [False, -np.inf, np.finfo(np.float32).min])
@pytest.mark.parametrize("tokens", [1, 3])
def test_attention_ends_where_a_mask_says_that_a_static_cache_does(place, tokens, hidden):
    model, feeds, caches = static_cache(tokens, "bool" if hidden is False else "float")
    seen = (np.arange(300) <= feeds["at"]) & (np.arange(300) >= np.array([0, 9])[:, None, None, None])
    feeds["mask"] = seen if hidden is False else np.where(seen, np.float32(0), np.float32(hidden))
    expected = reference(model, feeds)[0]
    for name in caches.values():
        feeds[name][:, :, 40 + tokens :] = np.nan  # which shows if it is read
    session = open_session(model, place)
    assert_close(run_in_place(session, place, feeds, caches)["y2"], expected)
    if tokens == 1:
        assert [labels_of(session).count(label) for label in ("reduce", "scatter", "attention")] == [1, 2, 2]


@pytest.mark.parametrize("hidden", [-np.inf, -1e31, -1e4])
def test_a_row_that_its_mask_hides_wholly_is_as_without_that_end(device, hidden):
    model, feeds, _ = static_cache(3, "float", layers=1)
    feeds["mask"] = np.where(np.arange(300) <= feeds["at"], 0, np.full((2, 1, 1, 1), hidden)).astype(np.float32)
    feeds["mask"][0, 0, 1] = feeds["mask"][1] = hidden
    found, expected = (open_session(model, device, disable_passes=off).run(None, feeds) for off in ("", "filled"))
    assert_close(found, expected, atol=1e-3 if hidden == -1e4 else 1e-5)


def test_a_scatter_of_rows_in_place_lets_the_last_write_win(place):
    model = "g (float[P,32] cache, int64[N,1] at, float[N,32] rows) => (next) { next = ScatterND(cache, at, rows) }"
    feeds = {"cache": random(9, 32), "at": np.array([[4], [-1], [4], [0]]), "rows": random(4, 32)}
    expected = feeds["cache"].copy()
    expected[[8, 4, 0]] = feeds["rows"][1:]
    session = open_session(model, place)
    assert_close(run_in_place(session, place, feeds, {"next": "cache"})["next"], expected)
    assert_close(session.run(None, feeds)[0], expected)


def test_an_input_that_is_read_again_keeps_its_old_values(place):
    model = make_model(
        """g (float[B,P,32] cache, float[B,1,32] rows, int64[B] at) => (next, sum) {
            next = TensorScatter(cache, rows, at)
            sum = Add(next, cache)
        }""",
        24,
    )
    feeds = {"cache": random(1, 6, 32), "rows": random(1, 1, 32), "at": np.array([2])}
    outputs = run_in_place(open_session(model, place), place, feeds, {"next": "cache"})
    assert_close(outputs["sum"], outputs["next"] + feeds["cache"])
    assert_close(outputs["next"][0, 2], feeds["rows"][0, 0])


# ---- Pages ----


def paged(page, window, real="float"):
    model = make_model(
        f"""g ({real}[T,64] q, {real}[T,32] k, {real}[T,32] v, {real}[N,{page},2,16] past_k,
               {real}[N,{page},2,16] past_v, int32[C] starts, int32[B] lengths, int32[B,W] table)
               => (y, present_k, present_v) {{
            y, present_k, present_v = com.microsoft.PagedAttention
                <num_heads=4, kv_num_heads=2, do_rotary=1, local_window_size={window or -1}>
                (q, k, v, past_k, past_v, starts, lengths, table, cos, sin)
        }}""",
        domains=MICROSOFT,
        **TABLES,
    )
    return model


def paged_step(page, sequences, dtype=np.float32):
    """`sequences` are pairs of cached and new tokens. Gives the feeds, and each sequence's q, k and v."""
    width = -(-max(map(sum, sequences)) // page)
    table = np.random.default_rng(0).permutation(len(sequences) * width).reshape(-1, width).astype(np.int32)
    feeds = {name: np.full((table.size, page, SHARED, WIDTH), np.nan, dtype) for name in CACHES.values()}
    whole, fresh = [], []
    for row, (old, new) in enumerate(sequences):
        q, k, v = (random(old + new, n, WIDTH, seed=3 * row + i, dtype=dtype) for i, n in enumerate((4, 2, 2)))
        fresh.append([x[old:].reshape(new, x.shape[1] * WIDTH) for x in (q, k, v)])
        q, k = (rotated(x, np.arange(old + new)) for x in (q, k))
        at = table[row, np.arange(old) // page], np.arange(old) % page
        feeds["past_k"][at], feeds["past_v"][at] = k[:old], v[:old]
        table[row, -(-(old + new) // page) :] = -1
        whole.append((q[old:], k, v))
    feeds |= {name: np.concatenate(parts) for name, parts in zip("qkv", zip(*fresh, strict=True), strict=True)}
    feeds |= {"starts": ints(0, *np.cumsum([new for _, new in sequences])), "table": table}
    return feeds | {"lengths": ints(*[old for old, _ in sequences])}, whole


@pytest.mark.parametrize(("page", "window"), [(16, None), (64, 24)])
def test_one_step_over_pages_serves_prompts_and_decoding_sequences(place, page, window):
    feeds, whole = paged_step(page, [(70, 1), (0, 37), (5, 0), (16, 1), (30, 50)])
    outputs = run_in_place(open_session(paged(page, window), place), place, feeds, CACHES)
    expected = np.concatenate([attend(*parts, window) for parts in whole if len(parts[0])])
    np.testing.assert_allclose(outputs["y"], expected, atol=2e-5)
    assert np.isfinite(outputs["present_k"]).sum() == 210 * SHARED * WIDTH


@pytest.mark.parametrize("change", [{"table": ints([-1, 0], [1, 2])}, {"lengths": ints(32, 3)}])
def test_a_page_that_is_missing_is_an_error(device, change):
    feeds, _ = paged_step(16, [(20, 1), (3, 1)])
    with pytest.raises(precast.OutOfRange, match="y_node"):
        open_session(paged(16, None), device).run(None, feeds | change)
