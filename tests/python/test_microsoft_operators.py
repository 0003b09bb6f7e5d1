"""The com.microsoft operators, against ONNX Runtime's own."""

import functools

import numpy as np
import onnx
import onnxruntime
import operator_cases
import pytest
from operator_cases import Input, check, constant, floats, given, ints, onnx_runtime, weights
from support import make_model, open_session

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


def bnb4(quant_type):
    """Its rows start in the middle of bytes and of blocks."""
    inputs = floats("N", "S", 21), constant(ints(53, high=256, dtype=U8)), weights(7, low=0.5, high=2)
    return case("MatMulBnb4", *inputs, K=21, N=5, block_size=16, quant_type=quant_type)


def ragged_step(**attributes):
    lengths = ints("N", low=1, high="H", dtype=I32), given(lambda H, **_: H + 1, dtype=I32)
    inputs = floats("N", 1, 64), *[floats("N", 1, 32)] * 2, *[floats("N", 2, "H", 16)] * 2, *lengths
    return case("GroupQueryAttention", *inputs, num_heads=4, kv_num_heads=2, outputs=3, **attributes)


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
    case("FusedGemm", floats("N", 8), weights(8, 5), activation="Selu", activation_alpha=1.5, activation_gamma=0.75),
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
    case("MultiHeadAttention", floats("N", 1, 32), OTHERS, OTHERS, num_heads=4, unidirectional=1),
    group_query(QUERIES, KEYS, PAST),
    group_query(QUERIES, KEYS, PAST, local_window_size=2, softcap=0.5),
    group_query(QUERIES, KEYS, PAST, COSINES, SINES, do_rotary=1, rotary_interleaved=1),
    group_query(floats(1, "S", 128), None, PAST, COSINES, SINES, do_rotary=1),
    group_query(QUERIES, KEYS, PAST, None, None, None, floats(1, 4, "S", "S+P"), weights(4)),
    group_query(QUERIES, KEYS, PAST, causal=0),
    ragged_step(),
    ragged_step(causal=0),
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
    bnb4(0),
    bnb4(1),
    case("DynamicQuantizeMatMul", TOKENS, SIGNED, weights(6, low=0.01, high=0.02), None, weights(6)),
    case("MatMulIntegerToFloat", ints("N", 32, high=256, dtype=U8), SIGNED, F32(0.1), F32(0.02), U8(9)),
]


def experts(width=32, **attributes):
    inputs = [
        TOKENS_OF_EXPERTS,
        floats("N", 5),
        weights(5, width, 32),
        weights(5, width),
        weights(5, 32, 16 if width == 32 else width),
    ]
    return case("MoE", *inputs, weights(5, 32), k=2, tolerance=2e-4, **attributes)


def coded_experts(bits, block, zero_points=False, width=32, **attributes):
    def layer(columns):
        blocks = (-(-width // block),) if block else ()
        codes = constant(ints(5, columns, width * bits // 8, high=256, dtype=U8))
        return [codes, weights(5, columns, *blocks, low=0.5, high=1) / 2**bits, weights(5, columns)]

    zeros = [constant(ints(5, n * width, 2 * bits // 8, high=256, dtype=U8)) for n in (2, 1)] * zero_points
    inputs = [floats("N", width), floats("N", 5), *layer(2 * width), *layer(width), None, None, None, *zeros]
    attributes = ({"block_size": block} if block else {}) | attributes
    attributes |= SWIGLU | {"expert_weight_bits": bits, "normalize_routing_weights": 1}
    return case("QMoE", *inputs, k=2, tolerance=2e-4, **attributes)


def channels_last_conv(*shape, **attributes):
    x, w = ints(*shape, high=256, dtype=U8), constant(ints(4, 8, 3, 2, high=256, dtype=U8))
    scales = [F32(2**-power) for power in (4, 6, 0)]
    return case("QLinearConv", x, scales[0], U8(120), w, scales[1], U8(130), scales[2], U8(128), **attributes)


TOKENS_OF_EXPERTS = floats("N", 32)
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.702, "swiglu_limit": 1.5}
THREE_POSITIONS = [TOKENS, ints(3, "N", "S", high=32), COSINES, SINES]
GATES = [floats("N", "S", 4, high=0), floats("N", "S", 4, low=0)]
LINEAR = [floats("N", "S", 8), floats("N", "S", 8), TOKENS, floats("N", 4, 4, 8), *GATES]
CASES += [
    experts(**SWIGLU, activation_beta=1.0, normalize_routing_weights=1),
    experts(**SWIGLU),
    experts(8, activation_type="relu"),
    experts(8, activation_type="gelu"),
    experts(8, activation_type="silu"),
    coded_experts(4, 0),
    coded_experts(4, 16),
    coded_experts(4, 16, zero_points=True),
    coded_experts(8, 0),
    coded_experts(4, 32, zero_points=True, width=48),
    case("MoE", TOKENS_OF_EXPERTS, floats("N", 5), weights(5, 32, 8), None, weights(5, 8, 32), k=2, tolerance=2e-4),
    case("GatedAdd", TOKENS, TOKENS, floats("N", "S", 1)),
    case("GatedRMSNorm", TOKENS, weights(8), TOKENS),
    case("LinearAttentionGate", GATES[0], weights(4), weights(4), GATES[1], outputs=2),
    case("LinearAttention", *LINEAR, q_num_heads=2, kv_num_heads=4, outputs=2),
    case("LinearAttention", floats("N", "S", 4), *LINEAR[1:], q_num_heads=1, kv_num_heads=4, outputs=2),
    case("CausalConvWithState", floats("N", 4, "S"), weights(4, 1, 3), weights(4), floats("N", 4, 2), outputs=2),
    case("MRotaryEmbedding", *THREE_POSITIONS, mrope_section=[2, 3, 3], num_heads=2),
    case(
        "MRotaryEmbedding",
        *THREE_POSITIONS,
        mrope_section=[5, 2, 1],
        mrope_layout=1,
        interleaved=1,
        num_heads=2,
        scale=0.5,
    ),
    channels_last_conv("N", "H", "W", 8, channels_last=1, pads=[1, 0, 1, 1]),
    channels_last_conv("N", 8, "H", "W"),
    case("NhwcMaxPool", ints("N", "H", "W", 8, high=256, dtype=U8), kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1),
    case("CDist", floats("N", 5), floats("H", 5), metric="euclidean", tolerance=1e-4),
    case("Inverse", floats("N", "S", "S"), tolerance=1e-3),
]


@pytest.mark.parametrize(("model", "requests", "tolerance"), CASES)
def test_agrees_with_onnx_runtime(device, model, requests, tolerance):
    check(device, model, requests, tolerance)


def spelled_out(example, nodes):
    """Where ONNX Runtime needs a GPU or a late version, ONNX's own nodes, from in0… to out0…, are the reference."""
    model, requests, _ = example.values
    plain = make_model(f"plain () => () {{ {nodes} }}")
    for part in ("input", "output", "initializer"):
        getattr(plain.graph, part).extend(getattr(model.graph, part))
    return pytest.param(model, requests, plain, id=example.id)


def channels_last(x, node):
    return f"first = Transpose<perm=[0, 3, 1, 2]>({x})\n result = {node}\n y = Transpose<perm=[0, 2, 3, 1]>(result)\n"


PIXELS, SCALES, SHIFTS = floats("N", "H", "W", 6), weights(6, low=0.5, high=2), weights(6)
GROUP_NORM = "GroupNormalization<num_groups=2, epsilon=0.01>(first, in1, in2)"
group_norm = functools.partial(case, groups=2, epsilon=0.01)

SPELLED_OUT = [
    spelled_out(case("BiasAdd", TOKENS, weights(32), TOKENS), "out0 = Sum(in0, in1, in2)"),
    spelled_out(
        case("GemmFastGelu", TOKENS, weights(32, 6), weights(6)),
        'product = MatMul(in0, in1)\n sum = Add(product, in2)\n out0 = Gelu<approximate="tanh">(sum)',
    ),
    spelled_out(
        case("NhwcConv", PIXELS, weights(4, 3, 2, 3), weights(4), group=2, pads=[1, 0, 1, 1], strides=[2, 1]),
        "w = Transpose<perm=[0, 3, 1, 2]>(in1)\n"
        + channels_last("in0", "Conv<group=2, pads=[1, 0, 1, 1], strides=[2, 1]>(first, w, in2)")
        + "out0 = Identity(y)",
    ),
    spelled_out(
        group_norm("GroupNorm", PIXELS, SCALES, SHIFTS, activation=1),
        channels_last("in0", GROUP_NORM) + "gate = Sigmoid(y)\n out0 = Mul(y, gate)",
    ),
    spelled_out(
        group_norm("GroupNorm", floats("N", 6, "H", "W"), SCALES, SHIFTS, activation=0, channels_last=0),
        f"first = Identity(in0)\n out0 = {GROUP_NORM}",
    ),
    spelled_out(
        group_norm("SkipGroupNorm", PIXELS, SCALES, SHIFTS, PIXELS, weights(6, high=3), activation=0, outputs=2),
        "out1 = Sum(in0, in3, in4)\n" + channels_last("out1", GROUP_NORM) + "out0 = Identity(y)",
    ),
    spelled_out(
        group_norm("SkipGroupNorm", PIXELS, SCALES, SHIFTS, floats("N", 6), activation=0),
        "axes = Constant<value_ints=[1, 2]>()\n skip = Unsqueeze(in3, axes)\n sum = Add(in0, skip)\n"
        + channels_last("sum", GROUP_NORM)
        + "out0 = Identity(y)",
    ),
    spelled_out(
        case("GatedRMSNorm", TOKENS, weights(32), TOKENS, activation="sigmoid", epsilon=0.1),
        "y = SimplifiedLayerNormalization<epsilon=0.1>(in0, in1)\n gate = Sigmoid(in2)\n out0 = Mul(y, gate)",
    ),
    spelled_out(case("MemcpyToHost", TOKENS, domain=""), "out0 = Identity(in0)"),
    spelled_out(case("MemcpyFromHost", TOKENS, domain=""), "out0 = Identity(in0)"),
]


@pytest.mark.parametrize(("model", "requests", "plain"), SPELLED_OUT)
def test_agrees_with_its_spelled_out_form(device, model, requests, plain):
    check(device, model, requests, 2e-5, lambda _: onnx_runtime(plain))


@pytest.mark.parametrize(
    ("example", "name", "value"),
    [
        (group_query(QUERIES, KEYS, PAST), "kv_cache_bit_width", 8),
        (nbits(4), "weight_prepacked", 1),
        (bnb4(1), "transB", 0),
        (nbits(4), "block", 1),
        (case("Gelu", TOKENS), "from_a_later_release", 1),
    ],
)
def test_an_attribute_that_may_change_the_result_is_never_ignored(example, name, value):
    model = example.values[0]
    model.graph.node[0].attribute.append(onnx.helper.make_attribute(name, value))
    with pytest.raises(precast.Unsupported, match=f"'{name}'"):
        open_session(model)


@pytest.mark.parametrize(("model", "requests", "tolerance"), CASES)
def test_opens_with_the_defaults_that_onnx_runtime_writes_out(tmp_path, model, requests, tolerance):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    check("cpu", onnx.load(tmp_path / "saved.onnx"), requests[:1], tolerance)


@pytest.mark.parametrize("both_ways", [0, 1])
def test_relative_position_bias_is_t5s(device, both_ways):
    table, length = weights(32, 3), given(lambda **_: 150)
    example = case("RelativePositionBias", table, length, length, max_distance=128, is_bidirectional=both_ways)
    model, requests, _ = example.values
    # The least distance in each bucket, for 32 buckets and for 16.
    starts = [
        [*range(17), 19, 21, 24, 27, 31, 35, 40, 46, 52, 59, 67, 77, 87, 99, 113],
        [*range(9), 12, 16, 23, 32, 46, 64, 91],
    ]
    back = np.arange(150)[:, None] - np.arange(150)
    buckets = np.searchsorted(starts[both_ways], abs(back) if both_ways else back.clip(0), "right") - 1
    expected = table.reshape(3, 32)[None, :, buckets + 16 * both_ways * (back < 0)]
    np.testing.assert_array_equal(open_session(model, device).run(None, requests[0])[0], expected, strict=True)


@pytest.mark.parametrize("fused", [False, True])
def test_experts_with_a_third_weight_are_those_with_two_halves(device, fused):
    gate, linear, down = weights(5, 8, 32), weights(5, 8, 32, low=0), weights(5, 32, 8)
    layers = [np.concatenate([gate, linear], 1), None, down] if fused else [gate, None, down, None, linear]
    activation = {"activation_type": "swiglu", "swiglu_fusion": 2} if fused else {"activation_type": "silu"}
    model, requests, _ = case("MoE", TOKENS_OF_EXPERTS, floats("N", 5), *layers, k=2, **activation).values
    interleaved = np.stack([gate, linear], 2).reshape(5, 16, 32)
    activation = {"activation_type": "swiglu", "swiglu_fusion": 1}
    plain = case("MoE", TOKENS_OF_EXPERTS, floats("N", 5), interleaved, None, down, k=2, **activation).values[0]
    check(device, model, requests, 2e-4, lambda _: onnx_runtime(plain))


def test_experts_that_may_be_packed_for_other_kernels_are_refused():
    model = coded_experts(4, 16).values[0]
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    with pytest.raises(precast.Unsupported, match="'weights_prepacked' at 0"):
        open_session(model)


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (coded_experts(4, 16, block_size=32), "the scales has size 2, but must have size 1"),
        (case("MRotaryEmbedding", *THREE_POSITIONS, mrope_section=[1, 1, 1], num_heads=2), "mrope_section.*3 and 8"),
        (case("MRotaryEmbedding", *THREE_POSITIONS, num_heads=2), "mrope_section"),
    ],
)
def test_attributes_that_do_not_fit_the_weights_are_errors(example, message):
    with pytest.raises(precast.Error, match=message):
        open_session(example.values[0])


def test_a_model_saved_for_one_kind_of_cpu_says_so():
    model = operator_cases.case("ReorderInput", floats(1, 8, 2, 2), domain="com.microsoft.nchwc").values[0]
    with pytest.raises(precast.Unsupported, match=r"ReorderInput.*use the original.*ORT_ENABLE_EXTENDED"):
        open_session(model)
