"""torch.compile with Precast as its backend, against eager PyTorch."""

import copy
import gc
import re

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, command, python
from torch import nn

import precast
from precast.torch_backend import compile_graph, live_sessions

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    return request.param


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch._dynamo.reset()
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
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
    code = """
        import sys, torch
        from precast.torch_backend import compile_graph

        @torch.compile(backend=compile_graph, dynamic=True, options={"record_ranges": sys.argv[1]})
        def function(x, w):
            y = (x @ w).sum(0)
            torch._dynamo.graph_break()
            return y @ w

        for n in (2, 5):
            function(torch.randn(n, 300, 128, device=sys.argv[2]), torch.randn(128, 128, device=sys.argv[2]))
    """
    python(code, tmp_path / "ranges.json", place)
    text = command("ranges", "convert", tmp_path / "ranges.json", "--to", "trtexec").stdout
    assert all(f":{shape}" in text for shape in ("2x300x128", "5x300x128", "300x128"))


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
    assert len(engine.get_inputs()) == 1
    assert "attention" in engine.explain()
    assert not torch._dynamo.config.specialize_float


def test_a_float_argument_may_change(place, engines):
    def model(x, temperature):
        return (x * temperature).softmax(1)

    check(model, compiled(model), *[(torch.randn(3, 5, device=place), value) for value in (0.3, 0.7, 2.5)])
    assert len(engines()) == 1


def test_convolutions_take_and_give_channels_last(place, engines):
    layers = [nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU6(), nn.MaxPool2d(2, ceil_mode=True)]
    layers += [nn.ConvTranspose2d(8, 4, 3, 2, groups=2), nn.GroupNorm(2, 4), nn.SiLU(), nn.AvgPool2d(3, 1, 1)]
    model = nn.Sequential(*layers).eval().to(place, memory_format=torch.channels_last)
    model[1].running_var.uniform_(0.5, 2)
    images = [torch.randn(n, side, side + 3, 3, device=place).permute(0, 3, 1, 2) for n, side in [(2, 17), (4, 25)]]
    fast = compiled(model)
    for image in images:
        torch.testing.assert_close(fast(image), model(image), rtol=1e-4, atol=1e-4)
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
        spectrum = torch.fft.rfft(first).abs()
        return layer(spectrum.T.reshape(-1, 3, 2).flatten(1)) + first.sum(), first[1:], x[:, :2]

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


def test_engines_follow_the_weights(place, engines):
    def apply(layer, x):
        return layer(x).relu()

    one, other, x = nn.Linear(8, 8).to(place), nn.Linear(8, 8).to(place), torch.randn(3, 8, device=place)
    fast = compiled(apply)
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


def test_a_later_compile_hits_the_cache_and_is_captured(place, engines, cache_dir, tmp_path):
    model, ids = Block().to(place), torch.randint(50, (2, 5), device=place)
    compiled(model)(ids)
    assert [engine.stats()["builds"] for engine in engines()] == [1]
    earlier = engines()
    torch._dynamo.reset()
    twin = copy.deepcopy(model)
    with precast.capture(tmp_path / "capture"):
        check(model, compiled(twin, cache_mode="frozen"), [ids])
    (engine,) = [engine for engine in engines() if engine not in earlier]
    assert (engine.stats()["builds"], engine.stats()["cache_hits"]) == (0, 1)
    files = [path for path in (tmp_path / "capture").rglob("*") if path.is_file()]
    assert any(b"torch.ops.aten.native_layer_norm" in path.read_bytes() for path in files)


def test_it_runs_on_the_current_stream(place):
    if place == "cpu":
        pytest.skip("the CPU has no streams")
    model, x = nn.Linear(8, 8).cuda(), torch.zeros(3, 8, device="cuda")
    fast = compiled(model)
    with torch.cuda.stream(torch.cuda.Stream()):
        for value in range(4):
            torch.cuda._sleep(20_000_000)
            x.fill_(value)
            check(model, fast, [x])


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
    torch._dynamo.backends.registry._discover_entrypoint_backends()
    model = nn.Linear(4, 4)
    check(model, torch.compile(model, backend="precast", options={"threads": 1}), [torch.randn(2, 4)])
    assert len(engines()) == 1
