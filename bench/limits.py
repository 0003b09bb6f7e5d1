"""Measures what docs/limits.md states: what a model past a limit costs, and how builds and runs grow.

python limits.py [refusals] [folding] [growth] [runs] [--only NAME] [--command PATH] [-- FLAGS OF precast build]

tests/python/test_limits.py checks the verdicts on the same models.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.parser
from onnx import TensorProto, helper, numpy_helper

GIGABYTE = 10**9
HEADER = '<ir_version: 10, opset_import: ["": 21, "f": 1]>'
FUNCTION = '<domain: "f", opset_import: ["": 21, "f": 1]>'
UNARY = "g (float[2] x) => (float[2] y) { y = Neg(x) }"


def parse(text: str, **initializers: Any) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f"{HEADER} {text}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(a), name) for name, a in initializers.items())
    return model


def repeated(template: str, count: int) -> str:
    """The text once for each i below `count`, with {i} for i and {j} for i + 1."""
    return " ".join(template.replace("{i}", str(i)).replace("{j}", str(i + 1)) for i in range(count))


def chain(template: str, count: int, element: str = "float[N,16]", **initializers: Any) -> onnx.ModelProto:
    """Links of nodes that each lead from v{i} to v{j}."""
    links = count // template.count(" = ")
    return parse(f"g ({element} v0) => (v{links}) {{ {repeated(template, links)} }}", **initializers)


# Models past a limit. Those that the onnx package could not write, or only slowly, are given as bytes.


def field(number: int, content: bytes) -> bytes:
    size, length = len(content), b""
    while size >= 0x80:
        size, length = size >> 7, length + bytes([size & 0x7F | 0x80])
    return bytes([number << 3 | 2]) + length + bytes([size]) + content


def with_graph(graph: bytes) -> bytes:
    return b"\x08\x0a" + field(7, graph) + field(8, b"\x10\x15")


def deep_graphs() -> bytes:
    graph = b""
    for _ in range(3000):
        graph = field(1, field(4, b"If") + field(5, field(1, b"then_branch") + field(6, graph)))
    return with_graph(graph)


def deep_type() -> bytes:
    described = b""
    for _ in range(3000):
        described = field(4, field(1, described))
    return with_graph(field(11, field(1, b"x") + field(2, described)))


def functions(count: int, body: str, last: str = "y = Neg(x)") -> onnx.ModelProto:
    calling = repeated(f"{FUNCTION} F{{i}} (x) => (y) {{ {body} }}", count)
    return parse(f"{UNARY.replace('Neg', 'f.F0')} {calling} {FUNCTION} F{count} (x) => (y) {{ {last} }}")


def nested_growing_loops() -> onnx.ModelProto:
    body = "v20 = Concat <axis = 0> (a19, one)"
    for i in reversed(range(20)):
        body = f"""v{i} = Loop(n, , one) <body = b{i} (int64 i{i}, bool c{i}, float[?] a{i})
            => (bool c{i}, float[?] w{i}) {{ {body} w{i} = Concat <axis = 0> (a{i}, v{i + 1}) }}>"""
    return parse(f"g (int64 n) => (float[?] v0) {{ {body} }}", one=np.ones(1, np.float32))


def square_of_zeros(size: int) -> onnx.ModelProto:
    return parse("g () => (float[?,?] y) { y = ConstantOfShape(shape) }", shape=[size, size])


def huge_sparse_tensor() -> onnx.ModelProto:
    model = parse("g () => (float[?] y) { y = Neg(w) }")
    parts = numpy_helper.from_array(np.ones(1, np.float32), "w"), numpy_helper.from_array(np.array([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [1 << 32]))
    return model


def weight_without_its_data() -> onnx.ModelProto:
    model = parse("g () => (float[?] y) { y = Neg(w) }")
    model.graph.initializer.append(TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[1 << 36], float_data=[1]))
    return model


def many_attributes() -> onnx.ModelProto:
    model = parse(UNARY)
    model.graph.node[0].attribute.extend(helper.make_attribute(f"a{i}", i) for i in range(300))
    return model


def declared(shape: Sequence[int]) -> onnx.ModelProto:
    model = parse(UNARY)
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", TensorProto.FLOAT, shape))
    return model


def pattern(text: str) -> onnx.ModelProto:
    return parse(f'g (string[1] x) => (bool[1] y) {{ y = RegexFullMatch <pattern = "{text}"> (x) }}')


Maker = Callable[[], onnx.ModelProto | bytes]
TWO_CALLS = "t = f.F{j}(x) y = f.F{j}(t)"


# A size of 0 means "as before" to Reshape, so each link's sizes are a choice among those of the last.
def sum_of_unrelated_sizes(count: int) -> onnx.ModelProto:
    inputs = ", ".join(f"float[N{i}] x{i}" for i in range(count))
    return parse(f"g ({inputs}) => (y) {{ y = Sum({', '.join(f'x{i}' for i in range(count))}) }}")


RESHAPE = "s{i} = Shape(v{i}) t{i} = Transpose(v{i}) v{j} = Reshape(t{i}, s{i})"

# With words that the refusal must hold.
REFUSED: dict[str, tuple[Maker, str]] = {
    "nodes": (lambda: with_graph(field(1, field(4, b"Relu")) * 500_001), "more nodes than the limit of 500000"),
    "inlined nodes": (lambda: functions(29, TWO_CALLS), "more nodes than the limit of 500000"),
    "inlined bytes": (lambda: functions(12, TWO_CALLS, f'y = Neg <a = "{"a" * 100_000}"> (x)'), "limit of 64 MiB"),
    "nested graphs": (deep_graphs, "nest deeper than the limit of 32"),
    "nested functions": (lambda: functions(3000, "y = f.F{j}(x)"), "nest deeper than the limit of 32"),
    "nested types": (deep_type, "nests deeper than the limit of 4"),
    "nested sizes": (lambda: sum_of_unrelated_sizes(1500), "nested more than 1000 deep"),
    "planned nodes": (nested_growing_loops, "loops nest so deeply"),
    "attributes": (many_attributes, "limit of 256"),
    "declared rank": (lambda: declared([1] * 13), "limit of 12"),
    "computed rank": (lambda: parse("g (float[2] x) => (y) { y = Unsqueeze(x, a) }", a=range(12)), "more than 12 axes"),
    "declared size": (lambda: declared([1 << 41]), "limit of 2^40"),
    "declared weight": (weight_without_its_data, "68719476736"),
    "computed size": (lambda: square_of_zeros(1 << 50), "limit of 2^40"),
    "computed elements": (lambda: square_of_zeros(1 << 30), "2^48 elements"),
    "sparse tensors": (huge_sparse_tensor, "limit of 512 MiB"),
    "sequence": (
        lambda: parse("g (float[1000000000] x) => (seq(float[1]) y) { y = SplitToSequence(x) }"),
        "limit of 500000",
    ),
    "pattern steps": (lambda: pattern("((a{1000}){1000}){1000}"), "limit of 64 KiB"),
    "pattern repeats": (lambda: pattern("a{1001}"), "limit of 1000"),
    "pattern groups": (lambda: pattern("(" * 100_000), "limit of 64"),
}

# Small files whose constants, all folded, would fill far more than a gigabyte or take hours. They build.


def constants(template: str, count: int, size: int) -> onnx.ModelProto:
    first = "c0 = ConstantOfShape <value = float[1] {1}> (size)"
    text = f"g (float[1] x) => (float[?] y) {{ {first} {repeated(template, count)} y = Add(x, c{count}) }}"
    return parse(text, size=[size], zero=0)


def costly_size(body: str, side: int) -> onnx.ModelProto:
    return parse(
        f"""g (float[1] x) => (float[?] y) {{ c = ConstantOfShape <value = float[1] {{1}}> (shape) {body}
            most = ReduceMax <keepdims = 0> (r) whole = Cast <to = 7> (most) size = Reshape(whole, one)
            y = Expand(x, size) }}""",
        shape=[1, 1, side, side],
        one=[1],
    )


UNFOLDED: dict[str, Maker] = {
    "one huge constant": lambda: constants("c{j} = CumSum(c{i}, zero)", 1, 1 << 34),
    "many large constants": lambda: constants("c{j} = CumSum(c{i}, zero)", 1000, 1 << 20),
    "a constant that doubles": lambda: constants(
        "d{i} = Concat <axis = 0> (c{i}, c{i}) c{j} = CumSum(d{i}, zero)", 30, 4
    ),
    "a size from a huge constant": lambda: costly_size("r = Sin(c)", 1 << 17),
    "a size from a costly constant": lambda: costly_size("r = Conv <pads = [500, 500, 500, 500]> (c, c)", 1000),
}

# Graphs of about `count` nodes.


def layers(count: int) -> onnx.ModelProto:
    random = np.random.default_rng(0)
    weights: dict[str, Any] = {f"w{i}": random.standard_normal((16, 16), np.float32) for i in range(count // 4)}
    link = "p{i} = MatMul(v{i}, w{i}) q{i} = Add(p{i}, b) r{i} = Relu(q{i}) v{j} = Add(r{i}, v{i})"
    return chain(link, count, b=np.ones(16, np.float32), **weights)


def fan(count: int, last: str) -> onnx.ModelProto:
    """One input, many readers, and one node that joins them."""
    scales = {f"k{i}": np.float32(i) for i in range(count)}
    names = ", ".join(f"v{i}" for i in range(count))
    return parse(
        f"g (float[N,16] x) => (y) {{ {repeated('v{i} = Mul(x, k{i})', count)} y = {last} ({names}) }}",
        **scales,
    )


def ports(count: int) -> onnx.ModelProto:
    inputs, outputs = (", ".join(f"float[N] {name}{i}" for i in range(count)) for name in "xy")
    return parse(f"g ({inputs}) => ({outputs}) {{ {repeated('y{i} = Neg(x{i})', count)} }}")


BRANCH = (
    "v{j} = If(c) <then_branch=t () => (a{i}) { a{i} = Neg(v{i}) }, else_branch=e () => (b{i}) { b{i} = Abs(v{i}) }>"
)

GROWING: dict[str, Callable[[int], onnx.ModelProto]] = {
    "products": layers,
    "elementwise": lambda count: chain("s{i} = Sin(v{i}) v{j} = Add(s{i}, v{i})", count),
    "softmax": lambda count: chain("v{j} = Softmax(v{i})", count),
    "shapes": lambda count: chain(RESHAPE.replace("Reshape", "Reshape <allowzero = 1> "), count),
    "NonZero": lambda count: chain("v{j} = NonZero(v{i})", count, "int64[N,16]"),
    "If": lambda count: chain(BRANCH, count, "bool c, float[N,16]"),
    "one Sum": lambda count: fan(count, "Sum"),
    "one Concat": lambda count: fan(count, "Concat <axis = 1>"),
    "inputs and outputs": ports,
}

APPENDS = """g (int64 n, float[1] x) => (float[N] y) {
    empty = SequenceEmpty <dtype = 1> ()
    grown = Loop(n, "", empty) <body = b (int64 i, bool c, seq(float[1]) s) => (bool d, seq(float[1]) t) {
        d = Identity(c) item = Neg(x) t = SequenceInsert(s, item) }>
    y = ConcatFromSequence <axis = 0> (grown) }"""
ONE = np.ones(1, np.float32)

# A model and a request, whose outputs hold that many times -1.
GROWING_RUNS: dict[str, Callable[[int], tuple[onnx.ModelProto, dict[str, Any]]]] = {
    "appends to a sequence": lambda count: (parse(APPENDS), {"n": np.array(count), "x": ONE}),
    "outputs": lambda count: (ports(count), {f"x{i}": ONE for i in range(count)}),
}


def first_run(name: str, count: int) -> tuple[list[Any], float]:
    """Its outputs and its CPU time."""
    import precast

    model, feed = GROWING_RUNS[name](count)
    session = precast.InferenceSession(model.SerializeToString(), device="cpu", cache_mode="off", threads=1)
    start = time.process_time()
    return session.run(None, feed), time.process_time() - start


# A child's peak memory starts at its parent's, so a small process stands between.
LAUNCHER = """
import resource, subprocess, sys
for kind, limit in (resource.RLIMIT_AS, int(sys.argv[1])), (resource.RLIMIT_CPU, 120):
    resource.setrlimit(kind, (limit, limit))
status = subprocess.call(sys.argv[2:])
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(status, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)
"""


class Build(NamedTuple):
    error: str
    cpu_seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.cpu_seconds:6.2f} s {self.megabytes:5.0f} MB"


def build(command: Path, model: onnx.ModelProto | bytes, flags: Iterable[str] = (), cap: int = GIGABYTE) -> Build:
    """Builds on one thread, in at most `cap` bytes of address space."""
    with tempfile.TemporaryDirectory() as folder:
        source, engine = f"{folder}/model.onnx", f"{folder}/model.precast"
        Path(source).write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
        line = [str(command), "build", source, "--output", engine, "--cache-mode", "off", "--threads", "1", "--json"]
        launch = [sys.executable, "-S", "-c", LAUNCHER, str(cap), *line, *(flags or ["--device", "cpu"])]
        *report, usage = subprocess.run(launch, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    status, seconds, megabytes = usage.split()
    error = json.loads("".join(report)).get("error", "") if report else f"it ended with the status {status}"
    return Build(error.replace(f"{source}: ", ""), float(seconds), float(megabytes))


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*", default=["refusals", "folding", "growth", "runs"])
    parser.add_argument("--only", default="")
    parser.add_argument("--command", type=Path, default=Path(__file__).resolve().parents[1] / "build" / "precast")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments, flags = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]

    def chosen(part: str, names: Iterable[str]) -> list[str]:
        return [name for name in names if part in arguments.parts and arguments.only in name]

    for name in chosen("refusals", REFUSED):
        result = build(arguments.command, REFUSED[name][0](), flags)
        print(f"{name:30} {result}  {result.error[-70:] or 'NOT REFUSED'}", flush=True)
    for name in chosen("folding", UNFOLDED):
        result = build(arguments.command, UNFOLDED[name](), flags)
        print(f"{name:30} {result}  {result.error}", flush=True)
    for name in chosen("growth", GROWING):
        few, many = (build(arguments.command, GROWING[name](count), flags, 16 * GIGABYTE) for count in (5_000, 50_000))
        ratios = f"x{many.cpu_seconds / few.cpu_seconds:.1f} time, x{many.megabytes / few.megabytes:.1f} memory"
        print(f"{name:30} {few} {many}  {few.error or many.error or ratios}", flush=True)
    for name in chosen("runs", GROWING_RUNS):
        print(f"{name:30}", *(f"{first_run(name, count)[1]:6.3f} s" for count in (10_000, 40_000)), flush=True)


if __name__ == "__main__":
    main()
