"""Says why a replica died. Ray Serve replaces it, and leaves the cause in a log that nobody reads."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayError
from ray.serve._private.common import ReplicaID
from ray.serve._private.constants import SERVE_NAMESPACE

_PERIOD_SECONDS = 0.5


def _replicas_of(application: str) -> Iterator[str]:
    for actor in ray.util.list_named_actors(all_namespaces=True):
        name = actor["name"]
        if ReplicaID.is_full_id_str(name) and ReplicaID.from_full_id_str(name).deployment_id.app_name == application:
            yield name


def _cause_of(death: RayError) -> str:
    text = str(death)
    if isinstance(death, OutOfMemoryError) or "low on memory" in text:
        return "Ray killed it because its node ran low on memory"
    if "`ray.kill`" in text:
        return "Ray Serve stopped it, as it does after a fault of the GPU or a failed health check"
    return text.strip().splitlines()[-1]


def _watch(application: str, stop: threading.Event) -> None:
    """Keeps one call in flight to each replica, since a call on a dead actor fails with the cause."""
    actors: dict[str, Any] = {}
    calls: dict[Any, str] = {}
    while not stop.wait(_PERIOD_SECONDS):
        for name in set(_replicas_of(application)) - actors.keys():
            with suppress(ValueError):  # it has died since
                actors[name] = ray.get_actor(name, SERVE_NAMESPACE)
        calls |= {actors[name].__ray_ready__.remote(): name for name in actors.keys() - calls.values()}
        for call in ray.wait(list(calls), num_returns=len(calls), timeout=0)[0] if calls else ():
            name = calls.pop(call)
            try:
                ray.get(call)
            except (ActorDiedError, OutOfMemoryError) as death:
                del actors[name]
                message = f"precast: warning: a replica of '{application}' died: {_cause_of(death)}"
                print(message, file=sys.stderr, flush=True)
            except RayError:  # it is out of reach for now
                pass


@contextmanager
def reporting_deaths(application: str) -> Iterator[None]:
    stop = threading.Event()
    thread = threading.Thread(target=_watch, args=(application, stop), name="precast-watch", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(4 * _PERIOD_SECONDS)
