"""A replica that runs tensors through Triton's routes, and a sentence-transformers model through OpenAI's too."""

from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from ..session import InferenceSession
from . import protocol, triton
from .batching import Batcher
from .embeddings import Embedder
from .protocol import Refusal
from .replica import Replica
from .source import Source


class TensorReplica(Replica):
    def _open(self, engine: Path, source: Source, options: dict[str, Any]) -> None:
        setup = self._setup
        self._session = InferenceSession(engine, **options)
        self._inputs = {port.name: port for port in self._session._pool.inputs}
        self._outputs = {port.name: port for port in self._session._pool.outputs}
        self._metadata = {
            "name": setup.name,
            "versions": ["1"],
            "platform": "precast",
            "inputs": [protocol.describe_input(port) for port in self._inputs.values()],
            "outputs": [protocol.describe(port) for port in self._outputs.values()],
        }
        joins = setup.max_batch > 1 and self._session.manifest().get("independent_rows")
        pool = self._session._pool
        self._config = triton.configuration(
            setup.name, pool.inputs, pool.outputs, setup.max_batch if joins else 0, bool(pool.device)
        )
        observe = self._meter.statistics.add_run
        self._batcher = Batcher(self._session, setup.max_batch, observe)
        self._embedder = Embedder(self._session, source.recipe, setup.max_batch, observe) if source.recipe else None

    def _counters(self) -> dict[str, int]:
        return self._session.stats()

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

    async def _route_model(self, request: Request, path: str) -> Response | None:
        match request.method, path:
            case "POST", "model/infer" | "/v1/embeddings":
                with self._counted():
                    handle = self._infer if path == "model/infer" else self._embed
                    return await handle(request, await self._read_body(request))
            case "POST", "/v1/completions" | "/v1/chat/completions":
                raise Refusal(404, "this server generates no text; that needs the folder of a language model")
            case "GET", "model":
                return JSONResponse(self._metadata)
            case "GET", "model/config":
                return JSONResponse(self._config)
            case "GET", "model/stats":
                await self._post_metrics()
                return JSONResponse((await self._setup.board.statistics.remote()).describe(self._setup.name))
        return None
