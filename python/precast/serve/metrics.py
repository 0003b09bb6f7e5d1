"""Metrics in Prometheus's text format. Any replica may get the request for them, so each tells a shared board."""

import time
from collections import Counter
from collections.abc import Mapping

Sample = tuple[str, str, float]  # a name, labels, a value

_BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_GAUGES = ("weight_bytes", "working_bytes", "live_graphs")
_LATENCY = "precast_request_seconds"
_STALE_SECONDS = 15


class Meter:
    """One replica's counts."""

    def __init__(self) -> None:
        self._statuses = Counter[int]()
        self._within = Counter[float]()
        self._seconds = 0.0

    def observe(self, status: int, seconds: float) -> None:
        self._statuses[status] += 1
        self._within.update(bound for bound in _BOUNDS if seconds <= bound)
        self._seconds += seconds

    def samples(self, engine_counters: Mapping[str, int]) -> list[Sample]:
        total = self._statuses.total()
        return [
            *(("precast_requests_total", f'code="{status}"', count) for status, count in self._statuses.items()),
            *((f"{_LATENCY}_bucket", f'le="{bound}"', self._within[bound]) for bound in _BOUNDS),
            (f"{_LATENCY}_bucket", 'le="+Inf"', total),
            (f"{_LATENCY}_sum", "", self._seconds),
            (f"{_LATENCY}_count", "", total),
            *((f"precast_{name}{'' if name in _GAUGES else '_total'}", "", n) for name, n in engine_counters.items()),
        ]


class Board:
    """The latest samples of every live replica."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[float, list[Sample]]] = {}

    def post(self, labels: str, samples: list[Sample]) -> None:
        now = time.monotonic()
        self._latest = {key: entry for key, entry in self._latest.items() if now - entry[0] < _STALE_SECONDS}
        self._latest[labels] = (now, samples)

    def text(self) -> str:
        families: dict[str, list[str]] = {}
        for replica, (_, samples) in sorted(self._latest.items()):
            for name, labels, value in samples:
                family = _LATENCY if name.startswith(_LATENCY) else name
                families.setdefault(family, []).append(
                    f"{name}{{{','.join(filter(None, [replica, labels]))}}} {value}\n"
                )
        parts = []
        for family, lines in families.items():
            kind = "histogram" if family == _LATENCY else "counter" if family.endswith("_total") else "gauge"
            parts += [f"# TYPE {family} {kind}\n", *lines]
        return "".join(parts)
