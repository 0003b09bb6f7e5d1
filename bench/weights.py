"""Measures swaps of weights on a GPU. It uses the models and samples that `workloads.py` writes.

python weights.py FOLDER [build] [swap] [traffic] [share] [MODEL...]

The first four use BERT in fp16; `traffic=SECONDS` stops early. Each MODEL, such as resnet50, is built with zero biases
and unit norms; a frozen swap of all its weights is then compared with a fresh build. That also runs without a GPU.
"""

import ctypes
import gc
import resource
import statistics
import sys
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

import compare
import numpy as np
import onnx
from cases import Array

import precast

MIB = 1 << 20
THREADS, SWAPS = 8, 1000
Weights = dict[str, Array]


def free_bytes() -> int:
    gc.collect()
    driver, context, free = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_size_t()
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    driver.cuCtxPushCurrent_v2(context)
    if driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(ctypes.c_size_t())):
        raise RuntimeError("the driver gives no count of free memory")
    driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    return free.value


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def open_session(path: Path, **options: Any) -> precast.InferenceSession:
    return precast.InferenceSession(path, precision="fp16", tuning_seconds=0, **options)


def sample(folder: Path, name: str) -> Weights:
    return dict(np.load(folder / f"{name}.npz"))


def learned_weights(model: onnx.ModelProto) -> Weights:
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    return {name: array for name, array in arrays.items() if array.dtype.kind == "f" and array.size > 1}


def tuned(weights: Weights, seed: int) -> Weights:
    """Each moves by about a tenth, as in fine-tuning. The noise repeats, since drawing it all takes seconds."""
    noise = np.random.default_rng(seed).standard_normal(100_003, np.float32)
    moved = {}
    for name, old in weights.items():
        change = np.resize(noise, old.shape) * np.float32(0.1)
        new = old * (1 + change) if old.flat[:1000].any() else change / 4
        moved[name] = new.astype(old.dtype)
    return moved


def untrained(weights: Weights) -> Weights:
    """Zeros for the biases, and ones for the norms' gains."""
    return {name: np.full_like(old, old.min() > 0) for name, old in weights.items() if old.ndim == 1 and old.size > 4}


def write_with(model: onnx.ModelProto, weights: Weights, path: Path) -> Path:
    for tensor in model.graph.initializer:
        if tensor.name in weights:
            tensor.CopyFrom(onnx.numpy_helper.from_array(weights[tensor.name], tensor.name))
    onnx.save(model, path)
    return path


def on_device(weights: Weights) -> dict[str, precast.OrtValue]:
    return {name: precast.OrtValue.ortvalue_from_numpy(array, "cuda") for name, array in weights.items()}


def last_layer(model: onnx.ModelProto, weights: Weights) -> Weights:
    read = {name for node in model.graph.node if "/layer.11/" in node.name for name in node.input}
    return {name: array for name, array in weights.items() if name in read}


def milliseconds(session: precast.InferenceSession, weights: Any) -> float:
    start = time.perf_counter()
    session.update_weights(weights)
    return 1e3 * (time.perf_counter() - start)


class Bert:
    def __init__(self, folder: Path) -> None:
        self.path, self.other = folder / "bert.onnx", folder / "bert.last-layer.onnx"
        self.feed = sample(folder, "bert")
        self.model = onnx.load(self.path)
        self.versions = [learned_weights(self.model)]
        self.versions.append(tuned(self.versions[0], 1))
        self.last = last_layer(self.model, self.versions[1])

    def build(self) -> None:
        """Fills the cache, so that the others take little time."""
        open_session(self.path)
        open_session(write_with(self.model, self.last, self.other))

    def swap(self) -> None:
        session, versions = open_session(self.path, cache_mode="frozen"), list(map(on_device, self.versions))
        session.run(None, self.feed)
        times = [milliseconds(session, versions[turn % 2]) for turn in range(1, 11)]
        print(f"all of BERT from the device: {statistics.median(times):.1f} ms; the first time {times[0]:.1f} ms")
        times = [milliseconds(session, self.versions[turn % 2]) for turn in range(1, 4)]
        print(f"all of BERT from the host: {statistics.median(times):.1f} ms")
        last = on_device(self.last)
        print(f"one layer from the device: {statistics.median(milliseconds(session, last) for _ in range(5)):.1f} ms")

    def traffic(self, seconds: float = float("inf")) -> None:
        session, versions = open_session(self.path, cache_mode="frozen"), list(map(on_device, self.versions))
        answers = {}
        for number, version in enumerate(versions):
            session.update_weights(version)
            answers[session.run(None, self.feed)[0].tobytes()] = f"version {number}"
        counts = [Counter[str]() for _ in range(THREADS)]
        warm, done = threading.Barrier(THREADS + 1), threading.Event()

        def ask(count: Counter[str]) -> None:
            binding = session.io_binding()
            for name, array in self.feed.items():
                binding.bind_cpu_input(name, array)
            binding.bind_output("hidden")
            for _ in range(3):
                session.run_with_iobinding(binding)
            warm.wait()
            while not done.is_set():
                try:
                    session.run_with_iobinding(binding)
                    count[answers.get(binding.copy_outputs_to_cpu()[0].tobytes(), "mixed")] += 1
                except precast.Error:
                    count["failed"] += 1

        threads = [threading.Thread(target=ask, args=(count,)) for count in counts]
        for thread in threads:
            thread.start()
        warm.wait()
        try:
            session.update_weights(versions[1])
            captures, free, resident, start = (
                session.stats()["graph_captures"],
                free_bytes(),
                resident_bytes(),
                time.time(),
            )
            swaps = 0
            while swaps < SWAPS and time.time() - start < seconds:
                session.update_weights(versions[swaps % 2])
                swaps += 1
            grown = (free - free_bytes()) / MIB, (resident_bytes() - resident) / MIB
        finally:
            done.set()
            for thread in threads:
                thread.join()
        print(
            f"{swaps} swaps under {THREADS} threads in {time.time() - start:.1f} s: {dict(sum(counts, Counter()))};",
            f"graph_captures +{session.stats()['graph_captures'] - captures};",
            f"memory {grown[0]:+.0f} MiB on the device, {grown[1]:+.0f} MiB on the host",
        )

    def share(self) -> None:
        first = open_session(self.path)
        first.run(None, self.feed)
        size = first.stats()["weight_bytes"]
        for how in ("built", "swapped"):
            free = free_bytes()
            second = open_session(self.other if how == "built" else self.path)
            if how == "swapped":
                second.update_weights(self.last)
            added = free - free_bytes()
            print(f"BERT with another last layer, {how}: +{added / MIB:.1f} MiB, {added / size:.1%} of its weights")
            del second


def compare_with_build(folder: Path, name: str) -> None:
    feed, model = sample(folder, name), onnx.load(folder / f"{name}.onnx")
    old = learned_weights(model)
    path = write_with(model, untrained(old), folder / f"{name}.untrained.onnx")
    before = open_session(path).run(None, feed)
    session = open_session(path, cache_mode="frozen")
    # A detector's anchors and scales are not learned.
    new = tuned({key: array for key, array in old.items() if array.size > 4}, 1)
    session.update_weights(on_device(new) if len(session.get_providers()) > 1 else new)
    expected = open_session(write_with(model, new, folder / f"{name}.tuned.onnx")).run(None, feed)
    errors = [compare.error(name, found, expected) for found in (session.run(None, feed), before)]
    print(f"{name}: {errors[0]:.1e} from a fresh build after the swap, and {errors[1]:.1e} before")


def main(folder: Path, words: list[str]) -> None:
    measures = ("build", "swap", "traffic", "share")
    bert = None
    for word in words or measures:
        name, _, seconds = word.partition("=")
        if name in measures:
            bert = bert or Bert(folder)
            getattr(bert, name)(*([float(seconds)] if seconds else []))
        else:
            compare_with_build(folder, name)
        sys.stdout.flush()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
