"""Triton's extensions that describe a model, which its clients and perf_analyzer ask for."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._convert import Port
from .protocol import describe, describe_input

_PHASES = ("success", "fail", "queue", "compute_input", "compute_infer", "compute_output", "cache_hit", "cache_miss")


def _tensor_config(described: dict[str, Any], batched: bool) -> dict[str, Any]:
    data_type = "TYPE_" + described["datatype"].replace("BYTES", "STRING")
    dims = described["shape"][batched:]
    return {"name": described["name"], "data_type": data_type, "dims": dims, "is_shape_tensor": False}


def configuration(
    name: str, inputs: Sequence[Port], outputs: Sequence[Port], max_batch: int, on_gpu: bool
) -> dict[str, Any]:
    """`max_batch` is 0 for a model whose requests are never joined. Otherwise `dims` leave out the batch, as Triton's
    do, unless that would leave a tensor none."""
    batched = max_batch > 0 and all(len(port.shape or ()) > 1 for port in (*inputs, *outputs))
    return {
        "name": name,
        "platform": "precast",
        "backend": "precast",
        "version_policy": {"latest": {"num_versions": 1}},
        "max_batch_size": max_batch if batched else 0,
        "input": [
            _tensor_config(describe_input(port), batched) | {"format": "FORMAT_NONE", "optional": port.optional}
            for port in inputs
        ],
        "output": [_tensor_config(describe(port), batched) for port in outputs],
        "instance_group": [{"name": name, "kind": "KIND_GPU" if on_gpu else "KIND_CPU", "count": 1}],
        "model_transaction_policy": {"decoupled": False},
        **({"dynamic_batching": {"max_queue_delay_microseconds": 0}} if batched else {}),
    }


@dataclass
class Statistics:
    """Counts and nanoseconds, by the phase of a request or by the size of a batch."""

    counts: Counter[str | int] = field(default_factory=Counter)
    nanoseconds: Counter[str | int] = field(default_factory=Counter)
    last_request: int = 0  # in milliseconds since 1970

    def _add(self, key: str | int, seconds: float, count: int = 1) -> None:
        self.counts[key] += count
        self.nanoseconds[key] += round(1e9 * seconds)

    def add_request(self, succeeded: bool, seconds: float) -> None:
        self._add("success" if succeeded else "fail", seconds)
        self.last_request = time.time_ns() // 1_000_000

    def add_run(self, rows: int, seconds: float, waits: list[float]) -> None:
        """Each request of a batch is charged the whole run, with its copies in and out."""
        self._add(rows, seconds)
        self._add("queue", sum(waits), len(waits))
        for phase in ("compute_input", "compute_infer", "compute_output"):
            self._add(phase, seconds * len(waits) * (phase == "compute_infer"), len(waits))

    @staticmethod
    def total(parts: Iterable["Statistics"]) -> "Statistics":
        whole = Statistics()
        for part in parts:
            whole.counts.update(part.counts)
            whole.nanoseconds.update(part.nanoseconds)
            whole.last_request = max(whole.last_request, part.last_request)
        return whole

    def describe(self, name: str) -> dict[str, Any]:
        def entry(key: str | int, timed: bool = True) -> dict[str, int]:
            return {"count": self.counts[key], "ns": self.nanoseconds[key] * timed}

        sizes = sorted(key for key in self.counts if isinstance(key, int))
        batches = [
            {
                "batch_size": n,
                "compute_input": entry(n, False),
                "compute_infer": entry(n),
                "compute_output": entry(n, False),
            }
            for n in sizes
        ]
        model = {
            "name": name,
            "version": "1",
            "last_inference": self.last_request,
            "inference_count": sum(size * self.counts[size] for size in sizes),
            "execution_count": sum(self.counts[size] for size in sizes),
            "inference_stats": {phase: entry(phase) for phase in _PHASES},
            "batch_stats": batches,
            "memory_usage": [],
        }
        return {"model_stats": [model]}
