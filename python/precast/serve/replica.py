"""One replica: an engine behind the protocol's routes."""

import asyncio
import importlib
import os
import re
import socket
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from .. import __version__, errors
from ..session import InferenceSession
from . import protocol
from .batching import Batcher
from .metrics import Meter
from .protocol import Refusal

_MODEL_ROUTE = re.compile(r"/v2/models/(?P<name>[^/]+)(?:/versions/(?P<version>[^/]+))?(?P<action>/\w+)?")
_REQUESTS_FAULT = (errors.InvalidArgument, errors.OutOfRange, errors.LimitExceeded)
_STARTUP_SECONDS = 60


@dataclass(frozen=True)
class Setup:
    """What every replica starts from."""

    name: str
    engine: Any  # the engine file's bytes in Ray's store, since nodes need not share a folder
    options: dict[str, str]
    max_batch: int
    max_request_bytes: int
    board: Any  # the actor of a metrics.Board


def _open(setup: Setup) -> InferenceSession:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.precast")
        path.write_bytes(ray.get(setup.engine, timeout=_STARTUP_SECONDS))
        options: dict[str, Any] = setup.options | {"cache_mode": "frozen"}
        return InferenceSession(path, **options)


def _keep_on_loopback() -> None:
    """Once a replica is made, Serve opens a port for calls between deployments on every interface, and no setting
    changes that. If Ray renames the function, this fails."""
    inner: Any = importlib.import_module("ray.serve._private.replica")
    add_port = inner.add_port_to_grpc_server
    inner.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", "127.0.0.1"))


class Replica:
    async def __init__(self, setup: Setup) -> None:  # type: ignore[misc]
        address_of_node: Callable[[], str] = ray.util.get_node_ip_address
        if address_of_node() in ("127.0.0.1", "::1"):
            _keep_on_loopback()
        self._setup = setup
        self._session = await asyncio.to_thread(_open, setup)
        self._inputs = {port.name: port for port in self._session._pool.inputs}
        self._outputs = {port.name: port for port in self._session._pool.outputs}
        self._metadata = {
            "name": setup.name,
            "versions": ["1"],
            "platform": "precast",
            "inputs": [protocol.describe(port) for port in self._inputs.values()],
            "outputs": [protocol.describe(port) for port in self._outputs.values()],
        }
        self._batcher = Batcher(self._session, setup.max_batch)
        self._meter = Meter()
        self._labels = f'model="{setup.name}",replica="{socket.gethostname()}:{os.getpid()}"'
        self._fault: str | None = None

    def _post_metrics(self) -> Any:
        return self._setup.board.post.remote(self._labels, self._meter.samples(self._session.stats()))

    async def check_health(self) -> None:
        """Ray Serve calls this every second, and replaces a replica that raises. Only a new process mends a GPU."""
        self._post_metrics()
        if self._fault:
            raise errors.DeviceFault(self._fault)

    def _check_ready(self) -> None:
        if self._fault:
            raise Refusal(503, f"this replica is being replaced: {self._fault}")

    async def _read_body(self, request: Request) -> bytes:
        limit = self._setup.max_request_bytes
        if int(request.headers.get("content-length", 0)) > limit:
            raise protocol.too_large(limit)
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise protocol.too_large(limit)
        return protocol.decompress(bytes(body), request.headers.get("content-encoding", "").lower(), limit)

    async def _infer(self, request: Request) -> Response:
        self._check_ready()
        body = await self._read_body(request)
        inference = protocol.read_request(body, request.headers.get(protocol.JSON_LENGTH), self._inputs, self._outputs)
        try:
            results = await self._batcher.run(inference.inputs, tuple(inference.outputs))
        except errors.DeviceFault as error:
            self._fault = str(error)
            raise Refusal(503, str(error)) from None
        except errors.Error as error:
            raise Refusal(400 if isinstance(error, _REQUESTS_FAULT) else 500, str(error)) from None
        reply, length = protocol.write_reply(self._setup.name, inference, results, self._outputs)
        if length is None:
            return Response(reply, media_type="application/json")
        return Response(reply, headers={protocol.JSON_LENGTH: str(length)}, media_type="application/octet-stream")

    async def _metered_infer(self, request: Request) -> Response:
        start, status = time.perf_counter(), 500
        try:
            response = await self._infer(request)
            status = response.status_code
            return response
        except Refusal as refusal:
            status = refusal.status
            raise
        finally:
            self._meter.observe(status, time.perf_counter() - start)

    async def _route(self, request: Request) -> Response:
        path = request.url.path.removeprefix(request.scope.get("root_path", "")).rstrip("/")
        if model := _MODEL_ROUTE.fullmatch(path):
            if model["name"] != self._setup.name or model["version"] not in (None, "1"):
                raise Refusal(404, f"this server has only version 1 of the model '{self._setup.name}'")
            path = f"model{model['action'] or ''}"
        match request.method, path:
            case "POST", "model/infer":
                return await self._metered_infer(request)
            case "GET", "model":
                return JSONResponse(self._metadata)
            case "GET", "/v2":
                return JSONResponse({"name": "precast", "version": __version__, "extensions": ["binary_tensor_data"]})
            case "GET", "/v2/health/live":
                return JSONResponse({"live": True})
            case "GET", "/v2/health/ready" | "model/ready":
                self._check_ready()
                return JSONResponse({"name": self._setup.name, "ready": True})
            case "GET", "/metrics":
                await self._post_metrics()
                return PlainTextResponse(await self._setup.board.text.remote(), media_type="text/plain; version=0.0.4")
        raise Refusal(404, f"there is no {request.method} {request.url.path}")

    async def __call__(self, request: Request) -> Response:
        try:
            return await self._route(request)
        except Refusal as refusal:
            headers = {"retry-after": "1"} if refusal.status == 503 else None
            return Response(refusal.body(), refusal.status, headers, "application/json")
