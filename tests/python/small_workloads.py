"""The benchmark's models with their real widths, but few layers and small inputs.

Each function fills a Graph, and gives its outputs and some requests.
"""

import numpy as np
from graphs import Graph
from onnx import TensorProto


def layer_norm(g, x, width):
    return g.LayerNormalization(x, g.random.uniform(0.8, 1.2, width), g.weights(width, fan_in=100))


def gelu(g, x):
    return g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, np.sqrt(2))), 1.0)), 0.5)


def heads(g, x, size):
    return g.Transpose(g.Reshape(x, [0, 0, -1, size]), perm=[0, 2, 1, 3])


def attend(g, q, k, v, size, keep=None):
    """As PyTorch exports scaled_dot_product_attention, with the heads joined again."""
    scores = g.MatMul(g.Mul(q, size**-0.25), g.Mul(g.Transpose(k, perm=[0, 1, 3, 2]), size**-0.25))
    weights = g.Softmax(g.Add(scores, g.Where(keep, 0.0, -np.inf)) if keep else scores)
    weights = g.Where(g.IsNaN(weights), 0.0, weights) if keep else weights
    return g.Reshape(g.Transpose(g.MatMul(weights, v), perm=[0, 2, 1, 3]), [0, 0, -1])


def self_attention(g, x, width, keep=None):
    q, k, v = (heads(g, g.linear(x, width, width), width // 12) for _ in "qkv")
    return g.linear(attend(g, q, k, v, width // 12, keep), width, width)


def feed_forward(g, x, width):
    return g.linear(gelu(g, g.linear(x, width, 4 * width)), 4 * width, width)


def rotated(g, x, cos, sin):
    low, high = g.Split(x, axis=-1, num_outputs=2, outputs=2)
    return g.Add(g.Mul(x, cos), g.Mul(g.Concat(g.Neg(high), low, axis=-1), sin))


def bottleneck(g, x, inputs, width, stride):
    y = g.Relu(g.conv(g.Relu(g.conv(x, inputs, width, 1)), width, width, 3, stride))
    return g.Relu(g.Add(g.conv(y, width, 4 * width, 1), g.conv(x, inputs, 4 * width, 1, stride)))


def resnet50(g):
    x = g.Relu(g.conv(g.input("image", ["batch", 3, 64, 64]), 3, 64, 7, 2))
    x = bottleneck(g, g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64, 64, 2)
    return [g.linear(g.Flatten(g.GlobalAveragePool(x)), 256, 1000)], [g.feed(batch=1), g.feed(batch=3)]


def vit(g):
    patches = g.conv(g.input("image", ["batch", 3, 64, 64]), 3, 768, 16, 16, pad=0)
    first = g.Expand(g.weights(1, 1, 768), g.Concat(g.Shape(patches, end=1), [1, 1], axis=0))
    x = g.Concat(first, g.Transpose(g.Reshape(patches, [0, 0, -1]), perm=[0, 2, 1]), axis=1)
    x = g.Add(x, g.weights(1, 17, 768))
    x = g.Add(x, self_attention(g, layer_norm(g, x, 768), 768))
    x = g.Add(x, feed_forward(g, layer_norm(g, x, 768), 768))
    return [g.linear(g.Gather(layer_norm(g, x, 768), 0, axis=1), 768, 1000)], [g.feed(batch=1), g.feed(batch=3)]


def encoder(g, width):
    ids, mask = (g.input(name, ["batch", "length"], np.int64) for name in ("ids", "mask"))
    positions = g.Slice(g.weights(512, width), [0], g.Shape(ids, start=1), [0])
    x = layer_norm(g, g.Add(g.Gather(g.weights(1000, width), ids), positions), width)
    keep = g.Cast(g.Unsqueeze(mask, [1, 2]), to=TensorProto.BOOL)
    x = layer_norm(g, g.Add(self_attention(g, x, width, keep), x), width)
    x = layer_norm(g, g.Add(feed_forward(g, x, width), x), width)
    return [x], [
        {"ids": g.random.integers(0, 1000, (rows, length)), "mask": (np.arange(length) < used[:, None]) * 1}
        for rows, length, used in [(1, 32, np.array([32])), (3, 70, np.array([70, 9, 64]))]
    ]


def bert(g):
    return encoder(g, 768)


def minilm(g):
    return encoder(g, 384)


def rms_norm(g, x):
    inverse = g.Div(1.0, g.Sqrt(g.Add(g.ReduceMean(g.Pow(x, 2.0), [-1]), 1e-5)))
    return g.Mul(g.Mul(x, inverse), g.random.uniform(0.5, 1.5, 576))


def decoder(g):
    ids, positions = (g.input(name, ["batch", 1], np.int64) for name in ("ids", "positions"))
    past_key, past_value = (g.input(name, ["batch", 3, "past", 64]) for name in ("past_key", "past_value"))
    angles = g.Mul(g.Cast(g.Unsqueeze(positions, [1, 3]), to=TensorProto.FLOAT), 1e4 ** -(np.arange(64) % 32 / 32))
    rotary, table = (g.Cos(angles), g.Sin(angles)), g.weights(2048, 576, fan_in=400)
    x = g.Gather(table, ids)
    h = rms_norm(g, x)
    q, k, v = (heads(g, g.linear(h, 576, width, bias=False), 64) for width in (576, 192, 192))
    present = [g.Concat(past_key, rotated(g, k, *rotary), axis=2), g.Concat(past_value, v, axis=2)]
    k, v = (g.Reshape(g.Expand(g.Unsqueeze(cache, [2]), [3, 1, 1]), [0, 9, -1, 64]) for cache in present)
    x = g.Add(x, g.linear(attend(g, rotated(g, q, *rotary), k, v, 64), 576, 576, bias=False))
    h = rms_norm(g, x)
    gate, up = (g.linear(h, 576, 1536, bias=False) for _ in range(2))
    x = g.Add(x, g.linear(g.Mul(g.Mul(gate, g.Sigmoid(gate)), up), 1536, 576, bias=False))
    return [g.MatMul(rms_norm(g, x), g.Transpose(table)), *present], [
        g.feed(batch=rows, past=past)
        | {"ids": g.random.integers(0, 2048, (rows, 1)), "positions": np.full((rows, 1), past)}
        for rows, past in [(1, 128), (2, 0)]
    ]


def keypoints(g, image):
    """The points of one image, their descriptors and their rotary angles."""
    x = g.MaxPool(g.Relu(g.conv(image, 1, 64, 3)), kernel_shape=[8, 8], strides=[8, 8])
    cells = g.Slice(g.Softmax(g.conv(g.Relu(g.conv(x, 64, 256, 3)), 256, 65, 1), axis=1), [0], [64], [1])
    scores = g.DepthToSpace(cells, blocksize=8, mode="CRD")
    peaks = g.Equal(scores, g.MaxPool(scores, kernel_shape=[9, 9], pads=[4] * 4))
    points = g.Transpose(g.NonZero(g.Squeeze(g.And(peaks, g.Greater(scores, 0.03)), [0, 1])))
    grid = g.Unsqueeze(g.Sub(g.Div(g.Cast(points, to=TensorProto.FLOAT), 32.0), 1.0), [0, 1])
    sampled = g.Transpose(g.Squeeze(g.GridSample(g.conv(x, 64, 256, 1), grid), [2]), perm=[0, 2, 1])
    angles = g.Tile(g.linear(grid, 2, 32, bias=False), [1, 1, 1, 2])
    return points, g.Div(sampled, g.ReduceL2(sampled, [-1])), (g.Cos(angles), g.Sin(angles))


def match_block(g, x, source, rotary=None):
    q, k, v = (heads(g, g.linear(rows, 256, 256), 64) for rows in (x, source, source))
    q, k = (rotated(g, q, *rotary), rotated(g, k, *rotary)) if rotary else (q, k)
    joined = g.Concat(x, g.linear(attend(g, q, k, v, 64), 256, 256), axis=-1)
    return g.Add(x, g.linear(gelu(g, layer_norm(g, g.linear(joined, 512, 512), 512)), 512, 256))


def matcher(g):
    (points0, a, rotary), (points1, b, _) = (keypoints(g, g.input(f"image{i}", [1, 1, 64, 64])) for i in range(2))
    a = match_block(g, match_block(g, a, a, rotary), b)
    similarity = g.Squeeze(g.MatMul(a, g.Transpose(b, perm=[0, 2, 1])), [0])
    assignment = g.Add(g.LogSoftmax(similarity, axis=0), g.LogSoftmax(similarity, axis=1))
    best, back = (g.ArgMax(assignment, axis=axis, keepdims=0) for axis in (1, 0))
    mutual = g.NonZero(g.Equal(g.Gather(back, best), g.Range(0, g.Size(best), 1)))
    return [points0, points1, mutual, g.Gather(best, mutual), assignment], [g.feed(), g.feed()]


def proposals(g, features):
    """Boxes from the best of a 16 x 16 grid of anchors."""
    hidden = g.Relu(g.conv(features, 256, 256, 3))
    scores, chosen = g.TopK(g.Reshape(g.conv(hidden, 256, 1, 1), [-1]), [60], outputs=2)
    offsets = g.Gather(g.Reshape(g.Transpose(g.conv(hidden, 256, 4, 1), perm=[0, 2, 3, 1]), [-1, 4]), chosen)
    shifts, growth = g.Split(offsets, axis=1, num_outputs=2, outputs=2)
    centres = g.Add(g.Gather(np.indices((16, 16)).reshape(2, -1).T * 4.0, chosen), shifts)
    half = g.Mul(g.Exp(g.Min(growth, 1.0)), 6.0)
    boxes = g.Clip(g.Concat(g.Sub(centres, half), g.Add(centres, half), axis=1), 0.0, 63.0)
    kept = g.NonMaxSuppression(g.Unsqueeze(boxes, [0]), g.Unsqueeze(scores, [0, 1]), [20], [0.5])
    return g.Gather(boxes, g.Gather(kept, 2, axis=1))


def pooled_by_level(g, levels, boxes, size):
    small = g.Less(g.Sub(g.Gather(boxes, 2, axis=1), g.Gather(boxes, 0, axis=1)), 12.0)
    pooled = g.ConstantOfShape(g.Concat(g.Shape(boxes, end=1), [256, size, size], axis=0))
    for level, scale, here in zip(levels, (1 / 4, 1 / 8), (small, g.Not(small)), strict=True):
        rows = g.Squeeze(g.NonZero(here), [0])
        shape = {"output_height": size, "output_width": size, "sampling_ratio": 2, "spatial_scale": scale}
        crops = g.RoiAlign(level, g.Gather(boxes, rows), g.Mul(rows, 0), **shape)
        pooled = g.ScatterElements(pooled, g.Expand(g.Unsqueeze(rows, [1, 2, 3]), g.Shape(crops)), crops)
    return pooled


def pasted(g, masks, boxes, height=64, width=64):
    """Resizes each mask to its box, and pads it to the image."""
    body = Graph(parent=g)
    i, again, canvas = body.input("i", [], np.int64), body.input("again", [], bool), body.input("canvas", None)
    low, high = body.Split(body.Cast(body.Gather(boxes, i), to=TensorProto.INT64), num_outputs=2, outputs=2)
    sizes = body.Concat([1], body.Add(body.Sub(high, low), 1), axis=0)
    resized = body.Resize(body.Gather(masks, i), "", "", sizes, mode="linear")
    padded = body.Pad(resized, body.Concat([0], low, [0], body.Sub([height - 1, width - 1], high), axis=0))
    graph = body.graph([body.Identity(again), body.Concat(canvas, padded, axis=0)])
    return g.Loop(g.Gather(g.Shape(boxes), 0), True, np.zeros((0, height, width)), body=graph)


def maskrcnn(g):
    fine = g.Relu(g.conv(g.input("image", [1, 3, 64, 64]), 3, 256, 4, 4, pad=0))
    coarse = g.conv(fine, 256, 256, 1, 2)
    levels = [g.Add(g.conv(fine, 256, 256, 1), g.Resize(coarse, "", [1.0, 1.0, 2.0, 2.0])), coarse]
    boxes = proposals(g, levels[0])
    hidden = g.Relu(g.linear(g.Flatten(pooled_by_level(g, levels, boxes, 7)), 256 * 49, 128))
    scores = g.ReduceMax(g.Softmax(g.linear(hidden, 128, 91)), [1], keepdims=0)
    found = g.Squeeze(g.NonZero(g.Greater(scores, g.input("threshold", []))), [0])
    boxes = g.Gather(boxes, found)
    larger = g.ConvTranspose(pooled_by_level(g, levels, boxes, 7), g.weights(256, 64, 2, 2, fan_in=256), strides=[2, 2])
    masks = g.Sigmoid(g.conv(g.Relu(larger), 64, 1, 1))
    requests = [g.feed() | {"threshold": np.array(threshold, np.float32)} for threshold in (0.03, 1)]
    return [boxes, g.Gather(scores, found), pasted(g, masks, boxes)], requests


DENSE = [resnet50, vit, bert, minilm, decoder]
WORKLOADS = [*DENSE, matcher, maskrcnn]
