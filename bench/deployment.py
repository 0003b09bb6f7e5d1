"""Measures what a deployment sees: a frozen server on unseen shapes, the start from a warm cache, and the cost of
recording ranges and of Python. It uses the models that `run.py --prepare-only` exports.

python deployment.py FOLDER [frozen] [start] [overhead] [unseen]
"""

import hashlib
import json
import multiprocessing
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cases
import numpy as np
import onnx

import precast

PAIRS_RECORDED, PAIRS_SERVED = 10, 1000
COMMAND = Path(precast.__file__).parents[2] / "precast"


def seconds(work: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def image_pair(random: np.random.Generator) -> cases.Feed:
    """As the matcher's workload: a larger textured square gives more keypoints."""
    images = np.zeros((2, 1, 1, 512, 512), np.float32)
    for image, side in zip(images, random.integers(160, 401, 2), strict=True):
        image[..., :side, :side] = random.random((side, side), np.float32)
    return {"image0": images[0], "image1": images[1]}


def digest(folder: Path) -> dict[Path, tuple[int, bytes]]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.stat().st_mtime_ns, hashlib.sha256(path.read_bytes()).digest()) for path in files}


def serve(model: Path, cache: Path) -> dict[str, Any]:
    session = precast.InferenceSession(model, device="cuda", precision="fp16", cache_dir=cache, cache_mode="frozen")
    random = np.random.default_rng(1)
    counts, firsts, repeats = set(), [], []
    for _ in range(PAIRS_SERVED):
        pair = image_pair(random)
        start = time.perf_counter()
        points = session.run(["points0", "points1", "matches"], pair)
        firsts.append(time.perf_counter() - start)
        repeats.append(seconds(session.run, ["points0", "points1", "matches"], pair))
        counts.add((len(points[0]), len(points[1])))
    margins = [1e3 * (3 * repeat + 5e-3 - first) for first, repeat in zip(firsts, repeats, strict=True)]
    return {
        **{name: session.stats()[name] for name in ("builds", "kernels_compiled", "tactics_timed", "graph_captures")},
        "distinct_keypoint_counts": len(counts),
        "median_ms": 1e3 * statistics.median(firsts),
        "slowest_ms": 1e3 * max(firsts),
        "least_margin_ms": min(margins),
        "over_3_repeats_plus_5_ms": {i: 1e3 * firsts[i] for i, margin in enumerate(margins) if margin < 0},
    }


def frozen(models: Path, scratch: Path) -> dict[str, Any]:
    """Builds from recorded ranges. A new process then serves a renamed copy from the cache, made read-only."""
    model, ranges, cache = cases.model_path(models, "matcher", half=True), scratch / "ranges.json", scratch / "cache"
    options: dict[str, Any] = {"device": "cuda", "precision": "fp16", "cache_dir": cache}
    session = precast.InferenceSession(model, record_ranges=ranges, tuning_seconds=0, **options)
    random = np.random.default_rng(0)
    for _ in range(PAIRS_RECORDED):
        session.run(None, image_pair(random))
    del session
    build_seconds = seconds(lambda: precast.build(model, ranges=ranges, **options))
    renamed = Path(shutil.copy(model, scratch / "renamed.onnx"))
    for path in [cache, *cache.rglob("*")]:
        path.chmod(0o555)
    before = digest(cache)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        served = pool.apply(serve, (renamed, cache))
    return {"build_seconds": build_seconds, "cache_unchanged": digest(cache) == before, **served}


def start(models: Path, scratch: Path) -> dict[str, Any]:
    """From the start of a process to its exit after one answer: BERT from the cache, and from an engine file."""
    model, engine = cases.model_path(models, "bert", half=True), scratch / "bert.precast"
    precast.InferenceSession(model, device="cuda", precision="fp16").save(engine)
    flags = ["--device=cuda", "--precision=fp16", "--cache-mode=frozen", "--shapes=*:1x128"]

    def answer(path: Path) -> None:
        subprocess.run([str(COMMAND), "run", str(path), *flags], check=True, capture_output=True)

    return {f"{path.suffix[1:]}_seconds": [seconds(answer, path) for _ in range(3)] for path in (model, engine)}


def overhead(models: Path, scratch: Path) -> dict[str, Any]:
    """Median microseconds of minilm:1x32 through a binding, with and without `record_ranges`, and through `run`."""
    model = cases.model_path(models, "minilm", half=True)
    feed = {name: np.ones((1, 32), np.int64) for name in ("input_ids", "attention_mask")}
    options: dict[str, Any] = {"device": "cuda", "precision": "fp16", "opt_shapes": "*:1x32"}
    plain = precast.InferenceSession(model, **options)
    recording = precast.InferenceSession(model, record_ranges=scratch / "minilm.json", **options)
    calls: dict[str, tuple[Any, ...]] = {"run_us": (plain.run, None, feed)}
    for name, session in (("binding_us", plain), ("recording_us", recording)):
        binding = session.io_binding()
        for input_name, array in feed.items():
            binding.bind_ortvalue_input(input_name, precast.OrtValue.ortvalue_from_numpy(array, "cuda"))
        calls[name] = (session.run_with_iobinding, binding)
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(10):
        for name, call in calls.items():
            times[name] += [seconds(*call) for _ in range(200)]
    return {name: 1e6 * statistics.median(each) for name, each in times.items()}


def unseen(models: Path, scratch: Path) -> dict[str, Any]:
    """What each of 200 new shapes costs beyond its own repeat, in six 3x3 convolutions."""
    random = np.random.default_rng(0)
    layers = " ".join(f"x{i + 1} = Conv<pads=[1,1,1,1]>(x{i}, w{i})" for i in range(6))
    header = '<ir_version: 10, opset_import: ["": 21]> g (float[B,3,48,W] x0) => (float[B,32,48,W] x6)'
    model = onnx.parser.parse_model(f"{header} {{ {layers} }}")
    for i in range(6):
        weight = random.standard_normal((32, 32 if i else 3, 3, 3), np.float32) / 16
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{i}"))
    session = precast.InferenceSession(model.SerializeToString(), device="cuda", precision="fp16", cache_dir=scratch)
    binding = session.io_binding()
    binding.bind_output("x6", "cuda")
    extras = []
    for _ in range(200):
        x = random.standard_normal((random.integers(1, 9), 3, 48, random.integers(90, 481)), np.float32)
        binding.bind_ortvalue_input("x0", precast.OrtValue.ortvalue_from_numpy(x, "cuda"))
        first, *repeats = (seconds(session.run_with_iobinding, binding) for _ in range(3))
        extras.append(1e3 * (first - min(repeats)))
    return {"first_extra_ms": extras[0], "greatest_later_extra_ms": max(extras[1:])}


if __name__ == "__main__":
    parts = {part.__name__: part for part in (frozen, start, overhead, unseen)}
    for name in sys.argv[2:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            print(name, json.dumps(parts[name](Path(sys.argv[1]), Path(folder))), flush=True)
