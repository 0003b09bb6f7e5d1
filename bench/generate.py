"""Language models on a GPU in fp16: one step through a session, the generator's step, and its rate under traffic.

    python generate.py FOLDER [--size 1.2b|8b] [--int4|--fp8] [--only STAGE...] [--ways WAY...] [--peer] [--steps N]

`write` makes the model, `build` its two engine files, and `time` prints microseconds.
docs/performance.md has the method.
"""

import argparse
import collections
import random
import resource
import threading
import time
from pathlib import Path
from typing import Any

import cliffs
import numpy as np
import torch
from decoder_model import ROOM, SIZES, as_int4_holds, seeded_weights, torch_decoder, write_decoder
from stock import error, graph_us, median_us

import precast

FILLED, BATCHES, BYTES_PER_MICROSECOND = 1024, (1, 16, 64), 3e6
REQUESTS, AT_A_TIME = 1000, 128
STAGES = ("write", "build", "time")
SAMPLED = {"temperature": 0.8, "top_p": 0.95}


def time_session(args: argparse.Namespace) -> None:
    sizes, device = SIZES[args.size], args.device
    weights = seeded_weights(sizes, device)
    weights = as_int4_holds(sizes, weights) if args.int4 else weights
    session = precast.InferenceSession(args.folder / "session.precast")
    print(f"weights on the device: {session.stats()['weight_bytes'] >> 20} MiB")
    for batch, length, past in [*((batch, 1, FILLED) for batch in args.batches), (1, ROOM, 0)]:
        ids = torch.randint(sizes.words, (batch, length), device=device)
        caches = [
            torch.randn(batch, sizes.groups, ROOM, sizes.head, device=device, dtype=torch.half) for _ in sizes.caches
        ]
        step = torch_decoder(sizes, weights, past)
        expected = step(ids, *[cache.clone() for cache in caches]).float()
        logits = torch.empty_like(expected, dtype=torch.half)
        feed = {"input_ids": ids, "lengths": torch.full([batch], past + length - 1, dtype=torch.int32, device=device)}
        feed |= {f"past.{name}": cache for name, cache in zip(sizes.caches, caches, strict=True)}
        binding = session.io_binding()
        binding.bind_cpu_input("total", np.array(past + length, np.int32))
        for name, tensor in feed.items():
            binding.bind_ortvalue_input(name, tensor)
            if name.startswith("past"):
                binding.bind_ortvalue_output(name.replace("past", "present"), tensor)
        binding.bind_ortvalue_output("logits", logits)
        binding.synchronize_inputs()
        row: dict[str, float] = {"session": median_us(lambda b=binding: session.run_with_iobinding(b))}  # type: ignore[misc]
        row["memory floor"] = sizes.bytes_read(batch * past, args.int4) / BYTES_PER_MICROSECOND
        if args.peer:
            row["peer"] = graph_us(torch.compile(step, dynamic=False), (ids, *caches))
        figures = ", ".join(f"{name} {value:.0f}" for name, value in row.items())
        print(f"{batch} x {length} after {past}: {figures}; differs from PyTorch by {error(logits, expected):.2g}")
        if args.steps:
            cliffs.print_kinds(session.profile(feed | {"total": np.array(past + length, np.int32)}), args.steps)


def prompt_of(args: argparse.Namespace, length: int) -> list[int]:
    return list(np.random.randint(SIZES[args.size].words, size=length))


def step_us(args: argparse.Namespace, generator: precast.Generator, batch: int, filled: int, **settings: Any) -> float:
    """Between tokens, while all of the batch are decoding with about `filled` tokens each."""
    times: dict[object, list[float]] = collections.defaultdict(list)
    prompts = [prompt_of(args, filled - 64) for _ in range(batch)]
    requests = generator.submit(
        prompts, lambda request, _: times[request].append(time.perf_counter()), max_new_tokens=150, **settings
    )
    for request in requests:
        request.result()
    last = times[requests[-1]]
    return 1e6 * (last[90] - last[10]) / 80


def prompt_us(args: argparse.Namespace, generator: precast.Generator) -> float:
    """For each token of prompts that fill their steps."""
    prompts = [prompt_of(args, 512) for _ in range(32)]
    start = time.perf_counter()
    generator.generate(prompts, max_new_tokens=1)
    return 1e6 * (time.perf_counter() - start) / (32 * 512)


def time_traffic(args: argparse.Namespace, generator: precast.Generator) -> None:
    """A new request comes as soon as one ends."""
    draw = random.Random(0)
    lengths = [(min(int(draw.lognormvariate(5.3, 0.8)) + 8, 1500), draw.randint(16, 256)) for _ in range(args.requests)]
    prompts = [prompt_of(args, length) for length, _ in lengths]
    generated = sum(count for _, count in lengths)
    filled = sum(count * (length + count / 2) for length, count in lengths) / generated
    ideal = generated * step_us(args, generator, AT_A_TIME, int(filled)) / AT_A_TIME
    ideal += sum(length for length, _ in lengths) * prompt_us(args, generator)
    places, requests, memory = threading.Semaphore(AT_A_TIME), [], []
    start = time.perf_counter()
    for i, (prompt, (_, count)) in enumerate(zip(prompts, lengths, strict=True)):
        places.acquire()
        requests += generator.submit(
            [prompt], lambda own, _: places.release() if own.reply.finish_reason else None, max_new_tokens=count
        )
        if i in (args.requests // 3, args.requests - 1):
            memory.append(
                (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10, generator.stats()["working_bytes"] >> 20)
            )
    assert sum(len(request.result().tokens) for request in requests) == generated
    seconds = time.perf_counter() - start
    share = ideal / 1e6 / seconds
    print(f"{args.requests} requests: {generated / seconds:.0f} new tokens/s, {share:.0%} of what the steps allow")
    print(f"MiB on the host and of working memory, a third of the way and at the end: {memory}")


def open_generator(args: argparse.Namespace, name: str, **options: Any) -> precast.Generator:
    return precast.Generator(args.folder / name, cache_tokens=AT_A_TIME * 1280, **options)


def time_generator(args: argparse.Namespace) -> None:
    with open_generator(args, "generator.precast") as generator:
        for batch in args.batches:
            greedy, sampled = (step_us(args, generator, batch, FILLED, **settings) for settings in ({}, SAMPLED))
            print(f"generator at batch {batch}: greedy {greedy:.0f}, with top-p {sampled:.0f}")
        if args.requests:
            time_traffic(args, generator)


def write(args: argparse.Namespace) -> None:
    sizes, path = SIZES[args.size], args.folder / ("fp16.onnx" if args.fp8 else "model.onnx")
    write_decoder(path, sizes, seeded_weights(sizes, args.device), args.int4)
    if args.fp8:
        length = 16
        sample: dict[str, Any] = {
            "input_ids": np.array([prompt_of(args, length)]),
            "lengths": [length - 1],
            "total": length,
        }
        sample |= {f"past.{name}": np.zeros((1, sizes.groups, 0, sizes.head)) for name in sizes.caches}
        precast.quantize(path, args.folder / "model.onnx", to="fp8", samples=[sample])


def build_session(args: argparse.Namespace) -> None:
    precast.build(args.folder / "model.onnx", args.folder / "session.precast", precision="fp16", device=args.device)


def build_generator(args: argparse.Namespace) -> None:
    with open_generator(args, "model.onnx", context_length=ROOM, precision="fp16", device=args.device) as generator:
        generator.save(args.folder / "generator.precast")


WAYS = {"session": (build_session, time_session), "generator": (build_generator, time_generator)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", choices=SIZES, default="1.2b")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--int4", action="store_true", help="weights as MatMulNBits")
    form.add_argument("--fp8", action="store_true", help="products as `precast quantize --to fp8` writes them")
    parser.add_argument("--only", choices=STAGES, nargs="+", default=STAGES)
    parser.add_argument("--ways", choices=WAYS, nargs="+", default=list(WAYS))
    parser.add_argument("--batches", type=int, nargs="*", default=BATCHES)
    parser.add_argument("--requests", type=int, default=REQUESTS)
    parser.add_argument("--peer", action="store_true", help="also times torch.compile in a CUDA graph")
    parser.add_argument("--steps", type=int, default=0, help="prints this many kinds of step, by time above the floor")
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    torch.set_grad_enabled(False)
    if "write" in args.only:
        write(args)
    for way in args.ways:
        build, measure = WAYS[way]
        if "build" in args.only:
            start = time.perf_counter()
            build(args)
            print(f"the {way}'s engine builds in {time.perf_counter() - start:.0f} s")
        if "time" in args.only:
            measure(args)


if __name__ == "__main__":
    main()
