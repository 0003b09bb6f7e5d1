"""`precast serve` with a real Ray on loopback and the stock Triton client: `make test-serve`."""

import ipaddress
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
import tritonclient.http as triton
from servers import Server, first_json, free_port, serving, wait_until
from support import BUILD, ROOT, assert_close, make_model, random

TABLE, W = random(50, 16), random(16, 8)
EMBED = make_model(
    "g (int64[B,T] ids) => (float[B,T,8] y) { e = Gather(table, ids)\n y = MatMul(e, w) }", table=TABLE, w=W
)
LIMIT = 100_000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("serve"), EMBED, "--replicas=2", f"--max-request-bytes={LIMIT}") as running:
        yield running


def infer(client, ids, binary=True, **keywords):
    tensor = triton.InferInput("ids", ids.shape, "INT64").set_data_from_numpy(ids, binary_data=binary)
    wanted = [triton.InferRequestedOutput("y", binary_data=binary)]
    return client.infer("my_model", [tensor], outputs=wanted, **keywords)


def assert_on_loopback_with_no_dashboard(server):
    family = [psutil.Process(server.process.pid), *server.family()]
    sockets = [each for process in family for each in process.net_connections("inet")]
    assert server.port in [each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN]
    addresses = {end.ip.removeprefix("::ffff:") for each in sockets for end in (each.laddr, each.raddr) if end}
    assert all(ipaddress.ip_address(address).is_loopback for address in addresses), addresses
    assert not [process for process in family if any(word.endswith("dashboard.py") for word in process.cmdline())]


# These start a Ray of their own. They come before the shared `server`, so that only one runs at a time.


@contextmanager
def serving_the_plugin(folder, *flags):
    """Gives the server, and a function that asks its one operator to take some milliseconds."""
    source = ROOT / "tests" / "serve" / "faulty.c"
    linking = ["-shared", "-fPIC", f"-I{ROOT}/include", f"-L{BUILD}", "-lprecast", f"-Wl,-rpath,{BUILD}"]
    subprocess.run(["cc", source, *linking, "-o", folder / "faulty.so"], check=True)
    model = make_model("g (float[1] x) => (float[1] y) { y = test.Faulty(x) }", domains={"test": 1})
    with serving(folder, model, "--plugins=faulty.so", "--max-batch=1", *flags) as server:

        def post(x):
            body = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [x]}]})
            return server.request("POST", "/v2/models/my_model/infer", body)

        yield server, post


def test_a_death_is_reported_and_sigterm_to_every_process_lets_requests_finish(tmp_path):
    with serving_the_plugin(tmp_path) as (server, post), ThreadPoolExecutor(2) as pool:
        (first,) = wait_until(lambda: server.metric("precast_runs_total"))
        (victim,) = (process for process in server.family() if process.pid == first)
        victim.kill()
        wait_until(lambda: re.search("a replica of 'my_model' died: .*process", (tmp_path / "log").read_text()))
        wait_until(lambda: post(0)[0] == 200)

        slow = [pool.submit(post, 1500) for _ in range(2)]
        time.sleep(1)
        os.killpg(server.process.pid, signal.SIGTERM)
        for process in server.family():
            process.terminate()
        assert [request.result()[0] for request in slow] == [200, 200]
        server.process.wait(30)


def test_a_replica_that_ray_kills_for_memory_is_reported(tmp_path, monkeypatch):
    """Ray is told that the machine is full once it holds 3 GiB more than now, of which Ray itself takes about one."""
    memory = psutil.virtual_memory()
    monkeypatch.setenv("RAY_memory_usage_threshold", str(1 - (memory.available - (3 << 30)) / memory.total))
    with serving(tmp_path, EMBED):
        ballast = np.ones(3 << 30, np.uint8)
        wait_until(lambda: re.search("a replica of 'my_model' died: .*low on memory", (tmp_path / "log").read_text()))
        del ballast


def test_back_pressure_and_a_device_fault(tmp_path):
    with serving_the_plugin(tmp_path, "--max-queued=2") as (server, post):
        with ThreadPoolExecutor(12) as pool:
            assert {status for status, _ in pool.map(post, [500] * 12)} == {200, 503}

        (first,) = wait_until(lambda: server.metric("precast_runs_total"))
        status, text = post(-1)
        assert (status, "a planted fault" in text) == (503, True)
        assert server.request("GET", "/v2/health/ready")[0] == 503
        wait_until(lambda: post(0)[0] == 200)
        assert set(server.metric("precast_runs_total")) - {first}


# Ray's dashboard process would query cloud metadata services. The GPU is only a number that Ray hands out.
CLUSTER = """
import json, sys, ray, ray.serve
from unittest import mock

with mock.patch("ray._private.services.start_api_server", return_value=("", None)):
    context = ray.init("local", num_cpus=2, num_gpus=1, include_dashboard=False)
ray.serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[1])})
print(json.dumps({"address": context.address_info["gcs_address"]}), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def cluster(monkeypatch):
    """A Ray of its own on loopback, on which Serve already runs. Gives it with its address."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    port = free_port()
    line = [sys.executable, "-c", CLUSTER, str(port)]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        address = first_json(process)["address"]
        assert address.startswith("127.0.0.1:")
        yield Server(process, port), address
        process.communicate(timeout=120)


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_it_joins_a_cluster_and_leaves_it_running(device, cluster, tmp_path):
    head, address = cluster
    flags = [f"--address={address}", f"--device={device}", "--precision=fp32", "--tuning-seconds=0"]
    with serving(tmp_path, EMBED, *flags, port_of_cluster=head.port) as server:
        ids = np.arange(12).reshape(3, 4)
        assert_close(infer(server.client(), ids).as_numpy("y"), TABLE[ids] @ W)
        ((replica, graphs),) = server.metric("precast_graph_captures_total").items()
        assert replica in [process.pid for process in head.family()]
        assert bool(graphs) == (device == "cuda")
        assert_on_loopback_with_no_dashboard(head)
    wait_until(lambda: head.request("GET", "/v2/health/live")[0] == 404)


# The tests of the shared server.


def test_health_and_metadata(server):
    client = server.client()
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("my_model", "1")
    assert not client.is_model_ready("another")
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data", "model_configuration", "statistics"]
    metadata = client.get_model_metadata("my_model")
    assert metadata["inputs"] == [{"name": "ids", "datatype": "INT64", "shape": [-1, -1]}]
    assert metadata["outputs"] == [{"name": "y", "datatype": "FP32", "shape": [-1, -1, 8]}]


def test_the_configuration_is_tritons(server):
    config = server.client().get_model_config("my_model", "1")
    assert (config["name"], config["max_batch_size"], "dynamic_batching" in config) == ("my_model", 32, True)
    assert [(each["data_type"], each["dims"]) for each in config["input"] + config["output"]] == [
        ("TYPE_INT64", [-1]),
        ("TYPE_FP32", [-1, 8]),
    ]


def test_statistics_count_the_requests_of_every_replica(server):
    client = server.client()
    (before,) = client.get_inference_statistics()["model_stats"]
    for _ in range(10):
        infer(client, np.zeros((3, 4), np.int64))
    with pytest.raises(triton.InferenceServerException):
        infer(client, np.array([[50]]))

    def settled():
        (now,) = client.get_inference_statistics("my_model")["model_stats"]
        gains = {
            name: each["count"] - before["inference_stats"][name]["count"]
            for name, each in now["inference_stats"].items()
        }
        return (gains["success"], gains["fail"], gains["queue"]) == (10, 1, 10) and now

    after = wait_until(settled)
    assert [after[key] - before[key] for key in ("inference_count", "execution_count")] == [30, 10]
    assert 0 < after["inference_stats"]["compute_infer"]["ns"] < after["inference_stats"]["success"]["ns"]
    assert 3 in [batch["batch_size"] for batch in after["batch_stats"]]


@pytest.mark.parametrize("keywords", [{}, {"binary": False}, {"request_compression_algorithm": "gzip"}])
def test_inference(server, keywords):
    ids = np.arange(12).reshape(3, 4)
    result = infer(server.client(), ids, request_id="mine", **keywords)
    assert_close(result.as_numpy("y"), TABLE[ids] @ W)
    assert result.get_response()["id"] == "mine"


@pytest.mark.parametrize(
    ("ids", "keywords", "status", "message"),
    [
        (np.array([[50]]), {}, "400", "e_node"),
        (np.array([1]), {}, "400", "rank"),
        (np.zeros((1, LIMIT // 8 + 1), np.int64), {}, "413", f"larger than {LIMIT}"),
        (np.zeros((1, LIMIT // 8 + 1), np.int64), {"request_compression_algorithm": "gzip"}, "413", "larger"),
    ],
    ids=["index", "rank", "size", "size once inflated"],
)
def test_bad_requests(server, ids, keywords, status, message):
    with pytest.raises(triton.InferenceServerException, match=message) as caught:
        infer(server.client(), ids, **keywords)
    assert caught.value.status() == status


def test_a_reply_may_be_larger_than_grpcs_usual_limit(server):
    body = {"inputs": [{"name": "ids", "datatype": "INT64", "shape": [1, 45_000], "data": [0] * 45_000}]}
    status, text = server.request("POST", "/v2/models/my_model/infer", json.dumps(body, separators=",:"))
    assert (status, len(text) > 4 << 20) == (200, True)
    assert_close(np.float32(json.loads(text)["outputs"][0]["data"][-8:]), TABLE[0] @ W)


def test_everything_listens_on_loopback_and_no_dashboard_runs(server):
    assert_on_loopback_with_no_dashboard(server)


def test_a_replica_is_killed_under_load_and_returns_without_a_build(server):
    stop, answered = threading.Event(), []

    def load(seed):
        client, draw = server.client(), np.random.default_rng(seed)
        while not stop.is_set():
            ids = draw.integers(0, 50, (draw.integers(1, 4), draw.integers(4, 6)))
            for attempt in range(20):
                try:
                    assert_close(infer(client, ids).as_numpy("y"), TABLE[ids] @ W)
                    break
                except triton.InferenceServerException as error:
                    assert error.status() in ("500", "503") and attempt < 19
            answered.append(seed)

    with ThreadPoolExecutor(6) as pool:
        clients = [pool.submit(load, seed) for seed in range(6)]
        try:
            wait_until(lambda: len(answered) > 50 and len(server.metric("precast_runs_total")) == 2)
            first = set(server.metric("precast_runs_total"))
            (victim,) = (process for process in server.family() if process.pid == min(first))
            victim.send_signal(signal.SIGKILL)
            (new,) = wait_until(
                lambda: [pid for pid, runs in server.metric("precast_runs_total").items() if runs and pid not in first]
            )
        finally:
            stop.set()
    for each in clients:
        each.result()
    assert wait_until(lambda: server.metric("precast_builds_total"))[new] == 0
