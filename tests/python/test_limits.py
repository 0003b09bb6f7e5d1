"""The limits of docs/limits.md: past one, a refusal that needs little memory."""

import json
import resource
import subprocess

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import BUILD, assert_close, make_model, open_session, random

UNARY = "g (float[2] x) => (float[2] y) { y = Neg(x) }"


def field(number, content):
    size, length = len(content), b""
    while size >= 0x80:
        size, length = size >> 7, length + bytes([size & 0x7F | 0x80])
    return bytes([number << 3 | 2]) + length + bytes([size]) + content


def with_graph(graph):
    return b"\x08\x0a" + field(7, graph) + field(8, b"\x10\x15")


def many_nodes():
    return with_graph(field(1, field(4, b"Relu")) * 500_001)


def deep_graphs():
    graph = b""
    for _ in range(3000):
        graph = field(1, field(4, b"If") + field(5, field(1, b"then_branch") + field(6, graph)))
    return with_graph(graph)


def doubling_functions():
    text = '<ir_version: 10, opset_import: ["": 21, "f": 1]> g (float[2] x) => (float[2] y) { y = f.F0(x) }'
    header = '<domain: "f", opset_import: ["": 21, "f": 1]>'
    text += "".join(f"{header} F{i} (x) => (y) {{ t = f.F{i + 1}(x) y = f.F{i + 1}(t) }}" for i in range(29))
    return make_model(f"{text} {header} F29 (x) => (y) {{ y = Neg(x) }}").SerializeToString()


def nested_growing_loops():
    body = "v20 = Concat <axis = 0> (a19, one)"
    for i in reversed(range(20)):
        body = f"""v{i} = Loop(n, , one) <body = b{i} (int64 i{i}, bool c{i}, float[?] a{i})
            => (bool c{i}, float[?] w{i}) {{ {body} w{i} = Concat <axis = 0> (a{i}, v{i + 1}) }}>"""
    return make_model(f"g (int64 n) => (float[?] v0) {{ {body} }}", one=random(1)).SerializeToString()


def huge_constant(size):
    model = "g () => (float[?,?] y) { y = ConstantOfShape(shape) }"
    return make_model(model, shape=np.array([size, size])).SerializeToString()


def huge_sparse_tensor():
    model = make_model("g () => (float[?] y) { y = Neg(w) }")
    parts = numpy_helper.from_array(random(1), "w"), numpy_helper.from_array(np.array([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [1 << 32]))
    return model.SerializeToString()


def many_attributes():
    model = make_model(UNARY)
    model.graph.node[0].attribute.extend(helper.make_attribute(f"a{i}", i) for i in range(300))
    return model.SerializeToString()


def declared(shape):
    model = make_model(UNARY)
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", TensorProto.FLOAT, shape))
    return model.SerializeToString()


def long_pattern():
    model = 'g (string[1] x) => (bool[1] y) { y = RegexFullMatch <pattern = "((a{1000}){1000}){1000}"> (x) }'
    return make_model(model).SerializeToString()


def long_sequence():
    model = "g (float[1000000000] x) => (seq(float[1]) y) { y = SplitToSequence(x) }"
    return make_model(model).SerializeToString()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (many_nodes, "more nodes than the limit of 500000"),
        (deep_graphs, "nest deeper than the limit of 32"),
        (doubling_functions, "more nodes than the limit of 500000"),
        (nested_growing_loops, "loops nest so deeply"),
        (lambda: huge_constant(1 << 30), "2^48 elements"),
        (lambda: huge_constant(1 << 50), "limit of 2^40"),
        (huge_sparse_tensor, "limit of 512 MiB"),
        (many_attributes, "limit of 256"),
        (lambda: declared([1] * 13), "limit of 12"),
        (lambda: declared([1 << 41]), "limit of 2^40"),
        (long_pattern, "limit of 20000"),
        (long_sequence, "limit of 500000"),
    ],
)
def test_a_model_past_a_limit_is_refused_within_a_gigabyte(tmp_path, make, message):
    (tmp_path / "model.onnx").write_bytes(make())
    result = subprocess.run(
        [BUILD / "precast", "build", tmp_path / "model.onnx", "--device", "cpu", "--json"],
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30)),
    )
    assert result.returncode == 1
    assert message in json.dumps(json.loads(result.stdout))


def test_a_long_chain_needs_no_deep_stack():
    """Each chain is far longer than any recursion could follow: constants, shapes and data."""
    count, nodes = 6000, [helper.make_node("Shape", ["x0"], ["s0"])]
    for i in range(count):
        nodes += [helper.make_node("Neg", [f"{name}{i}"], [f"{name}{i + 1}"]) for name in ("c", "s", "n")]
    nodes += [
        helper.make_node("ReduceMax", [f"c{count}"], ["most"]),
        helper.make_node("Concat", [f"s{count}", "most", f"n{count}"], ["shape"], axis=0),
        helper.make_node("ConstantOfShape", ["shape"], ["y"]),
    ]
    model = make_model("g (float[N] x0, int64[1] n0) => (float[?,?,?] y) { y = Neg(x0) }", c0=np.arange(40) % 4)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    result = open_session(model).run(None, {"x0": random(2), "n0": np.array([5])})
    assert_close(result[0], np.zeros((2, 3, 5), np.float32))


def test_a_size_that_is_too_costly_to_fold_is_left_to_the_run(tmp_path):
    chain = " ".join(f"c{i + 1} = Neg(c{i})" for i in range(12))
    model = make_model(
        f"""g (float[1] x) => (float[?] y) {{ c0 = ConstantOfShape <value = int8[1] {{3}}> (shape) {chain}
            most = ReduceMax(c12) size = Cast <to = 7> (most) y = Expand(x, size) }}""",
        shape=np.array([1 << 23]),
    )
    assert_close(
        open_session(model, dump=tmp_path, cache_mode="off").run(None, {"x": random(1)})[0], np.tile(random(1), 3)
    )
    assert "fetch" in next(tmp_path.glob("*-lower.txt")).read_text()
