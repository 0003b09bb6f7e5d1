"""Writes a small image classifier with seeded weights: two convolutions, attention and a linear layer.

python examples/make_model.py demo.onnx
"""

import sys

import numpy as np
import onnx
import onnx.parser

MODEL = """
<ir_version: 9, opset_import: ["": 18]>
demo (float[batch, 3, 32, 32] image) => (float[batch, 10] probabilities)
<int64[3] as_rows = {0, 64, -1}, int64[4] as_heads = {0, 0, 2, 32}, int64[3] as_tokens = {0, 0, 64},
 int64[1] token_axis = {1}, float scale = {0.1768}>
{
    edges = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (image, conv1)
    active = Relu(edges)
    features = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (active, conv2)
    rows = Reshape(features, as_rows)
    tokens = Transpose <perm = [0, 2, 1]> (rows)

    normal = LayerNormalization(tokens, gain)
    q = MatMul(normal, to_q)
    k = MatMul(normal, to_k)
    v = MatMul(normal, to_v)
    q_heads = Reshape(q, as_heads)
    k_heads = Reshape(k, as_heads)
    v_heads = Reshape(v, as_heads)
    queries = Transpose <perm = [0, 2, 1, 3]> (q_heads)
    keys = Transpose <perm = [0, 2, 3, 1]> (k_heads)
    values = Transpose <perm = [0, 2, 1, 3]> (v_heads)
    products = MatMul(queries, keys)
    scores = Mul(products, scale)
    weights = Softmax(scores)
    mixed = MatMul(weights, values)
    by_token = Transpose <perm = [0, 2, 1, 3]> (mixed)
    context = Reshape(by_token, as_tokens)
    update = MatMul(context, to_update)
    updated = Add(tokens, update)

    pooled = ReduceMean <keepdims = 0> (updated, token_axis)
    logits = MatMul(pooled, to_classes)
    probabilities = Softmax(logits)
}
"""

WEIGHTS: dict[str, tuple[int, ...]] = {
    "conv1": (32, 3, 3, 3),
    "conv2": (64, 32, 3, 3),
    "gain": (64,),
    **dict.fromkeys(("to_q", "to_k", "to_v", "to_update"), (64, 64)),
    "to_classes": (64, 10),
}


def make_model() -> onnx.ModelProto:
    model, random = onnx.parser.parse_model(MODEL), np.random.default_rng(0)
    for name, shape in WEIGHTS.items():
        values = random.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:])) ** np.float32(0.5)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    for node in model.graph.node:
        node.name = node.output[0]
    return model


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(f"usage: {sys.argv[0]} PATH")
    onnx.save(make_model(), sys.argv[1])
