"""One model's cases on the CPU in fp32, in turns with ONNX Runtime on the same number of threads."""

import statistics
import time
from argparse import Namespace
from typing import Any

import cases
import compare
import onnxruntime
import timing

ROUNDS, RUNS = 6, 10
# Long enough for the other engine's threads to stop spinning.
PAUSE_SECONDS = 0.3


def measure_model(args: Namespace, model: str, chosen: list[str]) -> dict[str, dict[str, Any]]:
    path = cases.model_path(args.folder, model, half=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = args.threads
    peer = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    engine = timing.Engine(args.build, path, device="cpu", threads=str(args.threads), cache_mode="off")
    rows = {}
    for case in chosen:
        feed = cases.read_prepared(args.folder, case).requests[0]
        request, ours, theirs = engine.request(feed), [], []
        for _ in range(ROUNDS):
            time.sleep(PAUSE_SECONDS)
            ours += engine.time([request], RUNS)
            time.sleep(PAUSE_SECONDS)
            for _ in range(RUNS):
                start = time.perf_counter()
                expected = peer.run(None, feed)
                theirs.append(1e6 * (time.perf_counter() - start))
        rows[case] = {
            "microseconds": statistics.median(ours),
            "peer": statistics.median(theirs),
            "error": compare.relative_error(engine.output(0), expected[0]),
        }
    engine.close()
    return rows
