"""Starts `precast serve` on loopback, and checks that it leaves no process behind."""

import http.client
import json
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import onnx
import psutil
import tritonclient.http as triton


class Server:
    def __init__(self, process, port, url=None):
        self.process, self.port, self.url, self.headers = process, port, url, {}

    def client(self):
        return triton.InferenceServerClient(f"127.0.0.1:{self.port}", network_timeout=120)

    def request(self, method, path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        try:
            connection.request(method, path, body, self.headers)
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def metric(self, name):
        """By the process id of each replica."""
        rows = re.findall(
            rf'^{name}{{[^}}]*replica="[^"]*:(\d+)"[^}}]*}} (\S+)', self.request("GET", "/metrics")[1], re.MULTILINE
        )
        return {int(pid): float(value) for pid, value in rows}

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def first_json(process):
    return json.loads(next(text for text in process.stdout if text.startswith("{")))


@contextmanager
def serving(folder, model, *flags, port_of_cluster=None):
    """`model` is a ModelProto, or the path of a folder. Either is served as my_model."""
    if isinstance(model, onnx.ModelProto):
        onnx.save(model, folder / "my model.onnx")
    given = "my model.onnx" if isinstance(model, onnx.ModelProto) else model
    port = free_port()
    line = [sys.executable, "-m", "precast", "serve", given, "--device=cpu", f"--port={port}", "--json"]
    with open(folder / "log", "w") as log:
        streams = {"stdout": subprocess.PIPE, "stderr": log, "text": True}
        process = subprocess.Popen([*line, "--cache-dir=cache", *flags], cwd=folder, start_new_session=True, **streams)
    try:
        ready, port = first_json(process), port_of_cluster or port
        path = "v2/models/my_model" if isinstance(model, onnx.ModelProto) else "v1"
        assert ready["url"] == f"http://127.0.0.1:{port}/{path}"
        (folder / "my model.onnx").unlink(missing_ok=True)
        server = Server(process, port, ready["url"])
        family = server.family()
        yield server
        family += server.family() if process.poll() is None else []
    finally:
        process.terminate()
        process.communicate(timeout=120)
        print((folder / "log").read_text(), file=sys.stderr)
    assert process.returncode == 0
    _, left = psutil.wait_procs(family, 30)
    assert not [each for each in left if each.status() != psutil.STATUS_ZOMBIE]
