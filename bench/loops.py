"""On a GPU: what a trip of a Loop costs, beside the same kernels written out in one graph.

    python bench/loops.py

The body is one or more layers of 256 units. The loop ends by a count, or by a condition on its data.
Times are microseconds for a trip.
"""

import argparse
import statistics
import time

import numpy as np
import onnx.parser

import precast

WIDTH, TRIPS, DEPTHS = 256, 200, (1, 8, 100)
STATE = f"float16[8,{WIDTH}]"


def layers(depth: int) -> str:
    """From h0 to h{depth}."""
    return " ".join(f"p{i} = MatMul(h{i}, w) h{i + 1} = Tanh(p{i})" for i in range(depth))


def loop(depth: int, by_data: bool) -> str:
    condition = "Greater(less, zero)" if by_data else "Identity(c)"
    return f"""rest, y = Loop(trips, yes, left, h)
        <body = b (int64 i, bool c, float l, h0) => (bool d, less, h{depth}) {{
        less = Sub(l, one) d = {condition} {layers(depth)} }}>"""


def run_us(nodes: str, trips: int) -> float:
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 21]>
        g ({STATE} h, float left) => ({STATE} y)
        <int64 trips = {{{trips}}}, bool yes = {{1}}, float one = {{1}}, float zero = {{0}}> {{ {nodes} }}""")
    draw = np.random.default_rng(0)
    model.graph.initializer.append(onnx.numpy_helper.from_array(draw.normal(0, 0.1, (WIDTH, WIDTH)).astype("f2"), "w"))
    session = precast.InferenceSession(model.SerializeToString(), device="cuda", tuning_seconds=0)
    feed = {"h": draw.normal(size=(8, WIDTH)).astype("f2"), "left": np.array(trips, np.float32)}
    times = []
    for _ in range(15):
        start = time.perf_counter()
        session.run(None, feed)
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def trip_us(nodes: str) -> float:
    """A longer loop less a shorter one, which leaves out what a run costs."""
    return (run_us(nodes, 2 * TRIPS) - run_us(nodes, TRIPS)) / TRIPS


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    short, long = (run_us(f"h0 = Identity(h) {layers(n)} y = Identity(h{n})", 0) for n in (TRIPS, 2 * TRIPS))
    layer = (long - short) / TRIPS
    for depth in DEPTHS:
        counted, by_data = (trip_us(loop(depth, by_data)) for by_data in (False, True))
        print(f"{depth:3} layers: written out {depth * layer:.1f}, counted {counted:.1f}, by its data {by_data:.1f}")


if __name__ == "__main__":
    main()
