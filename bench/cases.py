"""The benchmark's cases, such as bert:8x128 or bert:mixed, and the files that are prepared for them."""

import pickle
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy.typing as npt

Array = npt.NDArray[Any]
Feed = dict[str, Array]

FIXED_CASES = (
    "resnet50:1 resnet50:8 resnet50:64 vit:1 vit:32 bert:1x128 bert:8x128 bert:32x384 minilm:1x32 decoder:1x128"
).split()
GPU_CASES = [*FIXED_CASES, "bert:mixed", "decoder:mixed", "matcher:mixed", "maskrcnn:512"]
# Other widths, head sizes, operators and exporters, to show that no gain is peculiar to the cases above.
FURTHER_CASES = ["efficientnet:8", "wide:2x200", "prefill:1x512"]
CPU_CASES = ["resnet50:1", "bert:1x128", "minilm:1x32"]

# Their coordinates need float32, so they run from the float32 export with precision=fp16.
MIXED_PRECISION = {"matcher", "maskrcnn"}


def model_of(case: str) -> str:
    return case.partition(":")[0]


def is_mixed(case: str) -> bool:
    return case.endswith(":mixed")


def is_fixed(case: str) -> bool:
    return case in FIXED_CASES or case in FURTHER_CASES


def sizes(case: str) -> list[tuple[int, ...]]:
    """The sizes of each request, as the workload's `inputs` takes them."""
    name, _, spec = case.partition(":")
    if not is_mixed(case):
        return [tuple(map(int, spec.split("x")))]
    draw = random.Random(0)
    if name == "decoder":
        return [(1, past) for past in range(16, 272)]
    if name == "matcher":
        return [(draw.randint(160, 400), draw.randint(160, 400)) for _ in range(40)]
    return [(draw.randint(1, 8), min(512, 8 + int(draw.lognormvariate(4, 0.8)))) for _ in range(200)]


def model_path(folder: Path, name: str, half: bool) -> Path:
    return folder / (f"{name}.fp16.onnx" if half and name not in MIXED_PRECISION else f"{name}.onnx")


@dataclass
class Prepared:
    """A case's requests in float32, and what PyTorch answers in float32 to some of them."""

    requests: list[Feed]
    answers: dict[int, list[Array]]
    peer_error: float | None  # of PyTorch in fp16, where there is a GPU
    chained: tuple[Array, float] | None = None  # decoder:mixed's last logits, and PyTorch's error on them in fp16


def decoded_token(first: Feed, step: int) -> Feed:
    """The inputs of a step of decoder:mixed, but for the cache."""
    return {"input_ids": (first["input_ids"] + 97 * step) % 49000, "position_ids": first["position_ids"] + step}


def prepared_path(folder: Path, case: str) -> Path:
    return folder / f"{case.replace(':', '-')}.pickle"


def read_prepared(folder: Path, case: str) -> Prepared:
    prepared: Prepared = pickle.loads(prepared_path(folder, case).read_bytes())
    return prepared
