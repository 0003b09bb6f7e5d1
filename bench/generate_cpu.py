"""A language model's tokens on the CPU, in turns with ONNX Runtime GenAI on the same number of threads.

    python generate_cpu.py FOLDER [--threads N] [--prompts 32 1024] [--rounds N]

FOLDER is what `onnxruntime_genai.models.builder -p fp32 -e cpu` writes. Both decode one sequence greedily.
"""

import argparse
import json
import os
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime_genai

import precast

NEW_TOKENS = 32
# Long enough for the other engine's threads to stop spinning.
PAUSE_SECONDS = 0.3


@dataclass
class Timed:
    tokens: list[int]
    times: list[float]  # at the start, and at each token

    @property
    def prompt_seconds(self) -> float:
        return self.times[1] - self.times[0]

    @property
    def token_seconds(self) -> float:
        return (self.times[-1] - self.times[1]) / (NEW_TOKENS - 1)


def open_peer(folder: Path, threads: int) -> onnxruntime_genai.Model:
    config = onnxruntime_genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    return onnxruntime_genai.Model(config)


def run_peer(model: onnxruntime_genai.Model, prompt: list[int]) -> Timed:
    settings, length = onnxruntime_genai.GeneratorParams(model), len(prompt) + NEW_TOKENS
    settings.set_search_options(do_sample=False, min_length=length, max_length=length)
    generator = onnxruntime_genai.Generator(model, settings)
    times = [time.perf_counter()]
    generator.append_tokens(prompt)
    for _ in range(NEW_TOKENS):
        generator.generate_next_token()
        times.append(time.perf_counter())
    return Timed(generator.get_sequence(0)[len(prompt) :].tolist(), times)


def run_ours(generator: precast.Generator, prompt: list[int]) -> Timed:
    times = [time.perf_counter()]
    (request,) = generator.submit(
        [prompt], lambda *_: times.append(time.perf_counter()), max_new_tokens=NEW_TOKENS, temperature=0, end_tokens=[]
    )
    return Timed(request.result().tokens, times)


def compare(generator: precast.Generator, peer: onnxruntime_genai.Model, length: int, rounds: int) -> None:
    pairs = []
    for turn in range(rounds):
        # Each prompt is new, so that no prefix is reused.
        prompt = np.random.default_rng([length, turn]).integers(100, 10_000, length).tolist()
        time.sleep(PAUSE_SECONDS)
        ours = run_ours(generator, prompt)
        time.sleep(PAUSE_SECONDS)
        pairs.append((ours, run_peer(peer, prompt)))
    for what in ("token", "prompt"):
        own, other = (1e3 * statistics.median(getattr(pair[i], f"{what}_seconds") for pair in pairs) for i in (0, 1))
        print(f"after {length} tokens, a {what}: {own:.2f} ms against {other:.2f} ms, {own / other:.2f} times")
    print(f"the same tokens in {sum(own.tokens == other.tokens for own, other in pairs)} of {rounds} replies")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--prompts", type=int, nargs="+", default=[32, 1024])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    peer = open_peer(args.folder, args.threads)
    with precast.Generator(args.folder, device="cpu", threads=args.threads) as generator:
        run_ours(generator, [1, 2])
        for length in args.prompts:
            compare(generator, peer, length, args.rounds)


if __name__ == "__main__":
    main()
