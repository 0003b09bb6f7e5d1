"""Starts or joins Ray, and deploys an engine file on Ray Serve."""

import os
import signal
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.context import _get_global_client

from .metrics import Board
from .replica import Setup
from .source import Source
from .tensor_replica import TensorReplica
from .text_replica import TextReplica
from .watch import reporting_deaths

_LOGGING = {"enable_access_log": False, "log_level": "WARNING"}
_SEQUENCES = 256  # the most that a generator runs by default


def _start_local_ray(replicas: int) -> None:
    # Ray's dashboard process asks cloud metadata services where it runs, even with the dashboard and usage reporting
    # off, and no setting stops it. Serve does not need that process. If Ray renames the function, this fails.
    with mock.patch("ray._private.services.start_api_server", return_value=("", None)):
        # systemd sends SIGTERM to every process of a service. Ray's inherit this mask, and so go on until this process
        # has drained the replicas and stops them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        try:
            ray.init("local", num_cpus=max(replicas, os.cpu_count() or 1), include_dashboard=False)
        except Exception as error:  # Ray raises the bare class, as when a busy machine starts it too slowly
            raise RuntimeError(f"cannot start Ray: {error}") from error
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _replica_count(arguments: Namespace, on_gpu: bool) -> int:
    """A replica would wait for ever for a GPU that another job holds."""
    gpus = int((ray.available_resources() if arguments.address else ray.cluster_resources()).get("GPU", 0))
    if on_gpu and gpus < (arguments.replicas or 1):
        raise ValueError(f"each replica of this engine needs a GPU, and Ray has {gpus} free")
    return int(arguments.replicas or (gpus if on_gpu else 1))


def _url(arguments: Namespace, source: Source) -> str:
    """Where Serve already ran, it keeps its own host and port."""
    client: Any = _get_global_client()
    http = client.http_config
    host = f"[{http.host}]" if ":" in http.host else http.host
    path = "v1" if source.generates or source.recipe else f"v2/models/{arguments.name}"
    return f"http://{host}:{http.port}{arguments.route_prefix.rstrip('/')}/{path}"


@contextmanager
def serving(
    arguments: Namespace, engine: Path, on_gpu: bool, options: dict[str, Any], source: Source
) -> Iterator[tuple[str, int]]:
    """Gives the model's URL and the number of replicas once they are all ready, and takes them down at the end."""
    if arguments.address:
        ray.init(arguments.address)
    else:
        _start_local_ray(arguments.replicas or 1)
    try:
        replicas = _replica_count(arguments, on_gpu)
        if on_gpu:
            options = options | {"device": "cuda"}  # a replica sees one GPU, whichever its environment names
        elif not arguments.address and "threads" not in options:
            options = options | {"threads": str(max(len(os.sched_getaffinity(0)) // replicas, 1))}
        board: Any = ray.remote(Board).options(num_cpus=0, max_restarts=-1).remote(arguments.name)
        setup = Setup(
            arguments.name,
            ray.put(np.asarray(np.memmap(engine, mode="r"))),  # an array goes in and out with no further copy
            ray.put(source),
            options,
            arguments.max_batch,
            arguments.max_request_bytes,
            board,
            arguments.key_digest,
        )
        at_once = options.get("max_sequences", _SEQUENCES) if source.generates else arguments.max_batch
        deployment: Any = serve.deployment(TextReplica if source.generates else TensorReplica).options(
            num_replicas=replicas,
            ray_actor_options={"num_gpus": int(on_gpu)},
            max_ongoing_requests=2 * at_once,
            max_queued_requests=arguments.max_queued,
            health_check_period_s=1,
            graceful_shutdown_wait_loop_s=0.5,
            logging_config=_LOGGING,
        )
        serve.start(
            proxy_location="HeadOnly",
            http_options={"host": arguments.host, "port": arguments.port},
            logging_config=_LOGGING,
        )
        try:
            with reporting_deaths(arguments.name):
                serve.run(deployment.bind(setup), name=arguments.name, route_prefix=arguments.route_prefix)
                yield _url(arguments, source), replicas
        finally:
            serve.delete(arguments.name)
    except RayError as error:
        raise RuntimeError(f"Ray Serve has failed: {error}") from error
    finally:
        ray.shutdown()
