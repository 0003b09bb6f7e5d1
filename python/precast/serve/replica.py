"""One replica: an engine behind the routes of both protocols."""

import asyncio
import importlib
import os
import re
import socket
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from .. import __version__, errors
from ..session import InferenceSession
from . import openai, protocol, triton
from .batching import Batcher
from .embeddings import Embedder
from .metrics import Meter
from .protocol import Refusal
from .sentence_folder import Recipe

_MODEL_ROUTE = re.compile(r"/v2/models/(?P<name>[^/]+)(?:/versions/(?P<version>[^/]+))?(?P<action>/\w+)?")
_REQUESTS_FAULT = (errors.InvalidArgument, errors.OutOfRange, errors.LimitExceeded)
_EXTENSIONS = ["binary_tensor_data", "model_configuration", "statistics"]
_PROBES = ("/v2/health/live", "/v2/health/ready")  # which need no key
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
    key_digest: bytes | None
    recipe: Recipe | None  # of a sentence-transformers folder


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
        joins = setup.max_batch > 1 and self._session.manifest().get("independent_rows")
        pool = self._session._pool
        self._config = triton.configuration(
            setup.name, pool.inputs, pool.outputs, setup.max_batch if joins else 0, bool(pool.device)
        )
        self._listing = openai.describe_model(setup.name, int(time.time()))
        self._meter = Meter()
        observe = self._meter.statistics.add_run
        self._batcher = Batcher(self._session, setup.max_batch, observe)
        self._embedder = Embedder(self._session, setup.recipe, setup.max_batch, observe) if setup.recipe else None
        self._identity = f"{socket.gethostname()}:{os.getpid()}"
        self._fault: str | None = None

    def _post_metrics(self) -> Any:
        return self._setup.board.post.remote(self._identity, self._meter.report(self._session.stats()))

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

    async def _infer(self, request: Request, body: bytes) -> Response:
        inference = protocol.read_request(body, request.headers.get(protocol.JSON_LENGTH), self._inputs, self._outputs)
        results = await self._batcher.run(inference.inputs, tuple(inference.outputs))
        reply, length = protocol.write_reply(self._setup.name, inference, results, self._outputs)
        if length is None:
            return Response(reply, media_type="application/json")
        return Response(reply, headers={protocol.JSON_LENGTH: str(length)}, media_type="application/octet-stream")

    async def _embed(self, request: Request, body: bytes) -> Response:
        if not self._embedder:
            raise Refusal(404, "this server has no embeddings; they need a sentence-transformers folder")
        return Response(await self._embedder.answer(body, self._setup.name), media_type="application/json")

    async def _run(self, request: Request, handle: Callable[[Request, bytes], Awaitable[Response]]) -> Response:
        """For each route that runs the model: reads the body, gives errors their status, and counts."""
        start, status = time.perf_counter(), 500
        try:
            self._check_ready()
            response = await handle(request, await self._read_body(request))
            status = response.status_code
            return response
        except Refusal as refusal:
            status = refusal.status
            raise
        except errors.Error as error:
            if isinstance(error, errors.DeviceFault):
                self._fault, status = str(error), 503
            elif isinstance(error, _REQUESTS_FAULT):
                status = 400
            raise Refusal(status, str(error)) from None
        finally:
            self._meter.observe(status, time.perf_counter() - start)

    async def _route_openai(self, request: Request, path: str) -> Response | None:
        match request.method, path.split("/", 3)[2:]:
            case "POST", ["embeddings"]:
                return await self._run(request, self._embed)
            case "GET", ["models"]:
                return JSONResponse({"object": "list", "data": [self._listing]})
            case "GET", ["models", name]:
                openai.check_model(name, self._setup.name)
                return JSONResponse(self._listing)
        return None

    async def _route(self, request: Request, path: str) -> Response | None:
        if path == "/v2/models/stats" and self._setup.name != "stats":
            path = "model/stats"
        elif model := _MODEL_ROUTE.fullmatch(path):
            if model["name"] != self._setup.name or model["version"] not in (None, "1"):
                raise Refusal(404, f"this server has only version 1 of the model '{self._setup.name}'")
            path = f"model{model['action'] or ''}"
        match request.method, path:
            case "POST", "model/infer":
                return await self._run(request, self._infer)
            case "GET", "model":
                return JSONResponse(self._metadata)
            case "GET", "model/config":
                return JSONResponse(self._config)
            case "GET", "model/stats":
                await self._post_metrics()
                return JSONResponse((await self._setup.board.statistics.remote()).describe(self._setup.name))
            case "GET", "/v2":
                return JSONResponse({"name": "precast", "version": __version__, "extensions": _EXTENSIONS})
            case "GET", "/v2/health/live":
                return JSONResponse({"live": True})
            case "GET", "/v2/health/ready" | "model/ready":
                self._check_ready()
                return JSONResponse({"name": self._setup.name, "ready": True})
            case "GET", "/metrics":
                await self._post_metrics()
                return Response(await self._setup.board.text.remote(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
        return None

    async def __call__(self, request: Request) -> Response:
        path = request.scope["path"].removeprefix(request.scope.get("root_path", "")).rstrip("/")
        is_openai = path.startswith("/v1/")
        try:
            if path not in _PROBES:
                openai.check_key(request.headers.get("authorization", ""), self._setup.key_digest)
            response = await (self._route_openai if is_openai else self._route)(request, path)
            if response is None:
                raise Refusal(404, f"there is no {request.method} {request.url.path}")
            return response
        except Refusal as refusal:
            headers = {503: {"retry-after": "1"}, 401: {"www-authenticate": "Bearer"}}.get(refusal.status)
            body = openai.error_body(refusal) if is_openai else refusal.body()
            return Response(body, refusal.status, headers, "application/json")
