"""Counts of requests and runs. Any replica may get the request for them, so each tells a shared board."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from .triton import Statistics

_BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_GAUGES = ("live_graphs", "running", "waiting", "cache_tokens", "cache_tokens_in_use", "context_length")
_STALE_SECONDS = 15


@dataclass(frozen=True)
class Report:
    """One replica's counts since it started."""

    families: list[Metric]
    statistics: Statistics


def _engine_family(name: str, value: int) -> Metric:
    kind = GaugeMetricFamily if name.endswith("_bytes") or name in _GAUGES else CounterMetricFamily
    return kind(f"precast_{name}", f"The engine's counter {name}.", value)


class Meter:
    def __init__(self) -> None:
        self._requests = Counter("precast_requests", "Requests for a run, by status.", ["code"], registry=None)
        self._histograms: list[Histogram] = []
        self._seconds = self._histogram("request_seconds", "Their time in a replica.")
        self.statistics = Statistics()

    def _histogram(self, name: str, meaning: str) -> Histogram:
        self._histograms.append(Histogram(f"precast_{name}", meaning, buckets=_BOUNDS, registry=None))
        return self._histograms[-1]

    def time_replies(self) -> Callable[[float, float, int], None]:
        """Adds a language model's histograms, and gives the `completions.Observer` that fills them."""
        first = self._histogram("first_token_seconds", "From a request's arrival in a replica to its first token.")
        later = self._histogram("token_seconds", "The mean time between the tokens of a reply.")

        def observe(to_first: float, to_last: float, tokens: int) -> None:
            first.observe(to_first)
            if tokens > 1:
                later.observe(to_last / (tokens - 1))

        return observe

    def observe(self, status: int, seconds: float) -> None:
        self._requests.labels(status).inc()
        self._seconds.observe(seconds)
        self.statistics.add_request(status == 200, seconds)

    def report(self, engine_counters: Mapping[str, int]) -> Report:
        families = [family for each in (self._requests, *self._histograms) for family in each.collect()]
        for family in families:
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
        return Report(families + [_engine_family(*counter) for counter in engine_counters.items()], self.statistics)


class Board:
    """The latest report of every replica. A dead one leaves the metrics, but stays in the statistics, which are sums
    that clients subtract."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._latest: dict[str, tuple[float, Report]] = {}

    def post(self, replica: str, report: Report) -> None:
        self._latest[replica] = (time.monotonic(), report)

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        for replica, (posted, report) in sorted(self._latest.items()):
            labels = {"model": self._model, "replica": replica}
            for family in report.families if time.monotonic() - posted < _STALE_SECONDS else ():
                own = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                own.samples += [sample._replace(labels=labels | sample.labels) for sample in family.samples]
        yield from merged.values()

    def text(self) -> bytes:
        return generate_latest(self)

    def statistics(self) -> Statistics:
        return Statistics.total(report.statistics for _, report in self._latest.values())
