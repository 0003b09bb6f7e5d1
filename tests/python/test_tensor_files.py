"""Tensor files as people save them, through the command."""

import io
import pickle
import subprocess
import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest
from support import BUILD, assert_close, random


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_identity(like, path, output="out.npz"):
    element = onnx.helper.np_dtype_to_tensor_dtype(like.dtype)
    x, y = (onnx.helper.make_tensor_value_info(name, element, like.shape) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Identity", ["x"], ["y"])], "g", [x], [y])
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)]), "m.onnx")
    command = [BUILD / "precast", "run", "m.onnx", "--device", "cpu", "--input", path, "--output", output]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)


def round_trip(like, path):
    result = run_identity(like, path)
    assert result.returncode == 0, result.stderr
    with np.load("out.npz") as outputs:
        return outputs["y"]


def npy(array, **keywords):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, **keywords)
    return file.getvalue()


def archive(members, method=zipfile.ZIP_STORED, comment=b""):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as writer:
        writer.comment = comment
        for name, contents in members.items():
            writer.writestr(name, contents)
    return file.getvalue()


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"])
def test_each_type_in_the_other_order_of_axes_and_bytes(dtype):
    array = (np.arange(24).reshape(2, 3, 4) * 5).astype(dtype)
    np.save("x.npy", np.asfortranarray(array.astype(array.dtype.newbyteorder(">"))))
    assert_close(round_trip(array, "x.npy"), array, 0, 0)


ARRAY = random(3, 5)
FORMS = {
    "version 2": npy(ARRAY, version=(2, 0)),
    "version 3": npy(ARRAY, version=(3, 0)),
    "Python 2": npy(ARRAY).replace(b"(3, 5), }  ", b"(3L, 5L), }"),
    "deflated": archive({"x.npy": npy(ARRAY)}, zipfile.ZIP_DEFLATED),
    "zipped on a Mac": archive({"x.npy": npy(ARRAY), "__MACOSX/": b"", "__MACOSX/._x.npy": b"?"}, comment=b"hello"),
    "raw tensor": onnx.numpy_helper.from_array(ARRAY, "x").SerializeToString(),
    "typed tensor": onnx.helper.make_tensor("", onnx.TensorProto.FLOAT, ARRAY.shape, ARRAY.ravel()).SerializeToString(),
}


@pytest.mark.parametrize("form", FORMS)
def test_formats_are_told_by_content(form, tmp_path):
    (tmp_path / "données 1.bin").write_bytes(FORMS[form])
    assert_close(round_trip(ARRAY, "données 1.bin"), ARRAY, 0, 0)


@pytest.mark.parametrize("array", [np.array(2.5), np.zeros((2, 0, 3)), random(6, 8)[::2, ::-3]])
def test_scalars_empty_and_strided_arrays(array):
    np.savez_compressed("x.npz", x=array)
    assert_close(round_trip(array, "x.npz"), array, 0, 0)


def test_strings():
    words = np.array([["", "a"], ["né €", "😀"]])
    for stored in (words, words.astype(">U9"), np.char.encode(words, "utf-8")):
        np.save("x.npy", stored)
        assert round_trip(words.astype(object), "x.npy").tolist() == words.tolist()


@pytest.mark.parametrize("text", [b"a\xc0\x80", b"\xed\xa0\x80b", b"\xf4\x90\x80\x80", b"\x80\xff"])
def test_bytes_that_are_not_utf8_are_written_as_replacement_characters(text):
    np.save("x.npy", np.array([text]))
    assert round_trip(np.array([""], object), "x.npy").tolist() == [text.decode(errors="replace")]


@pytest.mark.parametrize(("dtype", "widened"), [("bfloat16", "f4"), ("float8_e4m3fn", "f4"), ("int4", "i1")])
def test_types_that_numpy_lacks(dtype, widened):
    array = np.array([-3, 0, 7]).astype(getattr(ml_dtypes, dtype))
    onnx.save_tensor(onnx.numpy_helper.from_array(array), "x.pb")
    assert_close(round_trip(array, "x.pb"), array.astype(widened), 0, 0)
    assert run_identity(array, "x.pb", "y.pb").returncode == 0
    assert onnx.numpy_helper.to_array(onnx.load_tensor("y.pb")).tobytes() == array.tobytes()


def test_bfloat16_as_ml_dtypes_saves_it():
    array = np.array([-1.5, 256], ml_dtypes.bfloat16)
    np.save("x.npy", array)
    assert_close(round_trip(array, "x.npy"), np.float32([-1.5, 256]), 0, 0)


WHOLE = archive({"x.npy": npy(ARRAY)})
REFUSED = {
    "pickled Python objects": npy(np.array([{}], object), allow_pickle=True),
    "Python pickle": pickle.dumps(ARRAY),
    "PyTorch file": archive({"archive/data.pkl": b""}),
    "structured": npy(np.zeros(2, [("a", "f4")])),
    "type '<c8'": npy(ARRAY.astype(np.complex64)),
    "type '<M8[s]'": npy(np.zeros(2, "datetime64[s]")),
    "14 of the 15 elements": npy(ARRAY)[:-1],
    "cut short in its header": npy(ARRAY)[:20],
    "header is malformed": npy(ARRAY).replace(b"shape", b"shope"),
    "too large": npy(ARRAY).replace(b"(3, 5), }" + b" " * 20, b"(99999999999, 99999999999), }"),
    "damaged or cut short": WHOLE[:-30],
    "'x.npy' is damaged: CRC error": WHOLE[:170] + bytes([WHOLE[170] ^ 1]) + WHOLE[171:],
    "another method than deflate": archive({"x.npy": npy(ARRAY)}, zipfile.ZIP_BZIP2),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "is empty": b"",
    "not a NumPy .npy or .npz file": b"1.0, 2.0, 3.0\n",
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_file_is_named_with_its_fault(message, tmp_path):
    (tmp_path / "bad.npy").write_bytes(REFUSED[message])
    result = run_identity(ARRAY, "bad.npy")
    assert result.returncode == 1
    assert "bad.npy: " in result.stderr
    assert message in result.stderr
