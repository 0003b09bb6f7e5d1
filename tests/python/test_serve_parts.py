"""The parts of `precast serve` that need no Ray: the protocol and the batcher. tests/serve has the whole."""

import asyncio
import json
import socket
import sys

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import assert_close, command, make_model, open_session, random

import precast
from precast.serve import __main__ as serve
from precast.serve import metrics, openai, protocol
from precast.serve.batching import Batcher

ECHO = """g (string[N] words, bool[2] flags, uint8[N] bytes) => (string[N] same, bool[2] flipped) {
    same = Identity(words)
    flipped = Not(flags)
}"""


@pytest.fixture(scope="module")
def echo():
    session = open_session(ECHO)
    return session, *({port.name: port for port in ports} for ports in (session._pool.inputs, session._pool.outputs))


def tensor(name, datatype, shape, **rest):
    return {"name": name, "datatype": datatype, "shape": shape, **rest}


def read(echo, inputs, binary=b"", **rest):
    text = json.dumps({"inputs": inputs, **rest}).encode()
    return protocol.read_request(text + binary, str(len(text)), *echo[1:])


def test_binary_and_json_tensors_mix_in_both_directions(echo):
    strings = b"\2\0\0\0\xc3\xa9" + b"\1\0\0\0\xff"
    inputs = [
        tensor("words", "BYTES", [2], parameters={"binary_data_size": len(strings)}),
        tensor("bytes", "UINT8", [2], data=[[1], [255]]),
        tensor("flags", "BOOL", [2], parameters={"binary_data_size": 2}),
    ]
    outputs = [{"name": "flipped"}, {"name": "same", "parameters": {"binary_data": True}}]
    request = read(echo, inputs, strings + b"\0\7", outputs=outputs)
    results = dict(zip(request.outputs, echo[0].run(list(request.outputs), request.inputs), strict=True))
    body, length = protocol.write_reply("m", request, results, echo[2])
    assert json.loads(body[:length])["outputs"] == [
        tensor("flipped", "BOOL", [2], data=[True, False]),
        tensor("same", "BYTES", [2], parameters={"binary_data_size": len(strings)}),
    ]
    assert body[length:] == strings


@pytest.mark.parametrize(
    ("inputs", "binary", "message"),
    [
        ("all", b"", "'inputs' is missing or is no list"),
        ([7], b"", "expected an object, not 7"),
        ([tensor("\ud800", "BYTES", [0], data=[])], b"", "is not one of words"),
        ([tensor("words", "BYTES", [1], data=["\ud800"])], b"", "input 'words': .* surrogates not allowed"),
        ([tensor("word", "BYTES", [0], data=[])], b"", "'word' is not one of words, flags, bytes"),
        ([tensor("bytes", "UINT8", [0], data=[])] * 2, b"", "given twice"),
        ([tensor("bytes", "INT8", [1], data=[1])], b"", "it is INT8, but the model takes UINT8"),
        ([tensor("bytes", "UINT8", [-1], data=[1])], b"", "whole numbers"),
        ([tensor("bytes", "UINT8", [2**60], data=[1])], b"", "it has 1 elements"),
        ([tensor("bytes", "UINT8", [1], data=[1.5])], b"", "not all UINT8"),
        ([tensor("bytes", "UINT8", [1], data=[256])], b"", "out of bounds"),
        ([tensor("bytes", "UINT8", [3], data=[[1], [2, 3]])], b"", "not all UINT8"),
        ([tensor("bytes", "UINT8", [2], parameters={"binary_data_size": 2})], b"x", "1 are left"),
        ([tensor("bytes", "UINT8", [1], data=[1])], b"x", "belong to no input"),
        ([tensor("words", "BYTES", [1], parameters={"binary_data_size": 5})], b"\2\0\0\0x", "runs past the end"),
        ([tensor("bytes", "UINT8", [1], parameters={"shared_memory_region": "r"})], b"", "not supported"),
    ],
)
def test_a_malformed_request_is_refused_with_its_cause(echo, inputs, binary, message):
    with pytest.raises(protocol.Refusal, match=message) as caught:
        read(echo, inputs, binary)
    assert (caught.value.status, json.loads(caught.value.body())) == (400, {"error": str(caught.value)})


def test_strings_in_json_come_back_as_they_went(echo):
    inputs = [
        tensor("words", "BYTES", [2], data=["é\0", ""]),
        tensor("bytes", "UINT8", [2], data=[1, 2]),
        tensor("flags", "BOOL", [2], data=[True, True]),
    ]
    assert echo[0].run(["same"], read(echo, inputs).inputs)[0].tolist() == ["é\0", ""]


def run_together(session, requests, max_rows):
    async def gather():
        batcher = Batcher(session, max_rows)
        return await asyncio.gather(*(batcher.run(feeds, ("y",)) for feeds in requests), return_exceptions=True)

    return asyncio.run(gather())


def test_requests_that_fit_together_share_a_run(device):
    session = open_session("g (float[B,T] x) => (float[B,T] y) { y = Softmax(x) }", device)
    requests = [
        {"x": random(*shape, seed=i)} for i, shape in enumerate([(1, 4), (2, 5), (3, 4), (0, 4), (1, 5), (1, 4)])
    ]
    replies = run_together(session, requests, 4)
    assert session.stats()["runs"] == 3
    assert_close([reply["y"] for reply in replies], [session.run(None, feeds)[0] for feeds in requests])


def test_rows_that_affect_each_other_are_never_joined():
    session = open_session("g (float[B,T] x) => (float[B,T] y) { y = Softmax<axis=0>(x) }")
    replies = run_together(session, [{"x": random(1, 4, seed=seed)} for seed in range(3)], 4)
    assert [reply["y"].tolist() for reply in replies] == [[[1] * 4]] * 3


def test_a_bad_request_fails_alone(device):
    session = open_session(make_model("g (int64[B] i) => (float[B,2] y) { y = Gather(w, i) }", w=random(3, 2)), device)
    first, bad, last = run_together(session, [{"i": np.array([i])} for i in (0, 9, 2)], 4)
    assert isinstance(bad, precast.OutOfRange)
    assert_close([first["y"], last["y"]], [random(3, 2)[[0]], random(3, 2)[[2]]])


def test_wrong_usage(monkeypatch):
    monkeypatch.setenv("PRECAST_PYTHON", sys.executable)
    assert "did you mean 'frozen'" in command("serve", "m.onnx", "--cache-mode=frozn", status=2).stderr
    assert "1 or more" in command("serve", "m.onnx", "--replicas=0", status=2).stderr
    failure = json.loads(command("serve", "m.onnx", "--max-request-bytes=lots", "--json", status=2).stdout)
    assert ("'lots' is not a size" in failure["error"], failure["exit_status"]) == (True, 2)


def test_flags_mean_what_they_do_for_the_other_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = "m.onnx --keep-fp32 a --keep-fp32 b --threads 1 --threads 2 --ptx --capture a,b --max-request-bytes 1.5MiB"
    arguments = serve._parser().parse_args(words.split())
    options = serve.read_options(arguments)
    assert options == {"keep_fp32": "a,b", "threads": "2", "ptx": "on", "capture": "a,b"}
    assert serve._options_of_replicas(options)["capture"] == str(tmp_path / "a,b")
    assert arguments.max_request_bytes == 3 << 19


def test_a_port_that_is_taken_is_named_before_anything_starts(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit):
        port = taken.getsockname()[1]
        serve._check_port("127.0.0.1", port)
    assert f"cannot listen on port {port} of 127.0.0.1" in capsys.readouterr().err
    serve._check_port("127.0.0.1", port)


def test_a_type_that_the_protocol_lacks_is_named_before_ray_starts(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(make_model("g (float[N] x) => (seq(float[N]) y) { y = SequenceConstruct(x) }").SerializeToString())
    with pytest.raises(ValueError, match=r"'y' is a seq\(tensor\(float\)\), which"):
        serve._engine_file(serve.Source(path, {"device": "cpu"}), tmp_path)
    assert protocol.datatype_of("x", "optional(tensor(double))") == "FP64"
    assert protocol.datatype_of("y", "seq(map(int64,tensor(float)))") == "FP32"


def test_a_replicas_copy_of_an_engine_finds_its_weights(tmp_path):
    model, tuned, stripped, copy = (tmp_path / name for name in ("m.onnx", "tuned.onnx", "m.precast", "r/m.precast"))
    for path, bias in (model, 1), (tuned, 2):
        text = "g (float[2] x) => (float[2] y) { y = Add(x, b) }"
        path.write_bytes(make_model(text, b=np.float32([bias, 0])).SerializeToString())
    precast.build(model, stripped, device="cpu", strip_weights=True)
    copy.parent.mkdir()
    for given, options, bias in (stripped, {}, 1), (stripped, {"weights": tuned}, 2), (model, {"weights": tuned}, 2):
        engine, _, needed = serve._engine_file(serve.Source(given, {"device": "cpu", **options}), tmp_path)
        copy.write_bytes(engine.read_bytes())
        assert open_session(copy, **options | needed).run(None, {"x": np.zeros(2, "f")})[0].tolist() == [bias, 0]


def test_metrics_are_prometheuss_text_and_statistics_outlive_a_replica(monkeypatch):
    board, meter = metrics.Board('a "model"'), metrics.Meter()
    meter.observe(200, 0.002)
    meter.statistics.add_run(4, 0.001, [0.0])
    board.post("dead", meter.report({"runs": 1}))
    monkeypatch.setattr(metrics.time, "monotonic", lambda now=metrics.time.monotonic: now() + 60)
    board.post("live", meter.report({"runs": 1, "weight_bytes": 8}))
    families = {family.name: family for family in text_string_to_metric_families(board.text().decode())}
    assert [families[f"precast_{name}"].type for name in ("runs", "weight_bytes", "request_seconds")] == [
        "counter",
        "gauge",
        "histogram",
    ]
    (sample,) = families["precast_requests"].samples
    assert (sample.labels, sample.value) == ({"model": 'a "model"', "replica": "live", "code": "200"}, 1)
    assert board.statistics().describe("m")["model_stats"][0]["inference_count"] == 8


@pytest.mark.parametrize("header", ["", "secret", "Bearer", "Bearer secre", "Basic secret", "Bearer s\xe9cret"])
def test_only_the_right_key_passes(header):
    digest = openai.digest_of_key("secret\n")
    openai.check_key("bearer secret", digest)
    openai.check_key(header, None)
    with pytest.raises(protocol.Refusal) as caught:
        openai.check_key(header, digest)
    assert json.loads(openai.error_body(caught.value))["error"]["type"] == "authentication_error"


def test_an_empty_key_never_means_an_open_server(monkeypatch):
    monkeypatch.setenv("PRECAST_PYTHON", sys.executable)
    monkeypatch.setenv("PRECAST_API_KEY", "")
    assert "not empty" in command("serve", "m.onnx", status=2).stderr


@pytest.mark.parametrize(
    ("host", "is_open"),
    [("127.0.0.1", False), ("[::1]", False), ("localhost", False), ("0.0.0.0", True), ("[::]", True), ("gpu7", True)],
)
def test_a_host_other_than_loopback_with_no_key_gets_a_warning(host, is_open, capsys):
    for has_key in False, True:
        serve._warn_if_open(f"http://{host}:8000/v1", has_key)
        assert ("with no key" in capsys.readouterr().err) == (is_open and not has_key)


def test_a_scalar_input_is_listed_as_one_element_and_takes_either_shape():
    session = open_session(make_model("g (float k) => (float y) { y = Neg(k) }"), "cpu")
    assert protocol.describe_input(session._pool.inputs[0])["shape"] == [1]
    for shape in (), (1,):
        assert asyncio.run(Batcher(session, 8).run({"k": np.full(shape, 2, np.float32)}, ("y",)))["y"].tolist() == -2


def test_a_map_passes_as_the_matrix_of_its_values():
    text = 'g (float[N,2] x) => (y) { y = ai.onnx.ml.ZipMap<classlabels_strings=["no", "yes"]>(x) }'
    session, x = open_session(make_model(text, domains={"ai.onnx.ml": 3}), "cpu"), random(3, 2)
    described = {"name": "y", "datatype": "FP32", "shape": [-1, 2], "parameters": {"keys": ("no", "yes")}}
    assert protocol.describe(session._pool.outputs[0]) == described
    np.testing.assert_array_equal(asyncio.run(Batcher(session, 8).run({"x": x}, ("y",)))["y"], x)
