"""The com.microsoft operators, against ONNX Runtime's own."""

import functools

import numpy as np
import operator_cases
import pytest
from operator_cases import Input, check, constant, floats, given, ints, weights
from support import open_session

import precast

case = functools.partial(operator_cases.case, domain="com.microsoft")
U8, I32, F32 = np.uint8, np.int32, np.float32
TOKENS = floats("N", "S", 32)
OTHERS = floats("N", "H", 32)
COSINES, SINES = (function(weights(32, 8, high=6)) for function in (np.cos, np.sin))


def key_mask(*shape):
    """Random, but it never hides the first key."""
    return Input(shape, I32, lambda generator, shape, _: (generator.random(shape) < 0.7) | (np.arange(shape[-1]) == 0))


def group_query(query, key, past, *more, batch=1, **attributes):
    lengths = given(lambda S, P, **_: S + P - 1, batch, dtype=I32), given(lambda S, P, **_: S + P, dtype=I32)
    inputs = query, key, key, past, past, *lengths, *more
    return case("GroupQueryAttention", *inputs, num_heads=4, kv_num_heads=2, outputs=3, **attributes)


def nbits(bits, zero_points=None, *more):
    codes = constant(ints(6, 3, 2 * bits, high=256, dtype=U8))
    inputs = floats("N", "S", 40), codes, weights(6, 3, low=0.01, high=0.02), zero_points, *more
    return case("MatMulNBits", *inputs, K=40, N=6, bits=bits, block_size=16)


QUERIES, KEYS, PAST = floats(1, "S", 64), floats(1, "S", 32), floats(1, 2, "P", 16)
PROJECTION = weights(32, 96, low=-0.3, high=0.3), weights(96)
SIGNED = constant(ints(32, 6, low=-60, high=60, dtype=np.int8))

CASES = [
    case("Gelu", TOKENS),
    case("BiasGelu", TOKENS, weights(32)),
    case("FastGelu", TOKENS, weights(32)),
    case("QuickGelu", TOKENS, alpha=1.5),
    case("SimplifiedLayerNormalization", TOKENS, weights(32), domain="", opset=17, outputs=2),
    case("SkipLayerNormalization", TOKENS, TOKENS, *[weights(32)] * 3, outputs=["y", "", "", "sum"]),
    case("SkipLayerNormalization", TOKENS, floats(1, "S", 32), weights(32), epsilon=1e-3),
    case("SkipSimplifiedLayerNormalization", TOKENS, TOKENS, weights(32), weights(32), outputs=["y", "", "", "sum"]),
    case(
        "EmbedLayerNormalization",
        ints("N", "S", high=20, dtype=I32),
        ints("N", "S", high=2, dtype=I32),
        *[weights(rows, 8) for rows in (20, 6, 2)],
        weights(8),
        weights(8),
        given(lambda S, **_: np.arange(S) < 3, "N", "S", dtype=I32),
        outputs=3,
    ),
    case("FusedConv", floats("N", 3, "H", "W"), weights(4, 3, 3, 3), weights(4), activation="Relu"),
    case(
        "FusedConv",
        floats("N", 3, "H", "W"),
        weights(4, 3, 1, 1),
        None,
        floats("N", 4, "H", "W"),
        activation="Clip",
        activation_params=[-0.5, 0.5],
    ),
    case("GridSample", floats("N", 3, "H", "W"), floats("N", "S", 4, 2), mode="bilinear", padding_mode="border"),
    case("FusedGemm", floats("N", 8), weights(8, 5), weights(5), activation="LeakyRelu", activation_alpha=0.2),
    case("FusedMatMul", floats("N", "W", "S"), floats("N", "H", "W"), transA=1, transB=1, alpha=0.5),
    case("FusedMatMul", floats("S", "N", "W"), floats("W", "N", "H"), transBatchA=1, transBatchB=1),
    case("Attention", TOKENS, *PROJECTION, key_mask("N", "S"), num_heads=4),
    case("Attention", TOKENS, *PROJECTION, ints("N", low=1, high="S", dtype=I32), num_heads=2, scale=0.5),
    case(
        "Attention", TOKENS, *PROJECTION, None, None, floats(1, 2, "S", "S"), num_heads=2, qkv_hidden_sizes=[16, 16, 64]
    ),
    case("Attention", TOKENS, *PROJECTION, None, floats(2, "N", 4, "P", 8), num_heads=4, unidirectional=1, outputs=2),
    case("MultiHeadAttention", TOKENS, OTHERS, OTHERS, weights(96), key_mask("N", "H"), num_heads=4),
    case(
        "MultiHeadAttention", TOKENS, *[floats("N", 4, "H", 8)] * 2, None, None, floats("N", 4, "S", "H"), num_heads=4
    ),
    case(
        "MultiHeadAttention",
        *[TOKENS] * 3,
        *[None] * 3,
        *[floats("N", 2, "P", 16)] * 2,
        num_heads=2,
        unidirectional=1,
        outputs=3,
    ),
    group_query(QUERIES, KEYS, PAST),
    group_query(QUERIES, KEYS, PAST, local_window_size=2, softcap=0.5),
    group_query(QUERIES, KEYS, PAST, COSINES, SINES, do_rotary=1, rotary_interleaved=1),
    group_query(floats(1, "S", 128), None, PAST, COSINES, SINES, do_rotary=1),
    group_query(QUERIES, KEYS, PAST, None, None, None, floats(1, 4, "S", "S+P"), weights(4)),
    case(
        "GroupQueryAttention",
        floats("N", 1, 64),
        *[floats("N", 1, 32)] * 2,
        *[floats("N", 2, "H", 16)] * 2,
        ints("N", low=1, high="H", dtype=I32),
        given(lambda H, **_: H + 1, dtype=I32),
        num_heads=4,
        kv_num_heads=2,
        outputs=3,
    ),
    case("RotaryEmbedding", TOKENS, ints("N", "S", high=32), COSINES, SINES),
    case("RotaryEmbedding", floats("N", 2, "S", 16), ints(1, high=20), COSINES, SINES, interleaved=1),
    case(
        "RotaryEmbedding",
        floats("N", "S", 48),
        ints("N", "S", high=32),
        COSINES,
        SINES,
        num_heads=2,
        rotary_embedding_dim=16,
    ),
    nbits(4),
    nbits(4, constant(ints(6, 2, high=256, dtype=U8)), None, weights(6)),
    nbits(4, weights(6, 3, low=5, high=9)),
    nbits(2),
    case("DynamicQuantizeMatMul", TOKENS, SIGNED, weights(6, low=0.01, high=0.02), None, weights(6)),
    case("MatMulIntegerToFloat", ints("N", 32, high=256, dtype=U8), SIGNED, F32(0.1), F32(0.02), U8(9)),
]


@pytest.mark.parametrize(("model", "requests", "tolerance"), CASES)
def test_agrees_with_onnx_runtime(device, model, requests, tolerance):
    check(device, model, requests, tolerance)


def test_a_model_saved_for_one_kind_of_cpu_says_so():
    model = operator_cases.case("ReorderInput", floats(1, 8, 2, 2), domain="com.microsoft.nchwc").values[0]
    with pytest.raises(precast.Unsupported, match=r"ReorderInput.*use the original.*ORT_ENABLE_EXTENDED"):
        open_session(model)
