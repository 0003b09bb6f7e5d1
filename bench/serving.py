"""What `precast serve` adds on the CPU: `python bench/serving.py [FOLDER]`. It needs the `serve` extra and psutil.

Alone, it times requests to a model of one node over one connection, so nearly all of the time is the server's own.
With a language model's folder it streams replies, and gives the server's share of each token. Processor times are those
of Ray Serve's proxy and replica, less the generator's thread and less what they use when idle.
"""

import argparse
import http.client
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import onnx
import onnx.parser
import psutil

MODEL = '<ir_version: 10, opset_import: ["": 21]> g (float[N,32] x) => (float[N,32] y) { y = Neg(x) }'
BODY = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 32], "data": [1] * 32}]})
IDLE_SECONDS = 5
Result = TypeVar("Result")


class Server:
    def __init__(self, process: psutil.Process, port: int) -> None:
        self.port = port
        family = process.children(recursive=True)
        self.working = [each for each in family if each.cmdline()[0].startswith(("ray::Proxy", "ray::ServeReplica"))]

    def thread_seconds(self) -> dict[int, float]:
        return {each.id: each.user_time + each.system_time for process in self.working for each in process.threads()}

    def watch(self, work: Callable[[], Result]) -> tuple[Result, float, list[float]]:
        """The work's result, its seconds, and each thread's processor time in rising order."""
        before, start = self.thread_seconds(), time.perf_counter()
        result = work()
        seconds = time.perf_counter() - start
        return result, seconds, sorted(now - before.get(thread, 0) for thread, now in self.thread_seconds().items())

    def idle_share(self) -> float:
        _, seconds, threads = self.watch(lambda: time.sleep(IDLE_SECONDS))
        return sum(threads) / seconds


@contextmanager
def serving(model: Path) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    line = [sys.executable, "-m", "precast", "serve", str(model), "--device=cpu", "--threads=1", f"--port={port}"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not any(text.startswith("serving") for text in process.stdout or ()):
                sys.exit("the server did not start")
            yield Server(psutil.Process(process.pid), port)
        finally:
            process.terminate()


def post(connection: http.client.HTTPConnection, path: str, body: str) -> bytes:
    connection.request("POST", path, body)
    reply = connection.getresponse()
    if (text := reply.read()) and reply.status != 200:
        raise RuntimeError(text)
    return text


def measure_requests(server: Server, count: int) -> None:
    connection = http.client.HTTPConnection("127.0.0.1", server.port)

    def ask() -> float:
        start = time.perf_counter()
        post(connection, "/v2/models/model/infer", BODY)
        return time.perf_counter() - start

    for _ in range(count // 5):
        ask()
    times, seconds, threads = server.watch(lambda: [ask() for _ in range(count)])
    work = (sum(threads) - server.idle_share() * seconds) / count
    print(f"median {1e3 * statistics.median(times):.2f} ms, least {1e3 * min(times):.2f} ms,", end=" ")
    print(f"{1e3 * work:.2f} ms of processor time")


def measure_streams(server: Server, streams: int, tokens: int) -> None:
    def ask(number: int, length: int = tokens) -> int:
        request = {"prompt": f"Story {number}:", "max_tokens": length, "ignore_eos": True, "stream": True}
        connection = http.client.HTTPConnection("127.0.0.1", server.port)
        return post(connection, "/v1/completions", json.dumps(request)).count(b"\n\n") - 1

    ask(0, 4)
    with ThreadPoolExecutor(streams) as pool:
        chunks, seconds, (*threads, generating) = server.watch(lambda: sum(pool.map(ask, range(streams))))
    work, total = sum(threads) - server.idle_share() * seconds, streams * tokens
    each = [f"{1e3 * spent / total:.2f} ms" for spent in (seconds, generating, work)]
    print(f"{streams} at once: {total} tokens in {chunks} chunks; a token takes {each[0]},", end=" ")
    print(f"and of processor time {each[1]} in the generator and {each[2]} in the server")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", help="of a language model")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=200, help="of each reply")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16])
    args = parser.parse_args()
    if args.folder:
        with serving(args.folder) as server:
            for streams in args.streams:
                measure_streams(server, streams, args.tokens)
        return
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(onnx.parser.parse_model(MODEL), path := Path(folder, "model.onnx"))
        with serving(path) as server:
            measure_requests(server, args.requests)


if __name__ == "__main__":
    main()
