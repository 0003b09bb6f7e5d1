"""One model's cases on the GPU in fp16, all from one engine."""

import json
import statistics
import subprocess
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import cases
import compare
import numpy as np
import timing

Row = dict[str, Any]


def as_fp16(model: str, feed: cases.Feed) -> cases.Feed:
    if model in cases.MIXED_PRECISION:
        return feed
    return {name: x.astype(np.float16) if x.dtype == np.float32 else x for name, x in feed.items()}


def shape_text(feed: cases.Feed) -> str:
    return ",".join(f"{name}:{'x'.join(map(str, x.shape))}" for name, x in feed.items())


def build_engine(args: Namespace, model: str, chosen: list[str]) -> tuple[Path, float]:
    path: Path = args.folder / f"{model}.precast"
    command = [args.build / "precast", "build", cases.model_path(args.folder, model, half=True), "--output", path]
    command += ["--device", "cuda", "--precision", "fp16", *args.flag]
    fixed = [case for case in chosen if cases.is_fixed(case)]
    if args.hints and fixed and not any(map(cases.is_mixed, chosen)):
        shapes = [shape_text(cases.read_prepared(args.folder, case).requests[0]) for case in fixed]
        command += ["--min-shapes", shapes[0], "--opt-shapes", shapes[len(shapes) // 2], "--max-shapes", shapes[-1]]
    start = time.perf_counter()
    with open(args.logs / f"{model}.build.log", "w") as log:
        if subprocess.run([*command, "--log-level", "verbose"], stdout=log, stderr=log, check=False).returncode:
            raise RuntimeError(Path(log.name).read_text()[-1000:])
    return path, time.perf_counter() - start


def python_microseconds(path: Path, feeds: list[cases.Feed]) -> float:
    import precast

    session = precast.InferenceSession(path, providers=["PrecastExecutionProvider"])
    binding = session.io_binding()
    requests = [{name: precast.OrtValue.ortvalue_from_numpy(x, "cuda", 0) for name, x in f.items()} for f in feeds]
    for output in session.get_outputs():
        binding.bind_output(output.name, "cuda", 0)
    times = []
    for i in range(max(2 * len(requests), 60)):
        start = time.perf_counter()
        if i == 0 or len(requests) > 1:
            for name, value in requests[i % len(requests)].items():
                binding.bind_ortvalue_input(name, value)
        session.run_with_iobinding(binding)
        times.append(1e6 * (time.perf_counter() - start))
    return statistics.mean(times[-len(requests) :]) if len(requests) > 1 else statistics.median(times)


def time_stream(engine: timing.Engine, requests: list[timing.Request]) -> Row:
    """Two passes over the requests, the first with no graph yet."""
    first = engine.time(requests, len(requests))
    graphs = engine.counter("live_graphs")
    before = [engine.counter(name) for name in ("launches_replayed", "launches_direct")]
    second = engine.time(requests, len(requests))
    replayed, direct = engine.counter("launches_replayed") - before[0], engine.counter("launches_direct") - before[1]
    return {
        "microseconds": statistics.mean(second),
        "first_pass": statistics.mean(first),
        "slowest_first": max(first),
        "graphs": graphs,
        "replayed_share": replayed / (replayed + direct),
    }


def measure(args: Namespace, engine: timing.Engine, case: str) -> Row:
    model, prepared = cases.model_of(case), cases.read_prepared(args.folder, case)
    feeds = [as_fp16(model, feed) for feed in prepared.requests]
    requests = [engine.request(feed) for feed in feeds]
    engine.renew_context()
    if prepared.chained:
        row = time_stream(engine, timing.decoding_steps(engine, feeds[0], len(cases.sizes(case))))
        logits, peer_error = prepared.chained
        row |= {"chained_error": compare.relative_error(engine.output(0), logits), "peer_chained_error": peer_error}
    elif cases.is_mixed(case):
        row = time_stream(engine, requests)
    else:
        engine.time(requests, 60)
        row = {"microseconds": statistics.median(engine.time(requests, 60))}
    row["working_bytes"] = engine.counter("working_bytes")
    row["weight_bytes"] = engine.counter("weight_bytes")

    errors = []
    for index, expected in prepared.answers.items():
        launches = engine.counter("launches_replayed") + engine.counter("launches_direct")
        engine.time([requests[index]], 1)
        row["launches"] = engine.counter("launches_replayed") + engine.counter("launches_direct") - launches
        errors.append(compare.error(model, [engine.output(i) for i in range(len(expected))], expected))
    row |= {"error": statistics.mean(errors), "peer_error": prepared.peer_error, "card": engine.device_name()}
    if args.profile:
        (args.logs / f"{case.replace(':', '-')}.profile.json").write_text(json.dumps(engine.profile()))
    row["built_in_runs"] = engine.counter("kernels_compiled") + engine.counter("tactics_timed")
    row["python"] = python_microseconds(args.folder / f"{model}.precast", feeds)
    return row


def measure_model(args: Namespace, model: str, chosen: list[str]) -> dict[str, Row]:
    path, seconds = build_engine(args, model, chosen)
    engine = timing.Engine(args.build, path)
    try:
        return {case: measure(args, engine, case) | {"build_seconds": seconds} for case in chosen}
    finally:
        engine.close()
