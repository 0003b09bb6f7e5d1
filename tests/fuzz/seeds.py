"""Makes the first inputs of each fuzz target, with Precast itself."""

import contextlib
import io
import os
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

import precast

# Between them these reach each kind of step. A name in capitals is an initializer.
GRAPHS = [
    """(float[n,4] x, int64[n] ids) => (float[n,4] y) {
        rows = Gather(x, ids)
        product = Gemm<alpha = 0.5, transB = 1>(rows, MATRIX, BIAS)
        normal = LayerNormalization(product, BIAS, BIAS)
        y = Erf(normal)
    }""",
    """(float[n,20] x) => (float y) {
        product = MatMul(x, WIDE)
        y = Relu(product)
    }""",
    """(float[n,2,h,6] x) => (float y) {
        conv = Conv<pads = [1, 1, 1, 1], strides = [1, 2], dilations = [1, 1], group = 1>(x, KERNEL)
        pooled = MaxPool<kernel_shape = [2, 2], ceil_mode = 1>(conv)
        larger = Resize<mode = "linear">(pooled, "", SCALES)
        y = ConvTranspose<strides = [2, 1]>(larger, KERNEL)
    }""",
    """(float[b,2,s,4] q, bool[b,1,1,s] mask) => (float y) {
        keys = Transpose<perm = [0, 1, 3, 2]>(q)
        scores = MatMul(q, keys)
        masked = Where(mask, scores, LOW)
        weights = Softmax(masked)
        y = MatMul(weights, q)
    }""",
    """(float[n,4] x) => (int64 hits, float best, float spread) {
        hits = NonZero(x)
        best, places = TopK<axis = 1>(x, ONE)
        sums = CumSum(best, ZERO)
        spread = ScatterElements<axis = 1, reduction = "add">(x, places, sums)
    }""",
    """(float[1,n,4] boxes, float[1,2,n] scores) => (int64 kept) {
        kept = NonMaxSuppression(boxes, scores, TWO)
    }""",
    """(float[n,m] x) => (float y) {
        shape = Shape(x)
        turned = Slice(shape, ONE, BEFORE, "", MINUS)
        other = Reshape(x, turned)
        padded = Pad<mode = "reflect">(other, PADS)
        joined = Concat<axis = 0>(padded, padded)
        y = ReduceMean<keepdims = 0>(joined, ONE)
    }""",
    """(float[n] x, bool flag) => (float y, float all) {
        y, all = Loop(COUNT, "", x) <body = body (int64 i, bool go, float[k] v) => (bool again, float next, float s) {
            again = Identity(go)
            next = If(flag) <then_branch = yes () => (float a) { a = Concat<axis = 0>(v, x) },
                             else_branch = no () => (float b) { b = Neg(v) }>
            s = ReduceSum(v)
        }>
    }""",
    """(float[n,2] x, string[2] words) => (float y, string[2] both) {
        parts = SplitToSequence<axis = 1>(x)
        y = ConcatFromSequence<axis = 0, new_axis = 1>(parts)
        both = StringConcat(words, words)
    }""",
    """(float[n,4] x) => (int32 y) {
        small, scale, zero = DynamicQuantizeLinear(x)
        y = MatMulInteger(small, BYTES, zero)
    }""",
]

INITIALIZERS = {
    "MATRIX": np.arange(16, dtype=np.float32).reshape(4, 4),
    "WIDE": np.ones((20, 20), np.float32),
    "BYTES": np.arange(8, dtype=np.int8).reshape(4, 2),
    "KERNEL": np.ones((2, 2, 3, 3), np.float32),
    "BIAS": np.ones(4, np.float32),
    "SCALES": np.array([1, 1, 2, 1.5], np.float32),
    "LOW": np.array(-1e9, np.float32),
    "PADS": np.array([0, 1, 0, 2]),
    "ZERO": np.array(0),
    "COUNT": np.array(3),
    "ONE": np.array([1]),
    "TWO": np.array([2]),
    "MINUS": np.array([-1]),
    "BEFORE": np.array([-3]),
}


def make_model(graph):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {graph}')
    used = {name for node in model.graph.node for name in node.input} & set(INITIALIZERS)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(INITIALIZERS[name], name) for name in sorted(used))
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    return model.SerializeToString()


def node_cases():
    """ONNX's own small cases, with their integer inputs as initializers, which the fuzzer can then change."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    for case in cases:
        graph = case.model.graph
        for port, value in zip(list(graph.input), case.data_sets[0][0], strict=False):
            if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind == "i":
                graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), port.name))
                graph.input.remove(port)
        if case.model.ByteSize() < 1500 and "expanded" not in case.name:
            yield case.model.SerializeToString()


def open_session(model, **options):
    return precast.InferenceSession(model, **{"device": "cpu", "cache_mode": "off", **options})


def request(rows):
    return {"x": np.ones((rows, 4), np.float32), "ids": np.zeros(rows, np.int64)}


def onnx_seeds(_folder):
    return map(make_model, GRAPHS)


def engine_seeds(folder):
    for graph in GRAPHS:
        open_session(make_model(graph), device="mirror").save(folder / "seed.precast")
        yield (folder / "seed.precast").read_bytes()
    # Tactics are only in a GPU's engine, which needs NVRTC.
    (folder / "seed.onnx").write_bytes(make_model(GRAPHS[4]))
    with contextlib.suppress(precast.NoDevice):
        precast.build(folder / "seed.onnx", folder / "seed.precast", target="sm_80", ptx=True, cache_mode="off")
        yield (folder / "seed.precast").read_bytes()


def capture_seeds(folder):
    for number, omit in enumerate(["", "weights,inputs"]):
        open_session(make_model(GRAPHS[0]), capture=folder / str(number), capture_omit=omit).run(None, request(2))
        engine = folder / str(number) / "engine-0001"
        files = [engine / "engine.json", engine / "request-000001.json", *sorted(engine.parent.glob("**/blobs/*"))]
        yield b"\n--next file--\n".join(file.read_bytes() for file in files)


def ranges_seeds(folder):
    session = open_session(make_model(GRAPHS[0]), record_ranges=folder / "ranges.json")
    for rows in (1, 5, 5):
        session.run(None, request(rows))
    del session
    yield (folder / "ranges.json").read_bytes()
    yield b'shape_range_info {\n name: "x" # rows\n min_shape: [1, 4]\n max_shape: 9\n max_shape: 4\n opt_value: 3\n}\n'
    yield b"trtexec --minShapes=x:1x4,'input:0':scalar \\\r\n --maxShapes=\"x:9x4\"\r\n"
    yield b'{"trt_profile_min_shapes": "x:1x4", "trt_profile_max_shapes": "x:9x4"}'
    yield "x: 2 \N{MULTIPLICATION SIGN} 4,\n".encode("utf-16")


def shapes_seeds(_folder):
    yield b"x:1x4,ids:1\0x:2x4,i*:2\0x:9X4, ids:9, 'input:0':1x2x3, scale:, hidden:3"
    yield b"x:2x4,scale:scalar"


def tensors_seeds(_folder):
    arrays = {"x": np.ones((2, 3), ">f4", order="F"), "words": np.array(["\N{EURO SIGN}", "ab"]), "no": np.False_}
    for array in arrays.values():
        np.save(file := io.BytesIO(), array)
        yield file.getvalue()
    for save in (np.savez, np.savez_compressed):
        save(file := io.BytesIO(), **arrays)
        yield file.getvalue()


SEEDS = {
    "onnx": onnx_seeds,
    "engine": engine_seeds,
    "capture": capture_seeds,
    "ranges": ranges_seeds,
    "shapes": shapes_seeds,
    "tensors": tensors_seeds,
}


def write_seeds(target, corpus, with_node_cases=False):
    os.makedirs(corpus, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        seeds = [*SEEDS[target](Path(folder)), *(node_cases() if target == "onnx" and with_node_cases else [])]
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
