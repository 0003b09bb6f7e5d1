"""Times forests against ONNX Runtime on the CPU, from NumPy to NumPy: `python bench/classical.py [--device cuda]`.

The first use trains them, which needs scikit-learn, XGBoost, skl2onnx and onnxmltools.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import precast

FEATURES = 32
MODELS = ("random_forest", "xgboost")


def train(name: str, path: Path) -> None:
    from sklearn.datasets import make_classification

    x, y = make_classification(4000, FEATURES, n_informative=16, n_classes=3, random_state=0)
    if name == "random_forest":
        from skl2onnx import to_onnx
        from sklearn.ensemble import RandomForestClassifier

        model = to_onnx(RandomForestClassifier(random_state=0).fit(x, y), x[:1].astype("f4"), options={"zipmap": False})
    else:
        from onnxmltools import convert_xgboost
        from onnxmltools.convert.common.data_types import FloatTensorType
        from xgboost import XGBClassifier

        model = convert_xgboost(XGBClassifier().fit(x, y), initial_types=[("X", FloatTensorType([None, FEATURES]))])
    path.write_bytes(model.SerializeToString())


def median_microseconds(session: Any, requests: list[dict[str, Any]]) -> float:
    """The requests differ, so that no branch predictor learns the paths."""
    times = []
    for request in requests[:1] + requests:
        start = time.perf_counter()
        session.run(None, request)
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1, help="for both; 0 for all cores")
    parser.add_argument("--folder", type=Path, default=Path(__file__).resolve().parents[1] / "build" / "workloads")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = args.threads
    print("| model | rows | Precast, µs | ONNX Runtime, µs | largest difference |\n|---|---|---|---|---|")
    for name in MODELS:
        if not (path := args.folder / f"{name}.onnx").exists():
            train(name, path)
        ours = precast.InferenceSession(path, device=args.device, threads=args.threads)
        peer = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        for rows, count in (1, 500), (100, 50), (10_000, 5):
            requests = [{"X": x} for x in 2 * np.random.default_rng(0).standard_normal((count, rows, FEATURES), "f4")]
            difference = np.abs(ours.run(None, requests[0])[1] - peer.run(None, requests[0])[1]).max()
            times = " | ".join(f"{median_microseconds(session, requests):.0f}" for session in (ours, peer))
            print(f"| {name} | {rows} | {times} | {difference:.1g} |", flush=True)


if __name__ == "__main__":
    main()
