"""From a model to a server that never builds: record the traffic's shapes, build once, serve frozen.

python deploy.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import onnx

import precast

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
model, ranges, cache = folder / "model.onnx", folder / "ranges.json", folder / "cache"

# A stand-in for your model.
random = np.random.default_rng(0)
layer = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 21]>
    layer (float[batch, 64] x) => (float[batch, 10] y) { logits = MatMul(x, w)  y = Softmax(logits) }
""")
layer.graph.initializer.append(onnx.numpy_helper.from_array(random.standard_normal((64, 10), np.float32), "w"))
onnx.save(layer, model)


def request(batch: int) -> dict[str, np.typing.NDArray[np.float32]]:
    return {"x": random.standard_normal((batch, 64), np.float32)}


# 1. Record typical traffic. Any device will do.
session = precast.InferenceSession(model, device="cpu", cache_mode="off", record_ranges=ranges)
for batch in (8, 8, 8, 1, 32):
    session.run(None, request(batch))
del session

# 2. Build for it, into the cache.
precast.build(model, precision="fp16", ranges=ranges, cache_dir=cache)

# 3. Serve. A miss would be an error here, and a hit runs every shape.
server = precast.InferenceSession(model, precision="fp16", cache_dir=cache, cache_mode="frozen")
(y,) = server.run(None, request(500))
stats = server.stats()
print(f"{y.shape} from {stats['builds']} builds; {stats['runs_out_of_range']} request outside the ranges")
