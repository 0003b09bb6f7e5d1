"""The com.microsoft operators that ONNX Runtime's quantisers write, against its own."""

import functools

import ml_dtypes
import numpy as np
import operator_cases
import pytest
from onnx import helper
from operator_cases import bools, check, constant, floats, given, ints, onnx_runtime, weights
from support import open_session

import precast

case = functools.partial(operator_cases.case, domain="com.microsoft")
U8, I8, I32, F32 = np.uint8, np.int8, np.int32, np.float32


def codes(*shape, dtype=U8):
    return ints(*shape, low=np.iinfo(dtype).min, high=np.iinfo(dtype).max + 1, dtype=dtype)


def small_codes(*shape):
    """ONNX Runtime's products saturate on some CPUs if a signed weight takes all eight bits."""
    return constant(ints(*shape, low=-60, high=60, dtype=I8))


def scales(*shape):
    return weights(*shape, low=0.004, high=0.009)


IMAGE = codes("N", "C", "H", "W"), F32(0.031), U8(121)
SIGNED = codes("N", "C", "H", "W", dtype=I8), F32(0.031), I8(-7)
ROW = codes("W"), F32(0.017), U8(99)
RESULT = F32(0.043), U8(130)


def softmax(opset):
    param = case("QLinearSoftmax", *IMAGE, F32(1 / 256), U8(0), axis=2)
    param.values[0].graph.node[0].attribute.append(helper.make_attribute("opset", opset))
    return param


CODE_CASES = [
    case("QLinearAdd", *IMAGE, *ROW, *RESULT),
    case("QLinearAdd", *SIGNED, *SIGNED, F32(0.043), I8(5)),
    case("QLinearMul", *IMAGE, *ROW, *RESULT),
    case("QLinearLeakyRelu", *SIGNED, F32(0.023), I8(-50), alpha=0.2),
    case("QLinearSigmoid", *IMAGE, F32(1 / 256), U8(0)),
    softmax(13),
    softmax(11),
    case("QLinearAveragePool", *IMAGE, *RESULT, kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 0]),
    case("QLinearAveragePool", codes("N", "H", "W", 3), *IMAGE[1:], *RESULT, kernel_shape=[2, 3], channels_last=1),
    case("QLinearGlobalAveragePool", *IMAGE, F32(0.011), U8(130)),
    case("QLinearGlobalAveragePool", *SIGNED, F32(0.011), I8(3), channels_last=1),
    case("QLinearConcat", *RESULT, *IMAGE, codes("N", 2, "H", "W"), *ROW[1:], axis=1),
    case("QLinearWhere", bools("H", "W"), *IMAGE, *ROW, *RESULT),
    case(
        "QGemm",
        *(codes("N", 300), *IMAGE[1:]),
        *(small_codes(40, 300), scales(40), np.zeros(40, I8)),
        constant(ints(40, low=-9000, high=9000, dtype=I32)),
        *(F32(0.3), U8(130)),
        transB=1,
    ),
]


@pytest.mark.parametrize(("model", "requests", "_"), CODE_CASES)
def test_codes_differ_only_where_a_rounding_is_close(device, model, requests, _):
    ours, theirs = open_session(model, device), onnx_runtime(model)
    gaps = []
    for request in requests:
        (actual,), (expected,) = ours.run(None, request), theirs.run(None, request)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        gaps.extend(np.abs(actual.astype(int) - expected).ravel())
    assert max(gaps) <= 1
    assert np.mean(gaps) <= 0.01


def table(dtype, *shape):
    return constant(ints(*shape, low=0 if dtype == ml_dtypes.uint4 else -8, high=8)).astype(dtype)


IDS = ints("N", "S", low=-5, high=5)
PROJECTION = codes("N", "S", 32), small_codes(32, 96), weights(96), F32(0.011)
TABLES = [constant(codes(*shape)) for shape in ((20, 8), (6, 8), (2, 8), (8,), (8,))]

FLOAT_CASES = [
    case("QGemm", codes(8, "N"), *IMAGE[1:], small_codes(8, 5), F32(0.02), I8(3), transA=1, alpha=0.5),
    case("QAttention", *PROJECTION, F32(0.007), ints("N", low=1, high="S", dtype=I32), U8(120), I8(2), num_heads=4),
    case(
        "QAttention",
        *PROJECTION,
        *(scales(96), None, U8(120), None, floats(2, "N", 4, "P", 8)),
        num_heads=4,
        unidirectional=1,
        outputs=2,
    ),
    case(
        "QEmbedLayerNormalization",
        ints("N", "S", high=20, dtype=I32),
        ints("N", "S", high=2, dtype=I32),
        *TABLES,
        given(lambda S, **_: np.arange(S) < 3, "N", "S", dtype=I32),
        *scales(5),
        *U8([120, 125, 130, 10, 128]),
        outputs=2,
    ),
    case("GatherBlockQuantized", table(ml_dtypes.int4, 5, 40), IDS, scales(5, 3), block_size=16),
    case(
        "GatherBlockQuantized",
        *(table(ml_dtypes.uint4, 32, 5), IDS, scales(2, 5), table(ml_dtypes.uint4, 2, 5)),
        block_size=16,
        gather_axis=1,
        quantize_axis=0,
    ),
    case("GatherBlockQuantized", constant(codes(5, 24)), IDS, scales(5, 3), constant(codes(5, 2)), block_size=16),
    case("GatherBlockQuantized", constant(codes(5, 16)), IDS, scales(5, 2), block_size=16),
    case("GatherBlockQuantized", constant(codes(5, 32)), IDS, scales(5, 2), block_size=16, bits=8),
]


@pytest.mark.parametrize(("model", "requests", "tolerance"), FLOAT_CASES)
def test_floating_results_agree(device, model, requests, tolerance):
    check(device, model, requests, tolerance)


@pytest.mark.parametrize("by_gate", [False, True])
def test_a_quantised_lstm_is_the_lstm_of_its_weights(device, by_gate):
    x, bias, shape = floats("S", "N", 6), weights(2, 32), (2, 16) if by_gate else (2,)
    w, r, scale, zero = small_codes(2, 6, 16), small_codes(2, 4, 16), scales(*shape), np.zeros(shape, I8)
    common = {"hidden_size": 4, "direction": "bidirectional", "outputs": 3}
    model, requests, tolerance = case(
        "DynamicQuantizeLSTM", x, w, r, bias, *[None] * 4, scale, zero, 2 * scale, zero, **common
    ).values
    w, r = ((factor * scale.reshape(2, 1, -1) * each).transpose(0, 2, 1) for factor, each in ((1, w), (2, r)))
    original = operator_cases.case("LSTM", x, w, r, bias, **common).values[0]
    check(device, model, requests, tolerance, reference=lambda _: onnx_runtime(original))
    check(device, model, requests, 0.01)  # ONNX Runtime also rounds the activations to 8 bits.


@pytest.mark.parametrize(
    ("param", "message"),
    [
        (case("QLinearAdd", *IMAGE, floats("W"), *ROW[1:], *RESULT), "input 3 is float32"),
        (case("QLinearConcat", *RESULT, *IMAGE, IMAGE[0], axis=1), "input 6 is missing"),
        (case("QLinearSigmoid", *IMAGE), "input 3 is missing"),
        (case("GatherBlockQuantized", constant(codes(5, 16)), IDS, scales(5, 3), block_size=16), "3 .* 2"),
    ],
)
def test_a_malformed_node_is_named(param, message):
    with pytest.raises(precast.InvalidModel, match=f"node '{param.id}_0'.*{message}"):
        open_session(param.values[0])
