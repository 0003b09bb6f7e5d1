"""torch.compile with Precast as its backend, against eager PyTorch."""

import copy
import gc
import json
import re
import time
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, command, open_session, python
from torch import nn

import precast
from precast.torch_backend import compile_graph, live_sessions

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(params=["cpu", "cuda"])
def place(request, monkeypatch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    monkeypatch.setenv("PRECAST_TACTICS", "own")  # NVIDIA's libraries take seconds to load
    return request.param


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch._dynamo.reset()
    with torch.no_grad():
        yield


@pytest.fixture
def engines():
    """A function that gives the engines that the test has made and that are still in use."""
    earlier = live_sessions()
    return lambda: [session for session in live_sessions() if session not in earlier]


def compiled(model, dynamic=True, **options):
    return torch.compile(model, backend=compile_graph, dynamic=dynamic, options=options or None)


def check(function, fast, *requests, tolerance=1e-4):
    for request in requests:
        actual, expected = fast(*request), function(*request)
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_stride=True)


def test_the_regions_of_a_model_record_their_ranges_in_one_file(place, tmp_path):
    def model(x, w):
        y = (x @ w).sum(0)
        torch._dynamo.graph_break()
        return y @ w

    path = tmp_path / "ranges.json"
    fast = compiled(model, record_ranges=path)
    for n in (2, 5):
        fast(torch.randn(n, 300, 128, device=place), torch.randn(128, 128, device=place))
    deadline, text = time.monotonic() + 30, ""
    while not all(f":{shape}" in text for shape in ("2x300x128", "5x300x128", "300x128")):
        assert time.monotonic() < deadline, text
        time.sleep(0.5)  # a live engine writes about once a second
        text = command("ranges", "convert", path, "--to", "trtexec").stdout if path.exists() else ""


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(50, 64), nn.LayerNorm(64)
        self.qkv, self.out = nn.Linear(64, 192), nn.Linear(64, 64)

    def forward(self, ids):
        x = self.embed(ids)
        q, k, v = (t.unflatten(2, (2, 32)).transpose(1, 2) for t in self.qkv(self.norm(x)).chunk(3, -1))
        mixed = F.scaled_dot_product_attention(q, k, v, (ids >= ids[:, :1])[:, None, None])
        return x + F.gelu(self.out(mixed.transpose(1, 2).flatten(2)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 1e-2)])
def test_one_engine_serves_every_shape(place, engines, dtype, tolerance):
    model = Block().to(place, dtype)
    fast = compiled(model)
    check(
        model,
        fast,
        *[[torch.randint(50, size, device=place)] for size in [(3, 7), (2, 19), (5, 4)]],
        tolerance=tolerance,
    )
    (engine,) = engines()
    assert engine.stats()["weight_bytes"] == 0
    assert "attention" in engine.explain()
    assert not torch._dynamo.config.specialize_float


def test_a_float_argument_may_change(place, engines):
    def model(x, temperature):
        return (x * temperature).softmax(1)

    check(model, compiled(model), *[(torch.randn(3, 5, device=place), value) for value in (0.3, 0.7, 2.5)])
    assert len(engines()) == 1


def test_convolutions_take_and_give_channels_last(place, engines, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    layers = [nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU6(), nn.MaxPool2d(2, ceil_mode=True)]
    layers += [nn.ConvTranspose2d(8, 4, 3, 2, groups=2), nn.GroupNorm(2, 4), nn.SiLU(), nn.AvgPool2d(3, 1, 1)]
    model = nn.Sequential(*layers).eval().to(place, memory_format=torch.channels_last)
    model[1].running_var.uniform_(0.5, 2)
    images = [torch.randn(n, side, side + 3, 3, device=place).permute(0, 3, 1, 2) for n, side in [(2, 17), (4, 25)]]
    fast, reference = compiled(model), copy.deepcopy(model).cpu()
    for image in images:
        torch.testing.assert_close(fast(image).cpu(), reference(image.cpu()), rtol=1e-4, atol=1e-4)
    assert len(engines()) == 1


def many_operators(x, ids, count):
    rows, padded = torch.arange(x.shape[0], device=x.device), F.pad(x, (1, 8 - x.shape[1] % 8), value=2.0)
    edited = x.clone()
    edited[:, 1:3] = x[:, :2] * 3
    return [
        torch.add(x, ids, alpha=2) / count - x.abs().rsqrt().clamp(max=3) ** 2,
        torch.where((ids > 2) & ~(x <= 0.5) | (ids != 4), x.tanh(), -1.0),
        ids.div(-3, rounding_mode="floor") + ids % 3 + (ids ^ 5),
        torch.cat([x.flip(1), padded[:, : x.shape[1] : 2], x.repeat(1, 2)], 1).cumsum(1),
        x[rows[:, None], ids] + x.gather(1, ids) + x.index_select(1, ids[0]) + x[:, -1:],
        x[None].expand(2, -1, -1)[:, rows, ids[:, 0]] * 2,
        x.var(1) + x.mean(1) + x.amax(1) + x.sum() + (x > 1).any(1) + x.argmin(1),
        *x.topk(2, dim=1),
        *x.max(0),
        x.log_softmax(0) + x.tril().softmax(1) + torch.full_like(x, count),
        F.leaky_relu(x @ x.T, 0.3).to(torch.float64),
        edited,
    ]


def test_operators_agree_and_none_is_left_to_pytorch(place, engines):
    def request(rows, columns, count):
        return torch.randn(rows, columns, device=place), torch.randint(5, (rows, columns), device=place), count

    fast = compiled(many_operators)
    check(many_operators, fast, request(4, 6, 11), request(7, 13, 5))
    (engine,) = engines()
    assert len(engine.get_outputs()) == 14
    assert len(engine.get_inputs()) == 3


def test_pytorch_runs_what_has_no_conversion(place, engines):
    layer = nn.Linear(6, 6).to(place)

    def model(x):
        first = layer(x).T
        ordered = first[:, ::2].sort(1).values
        return layer(ordered.T.reshape(-1, 3, 2).flatten(1)) + first.sum(), first[1:], x[:, :2]

    fast = compiled(model)
    check(model, fast, [torch.randn(10, 6, device=place)], [torch.randn(14, 6, device=place)])
    assert len(engines()) == 2
    x = torch.randn(10, 6, device=place)
    assert fast(x)[2].data_ptr() == x.data_ptr()


def test_a_graph_break_gives_eagers_answers(place, engines):
    first, second = nn.Linear(8, 8).to(place), nn.Linear(8, 4).to(place)

    def model(x):
        x = first(x).relu()
        if x.sum().item() > 100:
            x = x.sqrt()
        return second(x)

    fast = compiled(model)
    check(model, fast, [torch.randn(3, 8, device=place)], [100 * torch.randn(5, 8, device=place)])
    assert len(engines()) >= 2


def test_a_changed_input_or_buffer_is_changed_in_place(place):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            self.total += x.mul_(2).sum(0)
            return self.total * 1

    model = Counter().to(place)
    fast, x = compiled(model), torch.ones(3, 4, device=place)
    assert [fast(x)[0].item() for _ in range(3)] == [6, 18, 42]
    assert x.unique().tolist() == [8]


def test_weights_are_read_at_each_call(place, engines):
    def apply(model, x):
        return model(x).relu()

    def build():
        return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).eval().to(place)

    one, x, fast = build(), torch.randn(3, 8, device=place), compiled(apply)
    check(apply, fast, (one, x))
    one[0].weight.data += 1  # as a LoRA merge does, unseen by PyTorch's count of edits
    check(apply, fast, (one, x))
    one[1].running_var.data *= 9
    check(apply, fast, (one, x))
    one[0].bias.data = torch.full((8,), 5.0, device=place)
    check(apply, fast, (one, x), (build(), x), (one, x))
    assert len(engines()) == 1


@pytest.mark.parametrize("how", ["option", "config"])
def test_freezing_builds_the_weights_in(place, engines, how):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).eval().to(place), torch.randn(3, 8, device=place)
    with torch._inductor.config.patch(freezing=how == "config"):
        check(model, compiled(model, **({"freezing": True} if how == "option" else {})), [x])
    (engine,) = engines()
    assert len(engine.get_inputs()) == 1


def test_frozen_engines_follow_the_weights(place, engines):
    def apply(layer, x):
        return layer(x).relu()

    one, other, x = nn.Linear(8, 8).to(place), nn.Linear(8, 8).to(place), torch.randn(3, 8, device=place)
    fast = compiled(apply, freezing=True)
    check(apply, fast, (one, x), (other, x), (one, x))
    assert len(engines()) == 2
    del other
    gc.collect()
    assert len(engines()) == 1

    for _ in range(2):
        one.bias.add_(1)
        check(apply, fast, (one, x))
    (settled,) = engines()
    one.bias.add_(1)
    check(apply, fast, (one, x))
    assert engines() == [settled]


@pytest.mark.parametrize(("fused", "freezing"), [(True, False), (False, True), (True, True)])
def test_evaluation_between_epochs_sees_what_training_changed(place, fused, freezing):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).to(place)
    optimizer, fast = torch.optim.AdamW(model.parameters(), 0.1, fused=fused), compiled(model, freezing=freezing)
    x = torch.randn(6, 3, device=place)
    for _ in range(5):
        torch.testing.assert_close(fast.eval()(x), model(x), rtol=1e-4, atol=1e-4)
        with torch.enable_grad():
            model.train()(x + 1).exp().mean().backward()
        optimizer.step()


def test_narrow_integers_wrap_and_round_as_in_pytorch(place, engines):
    def model(x):
        signed = x.to(torch.int8)
        return signed // 100, signed // -3, x // 7, x > -1, x == -6, x < 300, (x > 3) > (x < 200), x.int() == 2**32 + 3

    x = torch.tensor([250, 3, 0, 128, 200, 100], dtype=torch.uint8)
    torch.testing.assert_close(compiled(model)(x.to(place)), model(x), check_device=False)
    assert len(engines()) == 1


BAD_VALUES = {
    "embedding": lambda x, i: F.embedding(i, x),
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "index_select": lambda x, i: x.index_select(0, i),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2]),
    "scatter": lambda x, i: x.scatter(0, i[:, None], 1.0),
}


@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_bad_index_is_eagers_error_by_the_next_call(place, name):
    function, x = BAD_VALUES[name], torch.randn(5, 3, device=place)
    fast, good = compiled(function), torch.tensor([4, 0], device=place)
    for index in -1, 5:
        bad = torch.tensor([1, index], device=place)
        check(function, fast, (x, good))
        with pytest.raises(IndexError, match="index out of range") as caught:
            if place == "cuda":
                torch.cuda._sleep(20_000_000)  # the next call starts before this one has run
            fast(x, bad)
            fast(x, good)
        assert isinstance(caught.value, RuntimeError)
    check(function, fast, (x, good), (x, good))


@pytest.mark.parametrize("function", [lambda x, y: x // y, lambda x, y: x % y], ids=["quotient", "remainder"])
@pytest.mark.parametrize("following", [[3, 1], [3]], ids=["the_same_graph", "another_graph"])
def test_an_integer_divided_by_zero_is_eagers_error(place, function, following):
    fast, x, y = compiled(function), torch.tensor([5, 7], device=place), torch.tensor([2, 0], device=place)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fast(x, y)
        fast(x, torch.tensor(following, device=place))
    check(function, fast, (x, y + 1))


def test_float64_keeps_its_constants(place):
    def model(x):
        heads = x[None, None]
        results = [F.leaky_relu(x, 0.1), F.hardswish(x), F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.elu(x)]
        results += [F.hardsigmoid(x), x.clamp(-0.1, 0.3), x.var(1), x * 0.1 + 0.7, x.abs() ** 0.3, x.softmax(1)]
        results += [F.layer_norm(x / 999, [4]), F.group_norm(x / 999, 2), F.batch_norm(x, x[0], x[1].abs() / 1e6)]
        results += [torch.addmm(x, x, x, alpha=0.1, beta=0.3), F.avg_pool2d(heads, 3)]
        narrow = heads[..., :3].contiguous()
        return results + [F.scaled_dot_product_attention(*[narrow] * 3, scale=scale) for scale in (None, 0.1)]

    # PyTorch's own GPU kernels have some of these constants in float32.
    x = torch.randn(4, 4, dtype=torch.float64)
    results = compiled(model, dynamic=False)(x.to(place))
    torch.testing.assert_close(results, model(x), rtol=1e-12, atol=1e-12, check_device=False)


@pytest.mark.parametrize("place", ["cuda"], indirect=True)
def test_tf32_is_used_just_where_pytorch_allows_it(place, monkeypatch):
    def model(x, half):
        return x @ x.T, F.conv2d(x.view(1, 64, 8, 8), x.view(64, 64, 1, 1)), half * 2

    x = torch.randn(64, 64, device=place)
    exact, fast = model(x.double(), x)[:2], compiled(model, dynamic=False, disable_tactics="matvec*")
    for products, convolutions in (False, True), (False, False), (True, False):
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", products)
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", convolutions)
        errors = [((y - z).norm() / z.norm()).item() for y, z in zip(fast(x, x.half()), exact, strict=False)]
        assert [error > 1e-5 for error in errors] == [products, convolutions]


def test_scatters_agree(place, engines):
    def model(x, i, j):
        put, rows = torch.ops.aten.index_put, x[:, :2]
        return [
            x.index_copy(1, i, rows * 2),
            x.index_add(-2, i * 0, rows),
            put(x, [None, i - 5], x[0, 0]),
            put(x, [i, j], x[0, 0, 0]),
            put(x, [i, None, j], x[0, :, 0], True),
            put(x, [None, i[:, None], j], x[:, :2, :2] + 1),
            put(x, [None, torch.stack([i, j + 3])], x[0, 1]),
            x.scatter(2, i.expand(3, 2, 2), x),
            x.scatter_add(0, j.expand(2, 2, 2), x),
            x.scatter(1, i.view(1, 2, 1), 7.0),
        ]

    request = torch.randn(3, 5, 4, device=place), *torch.tensor([[2, 0], [0, 1]], device=place)
    check(model, compiled(model, dynamic=False), request)
    (engine,) = engines()
    assert len(engine.get_outputs()) == 10


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)
    return a - b


def read_after_the_write(a, b):
    ordered = (b + 1).sort().values
    total = a.T + ordered
    a.mul_(3)
    return total


def keep_a_result(a, b):
    y = b * 2
    a.copy_(y)
    return y


def write_a_part(a, b):
    a[:, 1].add_(b[0])
    b.index_copy_(0, torch.arange(2, device=a.device), a[1:])
    return a, b[0]


@pytest.mark.parametrize("function", [swap, read_after_the_write, keep_a_result, write_a_part])
@pytest.mark.parametrize("step", [1, 2], ids=["dense", "strided"])
def test_inputs_change_as_in_eager(place, function, step):
    outcomes = []
    for call in function, compiled(function, dynamic=False):
        torch.manual_seed(0)
        a, b = torch.randn(3, 3 * step, device=place)[:, ::step], torch.randn(3, 3, device=place)
        outcomes.append((call(a, b), call(a, b), a.add_(1), b))
    torch.testing.assert_close(*outcomes)


def test_a_cache_is_updated_where_it_lies(place, engines):
    def step(keys, values, length, row):
        at = length + torch.arange(1, device=place)
        length.add_(1)
        keys.index_copy_(2, at, row)
        values[:, :, at] = row * 2
        return keys[:, :, :3] + values[:, :, :3]

    keys, values = (torch.zeros(1, 2, 1 << 15, 32, device=place) for _ in range(2))
    fast, length = compiled(step, dynamic=False), torch.tensor(0, device=place)
    for value in 1.0, 2.0:
        seen = fast(keys, values, length, torch.full((1, 2, 1, 32), value, device=place))
    assert (seen[0, 1, :, 5].tolist(), length.item(), keys.sum().item()) == ([3, 6, 0], 2, 192)
    (engine,) = engines()
    assert engine.stats()["working_bytes"] < keys.nbytes


def test_a_decoder_with_a_static_cache_is_one_engine_for_each_graph(place, engines):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=2, **sizes)
    model = transformers.LlamaForCausalLM(config).eval().to(place)
    outcomes = []
    for forward in model.forward, compiled(model.forward, dynamic=False):
        cache = transformers.StaticCache(config, max_cache_len=16)
        cache.early_initialization(1, 1, 32, torch.float32, torch.device(place))
        steps = [torch.tensor([ids], device=place) for ids in ([5, 6, 7], [8], [9], [10])]
        logits = [forward(input_ids=ids, past_key_values=cache, use_cache=True).logits for ids in steps]
        outcomes.append((logits, cache.layers[1].keys, cache.layers[1].values))
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)
    assert len(engines()) == 2


def test_a_negated_view_and_a_mode_of_pytorchs_own_backend(place):
    x = torch.tensor([1 + 2j], device=place).conj().imag
    assert torch.compile(lambda x: x * 2 + 1, backend=compile_graph, mode="reduce-overhead")(x).item() == -3


@pytest.fixture
def conversions(cache_dir, monkeypatch):
    """A function that counts the graphs converted since its last call, and makes Dynamo forget its own."""
    spy = mock.Mock(wraps=precast.torch_backend.split_into_regions)
    monkeypatch.setattr(precast.torch_backend, "split_into_regions", lambda *arguments: spy(*arguments))

    def count():
        calls = spy.call_count
        spy.reset_mock()
        torch._dynamo.reset()
        return calls

    return count


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def test_a_later_compile_neither_converts_nor_builds_and_is_captured(place, engines, conversions, cache_dir, tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).to(place)
    compiled(model)(torch.randn(3, 8, device=place))
    earlier = engines()
    assert ([engine.stats()["builds"] for engine in earlier], conversions()) == ([1], 1)
    before, twin = contents(cache_dir), copy.deepcopy(model)
    with precast.capture(tmp_path / "capture"):
        check(model, compiled(twin, cache_mode="frozen"), *[[torch.randn(n, 8, device=place)] for n in (5, 2)])
    (engine,) = [engine for engine in engines() if engine not in earlier]
    assert (engine.stats()["builds"], engine.stats()["cache_hits"], conversions()) == (0, 1, 0)
    assert contents(cache_dir) == before
    assert any(b"torch.ops.aten.native_layer_norm" in data for data, _ in contents(tmp_path / "capture").values())


def test_a_frozen_cache_serves_another_process_without_a_conversion(cache_dir):
    code = """
        import sys, torch, precast.torch_backend as backend

        def model(x, w):
            y = (x @ w + torch.tensor([1.0, 2, 3, 4])).sort(0).values  # PyTorch sorts
            return (y @ w).relu(), y.shape[0] * 2

        if sys.argv[1] == "frozen":
            del backend.split_into_regions
        fast = torch.compile(model, backend=backend.compile_graph, dynamic=True, options={"cache_mode": sys.argv[1]})
        request = torch.randn(int(sys.argv[2]), 4), torch.randn(4, 4)
        torch.testing.assert_close(fast(*request), model(*request), rtol=1e-4, atol=1e-4)
    """
    python(code, "read-write", 6)
    python(code, "frozen", 9)


def test_other_weights_share_an_engine_unless_they_are_frozen(conversions):
    one, other, x = nn.Linear(8, 8), nn.Linear(8, 8), torch.randn(3, 8)
    for options in {}, {"freezing": True}:
        check(one, compiled(one, **options), [x])
        assert conversions() == 1
    for model, options in (other, {"freezing": True}), (one, {"precision": "fp16"}):
        with pytest.raises(precast.CacheMiss):
            compiled(model, cache_mode="frozen", **options)(x)
        assert conversions() == 0
    check(other, compiled(other, cache_mode="frozen"), [x])
    assert conversions() == 0


def test_another_graph_type_or_layout_is_converted_anew(conversions):
    x = torch.randn(3, 5)
    for scale, given in (2, x), (3, x), (2, x.double()), (2, x.T.contiguous().T):
        model = eval(f"lambda x: x * torch.tensor([{scale}]) + 1")
        check(model, compiled(model), [given])
        assert conversions() == 1


def test_a_users_operator_may_change_under_its_name(conversions):
    for function in torch.exp, torch.sin:
        with torch.library._scoped_library("mine", "DEF") as library:
            library.define("op(Tensor x) -> Tensor")
            library.impl("op", function, "CompositeImplicitAutograd")
            check(function, compiled(lambda x: torch.ops.mine.op(x)), [torch.randn(3)])
            assert conversions() == 1


@pytest.mark.parametrize("bounded", [False, True])
def test_a_conversion_serves_only_the_sizes_that_it_holds_for(conversions, bounded):
    def model(x):
        return x[:8].flip(0) * 2

    short = torch.randn(5, 3)
    if bounded:
        torch._dynamo.mark_dynamic(short, 0, min=2, max=7)
    check(model, compiled(model), [short])
    assert conversions() == 1
    check(model, compiled(model), [torch.randn(6, 3)], [torch.randn(12, 3)])


def test_a_conversion_that_is_damaged_or_open_to_all_is_not_used(conversions, cache_dir):
    def convert(**options):
        check(torch.exp, compiled(lambda x: x.exp(), **options), [torch.randn(3)])
        return conversions()

    assert (convert(cache_mode="off"), cache_dir.exists()) == (1, False)
    assert convert() == 1
    (entry,) = cache_dir.rglob("*.graph")
    entry.chmod(0o666)
    assert convert(cache_mode="frozen") == 1
    entry.chmod(0o644)
    assert convert(cache_mode="frozen") == 0
    entry.write_bytes(entry.read_bytes().replace(b"Exp", b"Abs"))
    assert convert(cache_mode="frozen") == 1


def test_the_cache_commands_list_verify_and_prune_conversions(conversions, cache_dir):
    def report(*words, status=0):
        return json.loads(command("cache", *words, "--json", status=status).stdout)

    for function in torch.exp, torch.sin:
        compiled(function)(torch.randn(3))
    good, bad = sorted(cache_dir.rglob("*.graph"))
    listed = report("list")
    assert listed["torch_graphs"] == {"count": 2, "bytes": good.stat().st_size + bad.stat().st_size}
    assert listed["bytes"] == sum(len(data) for data, _ in contents(cache_dir).values())
    assert report("verify")["torch_graphs"] == 2
    bad.write_bytes(bad.read_bytes()[:-1])
    assert [problem["path"] for problem in report("verify", status=1)["problems"]] == [str(bad)]
    report("verify", "--repair")
    assert list(cache_dir.rglob("*.graph")) == [good]
    report("prune", "--cache-limit=1")
    assert not good.exists()


def test_tensors_are_used_where_they_lie(place):
    model, x = nn.Linear(8, 8).to(place), torch.randn(8, 3, device=place).T
    with mock.patch.object(precast._native, "from_pointer", side_effect=precast._native.from_pointer) as handed:
        y = compiled(model)(x)
    tensors = x, y, model.weight, model.bias
    assert {call.args[2:] for call in handed.call_args_list} == {(t.data_ptr(), t.get_device()) for t in tensors}
    torch.testing.assert_close(y, model(x))


@pytest.mark.parametrize("place", ["cuda"], indirect=True)
def test_it_enqueues_on_the_current_stream(place, engines):
    model, x = nn.Linear(8, 8).to(place), torch.zeros(3, 8, device=place)
    fast, stream = compiled(model), torch.cuda.Stream()
    check(model, fast, [x])
    with torch.cuda.stream(stream):
        check(model, fast, [x], [x])
        (engine,) = engines()
        waits = engine.stats()["host_waits"]
        for value in range(1, 4):
            torch.cuda._sleep(20_000_000)  # a run on another stream would overtake the fill
            x.fill_(value)
            check(model, fast, [x])
    assert engine.stats()["host_waits"] == waits


def test_gradients_and_wrong_options_are_reported():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    with torch.enable_grad(), pytest.warns(RuntimeWarning, match="no_grad"):
        compiled(model)(x).sum().backward()
    assert model.bias.grad.tolist() == [2] * 4
    with pytest.raises(Exception, match="precision"):
        compiled(model, precison="fp16")(x)


def test_pytorch_finds_it_by_the_packages_entry_point(engines, tmp_path, monkeypatch):
    declared = re.search(r"torch_dynamo_backends\]\n(.*)", (ROOT / "pyproject.toml").read_text())[1].replace('"', "")
    (tmp_path / "precast-0.dist-info").mkdir()
    (tmp_path / "precast-0.dist-info" / "METADATA").write_text("Name: precast\nVersion: 0\n")
    (tmp_path / "precast-0.dist-info" / "entry_points.txt").write_text(f"[torch_dynamo_backends]\n{declared}\n")
    monkeypatch.syspath_prepend(tmp_path)
    torch._dynamo.backends.registry._discover_entrypoint_backends.__wrapped__()  # PyTorch looks only once
    model = nn.Linear(4, 4)
    check(model, torch.compile(model, backend="precast", options={"threads": 1}), [torch.randn(2, 4)])
    assert len(engines()) == 1


@pytest.mark.parametrize("place", ["cuda"], indirect=True)
def test_a_binding_waits_for_the_default_stream_and_can_for_any_stream(place):
    binding = (session := open_session("g (float[4] x) => (float[4] y) { y = Neg(x) }", place)).io_binding()
    x, y = torch.zeros(2, 4, device=place)
    shared = precast.OrtValue.from_dlpack(x)
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    session.run_with_iobinding(binding)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x.fill_(3)
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    assert y.tolist() == [-3] * 4
    for value, run in (5, lambda: session.run_with_iobinding(binding)), (7, lambda: session.run(None, {"x": shared})):
        torch.cuda._sleep(200_000_000)
        x.fill_(value)
        assert (run() or [y])[0].tolist() == [-value] * 4
