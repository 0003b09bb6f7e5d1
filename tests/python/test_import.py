"""Reading ONNX files: every way to store a tensor, functions, and files that are wrong."""

import json
import os
import subprocess

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import BUILD, assert_close, check, make_model, open_session, python, random

import precast

TYPES = [
    *(
        "float32",
        "float64",
        "float16",
        "int8",
        "int16",
        "int32",
        "int64",
        "uint8",
        "uint16",
        "uint32",
        "uint64",
        "bool",
    ),
    *("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn"),
    *("int4", "uint4", "int2", "uint2"),
]


def constant_model(tensor):
    model = make_model("g () => (double[?] y) { y = Cast <to = 11> (w) }", opset=25)
    model.graph.initializer.append(tensor)
    return model


def sample(name, count=7):
    numbers = np.resize([1, 0, 1, -2, -1, 0, 1], count)
    return (np.abs(numbers) if name.startswith("u") else numbers).astype(getattr(ml_dtypes, name, name))


@pytest.mark.parametrize("name", TYPES)
def test_every_type_reads_from_raw_and_typed_fields(name):
    values = sample(name)
    raw = numpy_helper.from_array(values, "w")
    for tensor in (raw, helper.make_tensor("w", raw.data_type, values.shape, values)):
        assert_close(open_session(constant_model(tensor)).run(None, {})[0], values.astype(np.float64))


@pytest.mark.parametrize("name", ["float16", "bool", "int4", "uint2"])
def test_external_tensors_survive_being_written_again(name, tmp_path):
    values = sample(name, 5001)
    model = constant_model(numpy_helper.from_array(values, "w"))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    session = open_session(tmp_path / "model.onnx", capture=tmp_path / "capture")
    assert_close(session.run(None, {})[0], values.astype(np.float64))
    replay = subprocess.run(
        [BUILD / "precast", "replay", tmp_path / "capture", "--json"], capture_output=True, check=True
    )
    assert json.loads(replay.stdout)["engines"][0]["same_bytes"]


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers_become_dense(indices):
    model = make_model("g () => (float[2,3] y) { y = Neg(w) }")
    values = numpy_helper.from_array(np.array([4, 5], np.float32), "w")
    model.graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 3])
    )
    assert open_session(model).run(None, {})[0].tolist() == [[0, -4, 0], [0, 0, -5]]
    model.graph.sparse_initializer[0].dims[1] = 2
    with pytest.raises(precast.InvalidModel, match="outside its shape"):
        open_session(model)


def test_nodes_may_come_in_any_order_and_weights_may_be_listed_as_inputs():
    model = make_model(
        """g (float[2] x, float[2] w, bool c) => (float[2] y) {
            y = If(c) <then_branch = a () => (float[2] t) { t = Neg(s) },
                       else_branch = b () => (float[2] e) { e = Abs(s) }>
            s = Add(p, w) p = Mul(x, x) }""",
        w=np.array([1, 2], np.float32),
    )
    session = open_session(model)
    assert [port.name for port in session.get_inputs()] == ["x", "c"]
    assert session.run(None, {"x": np.array([2, 3], np.float32), "c": np.array(True)})[0].tolist() == [-5, -11]


def test_declared_inner_and_output_shapes_are_not_believed(device):
    model = make_model("g (float[N,3] x) => (float[7,1] y) <float[1] t> { t = Transpose(x) y = Neg(t) }")
    assert_close(open_session(model, device).run(None, {"x": random(2, 3)})[0], -random(2, 3).T)


FUNCTIONS = """<ir_version: 10, opset_import: ["": 21, "local": 1]>
g (float[N] x, bool c) => (float[N] a, float[N] b, float[N] same, float[N] clipped) {
    a, same = local.Outer <slope = 0.5> (x, c)
    b = local.Outer(a, c)
    clipped = local.Bound(x, , top) }
<domain: "local", opset_import: ["": 21, "local": 1]>
Outer <slope: float = 0.25> (x, c) => (y, x) {
    y = If(c) <then_branch = a () => (t) { t = local.Inner <alpha: float = @slope> (x) },
               else_branch = b () => (e) { e = Neg(x) }> }
<domain: "local", opset_import: ["": 21]>
Inner <alpha> (x) => (y) { t = LeakyRelu <alpha: float = @alpha> (x) y = Add(t, t) }
<domain: "local", opset_import: ["": 21]>
Bound (x, low, high) => (y) { y = Clip(x, low, high) }"""


def test_functions_are_inlined_with_their_attributes_defaults_and_omissions():
    session = open_session(make_model(FUNCTIONS, top=np.float32(1)))
    outputs = session.run(None, {"x": np.array([-4, 3], np.float32), "c": np.array(True)})
    assert [output.tolist() for output in outputs] == [[-4, 6], [-2, 12], [-4, 3], [-4, 1]]


def test_an_old_opset_keeps_its_meaning():
    check(
        make_model("g (float[2,3,4] x) => (float[2,3,4] y) { y = Softmax(x) }", opset=7), "cpu", {"x": random(2, 3, 4)}
    )


# ---- Files that are wrong ----


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 90376263\n", "Git LFS pointer"),
        (b"PK\x03\x04" + bytes(40), "zip archive"),
        (b"<!DOCTYPE html>", "HTML"),
        (b"just some words", "not an ONNX model"),
        (b"\x08\x08", "no graph"),
    ],
)
def test_what_is_not_a_model_is_named(tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(precast.InvalidModel, match=f"model.onnx: .*{message}"):
        open_session(tmp_path / "model.onnx")


def test_a_file_cut_anywhere_says_so():
    whole = make_model("g (float[2] x) => (float[2] y) { y = Add(x, w) }", w=random(2)).SerializeToString()
    for size in range(1, len(whole)):
        with pytest.raises(precast.InvalidModel, match="cut short"):
            open_session(whole[:size])


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Add(x, ghost)", "node 'y_node' .Add. reads 'ghost', which nothing defines"),
        ("a = Neg(x)", "nothing defines the output 'y'"),
        ("a = Add(x, y) y = Neg(a)", "cycle"),
        ("y = Neg(x) y = Abs(x)", "'y' is defined twice"),
        ("y = Add(x)", "node 'y_node' .Add.: input 1 is missing"),
        ("y, z = Neg(x)", "no output 1"),
        ("y = Softmax <axis = 1.5> (x)", "'axis' must hold integers, not floats"),
        ("y = Cast <to = 7> (x)", "the output 'y' is declared as float32, but its nodes give int64"),
    ],
)
def test_a_broken_graph_is_named(nodes, message):
    with pytest.raises(precast.InvalidModel, match=message):
        open_session(f"g (float[2] x) => (float[2] y) {{ {nodes} }}")


def test_unknown_operators_are_listed_all_at_once():
    model = make_model(
        """g (float[2] x, bool c) => (float[2] y) {
            a = Frobnicate(x) b = acme.Twist(a) d = Frobnicate(b)
            y = If(c) <then_branch = p () => (t) { [inner] t = Hidden(d) },
                       else_branch = q () => (e) { e = Neg(d) }> }""",
        domains={"acme": 1},
    )
    with pytest.raises(precast.Unsupported) as error:
        open_session(model)
    assert "Frobnicate (nodes 'a_node', 'd_node'); acme.Twist (node 'b_node'); Hidden (node 'inner')" in str(
        error.value
    )


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"dims": [3], "raw_data": bytes(8)}, precast.InvalidModel, "needs 12 bytes and has 8"),
        ({"dims": [1 << 38], "float_data": [1]}, precast.InvalidModel, "values and has 1"),
        ({"dims": [-1]}, precast.InvalidModel, "impossible shape"),
        ({"dims": [1 << 40] * 2}, precast.InvalidModel, "impossible shape"),
        ({"dims": [1] * 13}, precast.LimitExceeded, "limit of 12"),
        ({"data_type": 99}, precast.InvalidModel, "unknown element type 99"),
        ({"data_type": TensorProto.COMPLEX64}, precast.Unsupported, "complex64"),
    ],
)
def test_a_broken_tensor_is_named(fields, error, message):
    with pytest.raises(error, match=f"'w'.*{message}"):
        open_session(constant_model(TensorProto(**{"name": "w", "data_type": TensorProto.FLOAT, **fields})))


def test_an_opset_from_the_future_is_refused():
    with pytest.raises(precast.Unsupported, match="opset 99"):
        open_session(make_model("g (float[2] x) => (float[2] y) { y = Neg(x) }", opset=99))


# ---- External data ----


def external(dims, data_type=TensorProto.FLOAT, **entries):
    tensor = TensorProto(name="w", data_type=data_type, dims=dims, data_location=TensorProto.EXTERNAL)
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def write(path, model):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def test_external_data_may_be_unaligned_in_a_subfolder(tmp_path):
    path = write(tmp_path / "é b/model.onnx", constant_model(external([100], location="parts/data", offset=3)))
    (path.parent / "parts").mkdir()
    (path.parent / "parts/data").write_bytes(b"abc" + random(100).tobytes())
    assert_close(open_session(path).run(None, {})[0], random(100).astype(np.float64))
    with pytest.raises(precast.InvalidModel, match="open the model by its path"):
        open_session(path.read_bytes())


def hub_snapshot(cache, shared, location="model.onnx_data"):
    """A folder of links to a repository's blobs. Those that are `shared` link on, into the store of the whole cache."""
    snapshot, blobs = cache / "models--a--b/snapshots/main/onnx", cache / "models--a--b/blobs"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    model = constant_model(external([3], location=location)).SerializeToString()
    for name, blob, content in ("model.onnx", "a" * 64, model), ("model.onnx_data", "b" * 64, random(3).tobytes()):
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
        if name in shared:
            (cache / "blobs" / blob[:2]).mkdir(parents=True)
            (blobs / blob).symlink_to(f"../../blobs/{blob[:2]}/{blob}")
        (blobs / blob).write_bytes(content)
    return snapshot


@pytest.mark.parametrize("shared", [[], ["model.onnx"], ["model.onnx_data"], ["model.onnx", "model.onnx_data"]])
def test_external_data_follows_the_links_of_a_hub_cache(tmp_path, shared):
    snapshot = hub_snapshot(tmp_path / "hub", shared)
    (tmp_path / "mine.onnx").symlink_to(snapshot / "model.onnx")
    for path in snapshot / "model.onnx", tmp_path / "mine.onnx":
        assert_close(open_session(path).run(None, {})[0], random(3).astype(np.float64))


def test_a_hub_cache_opens_no_way_to_other_files(tmp_path):
    snapshot = hub_snapshot(tmp_path / "one", ["model.onnx_data"], f"../../../../blobs/bb/{'b' * 64}")
    with pytest.raises(precast.InvalidModel, match="outside the model's folder"):
        open_session(snapshot / "model.onnx")

    snapshot = hub_snapshot(tmp_path / "two", ["model.onnx"])
    (tmp_path / "two/token").write_bytes(bytes(12))
    blob = (snapshot / "model.onnx_data").resolve()
    blob.unlink()
    blob.symlink_to("../../token")
    with pytest.raises(precast.InvalidModel, match="outside the model's folder"):
        open_session(snapshot / "model.onnx")


@pytest.mark.parametrize(
    ("entries", "error", "message"),
    [
        ({"location": "../model-other/data"}, precast.InvalidModel, "outside the model's folder"),
        ({"location": "link"}, precast.InvalidModel, "outside the model's folder"),
        ({"location": "{absolute}"}, precast.InvalidModel, "needs a relative path"),
        ({"location": "absent"}, precast.FileError, "absent"),
        ({"location": "data", "offset": 4}, precast.InvalidModel, "cut short"),
        ({"location": "data", "offset": -4}, precast.InvalidModel, "offset '-4'"),
        ({"location": "data", "length": 8}, precast.InvalidModel, "needs 12 bytes and has 8"),
    ],
)
def test_external_data_that_strays_is_refused(tmp_path, entries, error, message):
    for folder in ("model", "model-other"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "data").write_bytes(bytes(12))
    (tmp_path / "model/link").symlink_to("../model-other/data")
    entries = {**entries, "location": entries["location"].format(absolute=tmp_path / "model-other/data")}
    with pytest.raises(error, match=message):
        open_session(write(tmp_path / "model/model.onnx", constant_model(external([3], **entries))))


# ---- Past 4 GB ----

ROWS, WIDTH = 4_400_000, 256
MARKED = [0, 2_097_152, 4_194_304, ROWS - 1]  # The middle ones start at 2^31 and 2^32 bytes.
GATHER = "g (int64[N] rows) => (float[N,256] y) { y = Gather(w, rows) }"


def append_table(path):
    """4.5 GB that take no room on the disk: zeros but for a few rows."""
    with open(path, "ab") as file:
        start = file.tell()
    with open(path, "r+b") as file:
        for row in MARKED:
            file.seek(start + row * WIDTH * 4)
            file.write(random(WIDTH, seed=row).tobytes())


def length_prefix(number, size):
    digits = [size >> shift & 0x7F | 0x80 for shift in range(0, 35, 7)]
    return bytes([number << 3 | 2, *digits[:-1], digits[-1] & 0x7F])


def table_beside_the_model(folder):
    model = make_model(GATHER)
    model.graph.initializer.append(external([ROWS, WIDTH], location="table"))
    append_table(folder / "table")
    write(folder / "model.onnx", model)


def table_inside_the_model(folder):
    """Protobuf's own library cannot write this."""
    model, size = make_model(GATHER), ROWS * WIDTH * 4
    graph = model.graph.SerializeToString()
    model.ClearField("graph")
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[ROWS, WIDTH]).SerializeToString()
    tensor += length_prefix(9, size)
    graph += length_prefix(5, len(tensor) + size) + tensor
    (folder / "model.onnx").write_bytes(model.SerializeToString() + length_prefix(7, len(graph) + size) + graph)
    append_table(folder / "model.onnx")


@pytest.mark.parametrize("make", [table_beside_the_model, table_inside_the_model])
def test_a_huge_table_is_right_with_one_copy_in_memory(device, tmp_path, make):
    if not os.environ.get("PRECAST_TEST_HUGE"):
        pytest.skip("takes 4.5 GB of memory; set PRECAST_TEST_HUGE=1")
    make(tmp_path)
    output = python(
        f"""
        import json, resource, numpy, precast
        limit = int({ROWS * WIDTH * 4} * 1.25)
        if "{device}" == "cpu":  # It counts private memory that can be written, and no mapped file.
            resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        session = precast.InferenceSession("model.onnx", device="{device}", cache_mode="off")
        print(json.dumps(session.run(None, {{"rows": numpy.array({[*MARKED, 5]})}})[0].tolist()))
        """,
        cwd=tmp_path,
    )
    expected = np.stack([*(random(WIDTH, seed=row) for row in MARKED), np.zeros(WIDTH, np.float32)])
    assert_close(np.array(json.loads(output), np.float32), expected, rtol=0, atol=0)
