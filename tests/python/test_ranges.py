"""Shape ranges: as text and files, as a check on requests, and recorded from traffic."""

import json
import os
import time

import numpy as np
import onnx
import pytest
from graphs import plan_of
from support import assert_close, command, make_model, open_session, python, random, reference

import precast

PAIR = (
    "g (float[B,N] left, float[B,M] right) => (float[B,K] y) { inner = Neg(left)\n y = Concat<axis=1>(inner, right) }"
)
RESIZE = """g (float[1,1,H,W] x, int64[4] sizes) => (float[1,1,P,Q] y, int64[4,K] where) {
    pooled = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
    y = Resize<mode="nearest">(pooled, , , sizes)
    where = NonZero(x)
}"""
PADDLE = """\
shape_range_info {
  name: "inner"
  min_shape: 1
  min_shape: 2
  max_shape: 4
  max_shape: 64
  opt_shape: 2
  opt_shape: 16
}
shape_range_info {
  name: "left"
  min_shape: 1
  min_shape: 2
  max_shape: 4
  max_shape: 64
  opt_shape: 2
  opt_shape: 16
}
shape_range_info {
  name: "sh\\303\\251pe \\"0\\""
  min_shape: 2
  max_shape: 2
  opt_shape: 2
  min_value: -1
  min_value: 2
  max_value: -1
  max_value: 64
  opt_value: -1
  opt_value: 16
}
"""


def spans(ranges):
    return {t["name"]: (t["shape"]["min"], t["shape"]["opt"], t["shape"]["max"]) for t in ranges["tensors"]}


def built_for(**options):
    return spans(open_session(PAIR, cache_mode="off", **options).manifest()["ranges"])


def converted(path, to="json"):
    return command("ranges", "convert", path, "--to", to).stdout


def pair(batch, left, right):
    return {"left": random(batch, left), "right": random(batch, right)}


# Shape text.


@pytest.mark.parametrize(
    "text",
    [
        "left:2x16,right:2x8",
        " left : 2 x 16 , right : 2 x 8 ",
        "left:2X16,right:2×8",
        "left:2*16;right:2*8",
        "'left':2x16,'right':2x8,",
        '"left:2x16,right:2x8"',
        '"left":"2x16", "right":"2x8"',
        "left：2x16，right:2x8",
        "\ufeffleft:2x16,\r\nright:2x8\r\n",
        "# shapes\nleft:2x16 # ids\n// and\nright:2x8",
        "left:[2, 16], right:(2,8)",
        "left:2x16 right:2x8",
        "left:2x16,\\\n\tright:2\u00a0x\u00a08",
        "*:2x8,left:2x16",
        "left:2x16,right:2x8,inner:2x16",
    ],
)
def test_shape_text_as_people_type_it(text):
    assert built_for(opt_shapes=text) == {"left": ([2, 16],) * 3, "right": ([2, 8],) * 3}


def test_python_gives_shapes_as_a_mapping():
    assert built_for(opt_shapes={"left": (2, 16)}) == {"left": ([2, 16],) * 3}


def test_names_with_colons_and_scalars():
    text = "input:0:1x3,'a,b:1':2,onnx::Conv_1:4,s:scalar,t:"
    ranges = json.loads(command("ranges", "merge", "--opt-shapes", text).stdout)
    opts = {name: span[1] for name, span in spans(ranges).items()}
    assert opts == {"input:0": [1, 3], "a,b:1": [2], "onnx::Conv_1": [4], "s": [], "t": []}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"min": 1, "max": 9}, (1, 9, 9)),
        ({"min": 1, "opt": 4}, (1, 4, 4)),
        ({"opt": 4, "max": 9}, (4, 4, 9)),
        ({"max": 9}, (9, 9, 9)),
    ],
)
def test_missing_bounds_follow_trtexec(given, expected):
    options = {f"{bound}_shapes": f"left:1x{size}" for bound, size in given.items()}
    assert built_for(**options)["left"] == tuple([1, size] for size in expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opt_shapes": "lefft:1x2"}, "opt_shapes: the model has no input 'lefft'; did you mean 'left'"),
        ({"opt_shapes": "image:1x2"}, "its inputs are left, right"),
        (
            {"min_shapes": "left:1x9", "max_shapes": "left:1x8"},
            r"min shape of 'left', \[1,9\], is above its max.*position 1",
        ),
        ({"min_shapes": "left:1x9", "max_shapes": "left:1x9x9"}, "lengths differ"),
        ({"max_shapes": "left:1x2x3"}, "max_shapes: 'left' is given .* of rank 3.*takes rank 2"),
        ({"opt_shapes": "left:1xx2"}, "cannot read 'left:1xx2'"),
        ({"opt_shapes": "left:1,2"}, "put x between sizes"),
        ({"opt_shapes": "left:-1x2"}, "every size must be a number"),
        ({"opt_shapes": "left:1x2.5"}, "cannot read"),
        ({"opt_shapes": "left:1 2"}, "cannot read"),
        ({"opt_shapes": "“left”:1x2"}, "opt_shapes: line 1 has a curly quote"),
        ({"opt_shapes": "left"}, "write NAME:SIZES"),
        ({"opt_shapes": "left:1x99999999999999999999"}, "larger than 2"),
        ({"opt_shapes": "left:" + "x".join("1" * 13)}, "more than 12 axes"),
    ],
)
def test_bad_shape_text_names_its_place(options, message):
    with pytest.raises(precast.InvalidArgument, match=message):
        open_session(PAIR, **options)


def test_a_size_that_the_model_fixes_otherwise():
    with pytest.raises(precast.InvalidArgument, match="axis 1 of 'x' is given as 3, but the model fixes it at 1"):
        open_session(RESIZE, opt_shapes="x:1x3x8x8")


def test_an_input_given_twice_while_another_has_no_range(log):
    assert built_for(opt_shapes="left:1x4,left:1x8") == {"left": ([1, 4], [1, 4], [1, 8])}
    assert len(log) == 1
    assert "'left' is given twice" in log[0]
    assert "'right' has no range" in log[0]
    built_for(opt_shapes="left:1x4,right:1x2,left:1x8,right:1x3")
    assert len(log) == 1


# Files.

LEFT = {"left": ([1, 2], [2, 16], [4, 64])}
OWN = """{"format": "precast-ranges", "version": 1, "tensors": [
{"name": "left", "shape": {"min": [1, 2], "opt": [2, 16], "max": [4, 64]}}]}
"""
FILES = {
    "own": OWN,
    "own edited": "// ranges\n" + OWN.replace("]}}]", "],},}, # the last\n]"),
    "own with floats": OWN.replace("16", "16.0"),
    "paddle": PADDLE,
    "paddle in lists": "# note\nshape_range_info: < opt_shape: [2, 16]; max_shape: [4,64,] "
    "min_shape: [1, 2], name: 'left' >",
    "trtexec": "trtexec --minShapes=left:1x2 \\\n  --optShapes='left':2x16 --maxShapes left:4x64\n",
    "trtexec, typed": "trtexec --minShapes=\\'left\\':1x2 \\ \n -optShapes=left:2x16 `\n --maxShapes=left:4x64\n",
    "provider": json.dumps(
        {
            f"trt_profile_{k}_shapes": f"left:{v}"
            for k, v in zip(("min", "opt", "max"), ("1x2", "2x16", "4x64"), strict=True)
        },
        indent=1,
    ),
    "python": "{'trt_fp16_enable': True, 'trt_profile_min_shapes': 'left:1x2',\n"
    "'trt_profile_opt_shapes': 'left:2x16', 'trt_profile_max_shapes': 'left:4x64'}",
    "settings": "min_shapes = left:1x2\nopt_shapes = left:2x16\nmax_shapes = left:4x64\n",
    "singular": "min_shape = left:1x2 --optShape=left:2x16 --max-shapes left:4x64",
    "mappings": json.dumps({"min_shapes": {"left": [1, 2]}, "opt_shapes": {"left": [2, 16]}})[:-1]
    + ',\n"max_shapes": {\n "left": (4, 64)\n}}',
    "mappings, indented": json.dumps(
        {f"{k}_shapes": {"left": v} for k, v in zip(("min", "opt", "max"), LEFT["left"], strict=True)}, indent=2
    ),
}


@pytest.mark.parametrize("text", FILES.values(), ids=FILES)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_range_files_as_people_save_them(tmp_path, log, text, encoding, newline):
    path = tmp_path / "my rangés.txt"
    path.write_text(text, encoding=encoding, newline=newline)
    assert built_for(ranges=path) == LEFT
    assert not log


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (OWN.encode("utf-16-le"), "UTF-16 with no byte-order mark"),
        (OWN.encode("utf-16-be"), "UTF-16 with no byte-order mark"),
        (OWN.encode("utf-16")[:-1], "line 2 is not valid UTF-16"),
        ("right:2x8\nleft:2×16".encode("latin-1"), "line 2 is not UTF-8"),
        ("# it’s fine here\n‘left’:2x16".encode(), "line 2 has a curly quote"),
        (f"```json\n{OWN}```\n".encode(), "line 1 has a Markdown fence"),
        (b"trtexec --onnx=m.onnx --fp16", "has no --shapes.* only --onnx, --fp16"),
        ("trtexec –optShapes=left:2x16 --maxShapes=left:4x64".encode(), "line 1 has a long dash"),
    ],
    ids=range(8),
)
def test_a_file_that_would_need_a_guess_names_its_fault(tmp_path, content, message):
    (tmp_path / "r.txt").write_bytes(content)
    with pytest.raises(precast.InvalidArgument, match=rf"r\.txt: .*{message}"):
        open_session(PAIR, ranges=tmp_path / "r.txt")


def test_a_saved_command_line_says_which_flags_were_not_applied(tmp_path, log):
    (tmp_path / "r.sh").write_text("trtexec --onnx=a--b.onnx --shapes=left:2x16 \\\n --fp16 '--saveEngine=a b.plan'\n")
    assert built_for(ranges=tmp_path / "r.sh") == {"left": ([2, 16],) * 3}
    assert len(log) == 1
    assert "not applied: --onnx, --fp16, --saveEngine." in log[0]


def test_a_paddle_file_survives_a_round_trip(tmp_path):
    (tmp_path / "in.pbtxt").write_text(PADDLE)
    command("ranges", "merge", tmp_path / "in.pbtxt", "--output", tmp_path / "ranges.json")
    assert json.loads((tmp_path / "ranges.json").read_text())["tensors"][2]["name"] == 'shépe "0"'
    assert converted(tmp_path / "ranges.json", "paddle") == PADDLE


@pytest.mark.parametrize("to", ["json", "paddle", "trtexec", "onnxruntime"])
def test_each_format_reads_what_it_writes(tmp_path, to):
    flags = ["--min-shapes=a:0:1x2,b:3", "--opt-shapes=a:0:2x2,b:3", "--max-shapes=a:0:8x2,b:5"]
    command("ranges", "merge", *flags, "--to", to, "--output", tmp_path / "ranges")
    assert spans(json.loads(converted(tmp_path / "ranges"))) == {"a:0": ([1, 2], [2, 2], [8, 2]), "b": ([3], [3], [5])}


def test_a_request_is_the_same_whatever_the_order_of_its_names(tmp_path):
    for name, shapes in ("a", {"x": [2], "y": [3]}), ("b", {"y": [3], "x": [2]}):
        requests = [{"seen": 4, "shapes": shapes}]
        (tmp_path / name).write_text(json.dumps({"format": "precast-ranges", "version": 1, "requests": requests}))
    merged = json.loads(command("ranges", "merge", tmp_path / "a", tmp_path / "b").stdout)
    assert merged["requests"] == [{"seen": 8, "shapes": {"x": [2], "y": [3]}}]


def test_names_that_json_cannot_tell_apart_are_one_name(tmp_path):
    entry = 'shape_range_info {{ name: "{}" opt_shape: {} }}\n'.format
    (tmp_path / "alike.txt").write_text(entry(r"a\350", [2, 4]) + entry(r"a\351", [9, 4]))
    assert [(t["name"], t["shape"]["max"]) for t in json.loads(converted(tmp_path / "alike.txt"))["tensors"]] == [
        ("a\ufffd", [9, 4])
    ]
    (tmp_path / "unlike.txt").write_text(entry(r"a\350", [2, 4]) + entry(r"a\351", [9]))
    refusal = command("ranges", "convert", tmp_path / "unlike.txt", "--to", "json", status=1, errors="replace")
    assert "rank 2 before" in refusal.stderr


def test_paddle_writes_a_scalar_as_one_element(tmp_path):
    (tmp_path / "r.pbtxt").write_text('shape_range_info { name: "x" min_shape: 1 max_shape: 1 opt_shape: 1 }')
    session = open_session(
        "g (float x) => (float y) { y = Neg(x) }", ranges=tmp_path / "r.pbtxt", out_of_range="refuse"
    )
    assert session.run(None, {"x": np.float32(2)})[0] == -2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PADDLE.replace("max_shape: 64", "max_shape: many", 1), r"r\.txt:6: expected a whole number at 'many'"),
        (PADDLE.replace("opt_shape", "best_shape", 1), r"r\.txt:7: expected name, min_shape"),
        (PADDLE[:50], "but the file ends"),
        (PADDLE.replace("max_shape: 4", "max_shape: 0", 1), r"r\.txt:1: the min shape of 'inner'.* is above its max"),
        ("--minShapes=left:1x2\n--maxShapes=left:4y64", r"r\.txt:2: cannot read 'left:4y64'"),
        (OWN[:-10], r"r\.txt: line 2, column"),
        (OWN.replace("[2, 16]", '[2, "16"]'), r"r\.txt: tensors\[0\]\.shape\.opt: expected a whole number"),
        (OWN.replace("]", ", 1]", 3), r"r\.txt: tensors\[0\]: 'left' is given .* of rank 3"),
        ('{"a": 1}', 'is not "precast-ranges"'),
        (OWN.replace("left", ""), r"tensors\[0\]: the name is empty"),
        ("ab\0c", "not text"),
    ],
)
def test_a_malformed_file_is_an_error_with_its_place(tmp_path, text, message):
    (tmp_path / "r.txt").write_text(text)
    with pytest.raises(precast.InvalidArgument, match=message):
        open_session(PAIR, ranges=tmp_path / "r.txt")


def test_an_empty_file_is_never_taken_in_silence(tmp_path, log):
    (tmp_path / "r.txt").touch()
    assert "is empty" in command("ranges", "show", tmp_path / "r.txt", status=1).stderr
    open_session(PAIR, ranges=tmp_path / "r.txt")
    assert "no range for any input" in log[0]


def test_a_file_of_a_later_version_or_for_another_model(tmp_path, log):
    path = tmp_path / "r.json"
    path.write_text(OWN.replace('"version": 1', '"version": 2'))
    with pytest.raises(precast.Unsupported, match="version 2"):
        open_session(PAIR, ranges=path)
    path.write_text(OWN.replace("left", "lefft"))
    open_session(PAIR, ranges=path)
    assert "did you mean 'left'" in log[0]
    assert "no range for any input" in log[1]


# Requests outside the ranges.

BOUNDS = {"min_shapes": "left:1x2,right:1x2", "max_shapes": "left:2x8,right:2x8"}


def test_a_request_outside_the_ranges_runs_and_is_counted(device):
    session = open_session(PAIR, device, **BOUNDS)
    for feeds, count in [(pair(2, 8, 2), 0), (pair(2, 9, 2), 1), (pair(1, 2, 1), 2), (pair(1, 2, 2), 2)]:
        assert_close(session.run(None, feeds), reference(PAIR, feeds))
        assert session.stats()["runs_out_of_range"] == count


def test_refusal_names_the_input_its_size_and_the_range(device, tmp_path):
    open_session(PAIR, device, **BOUNDS).save(tmp_path / "pair.precast")
    session = precast.InferenceSession(tmp_path / "pair.precast", out_of_range="refuse")
    with pytest.raises(precast.OutOfRange, match=r"input 'right' has the shape \[2,9\].*\[1,2\] to \[2,8\]"):
        session.run(None, pair(2, 8, 9))
    assert_close(session.run(None, pair(2, 3, 4)), reference(PAIR, pair(2, 3, 4)))


# Recording.


def resize_request(height, size, hits=3):
    x = np.zeros((1, 1, height, 8), np.float32)
    x.flat[:hits] = 1
    return {"x": x, "sizes": np.array([1, 1, size, size + 1])}


def record(path, model, device, **options):
    session = open_session(model, device, record_ranges=path, **options)
    for height, size, hits, repeats in [(4, 5, 0, 1), (16, 3, 7, 5), (40, 9, 30, 2)]:
        for _ in range(repeats):
            session.run(None, resize_request(height, size, hits))
    del session
    return json.loads(path.read_text())


def test_recording_collects_shapes_values_counts_and_frequencies(device, tmp_path):
    ranges = record(tmp_path / "r.json", RESIZE, device)
    assert ranges["runs"] == 8
    assert spans(ranges)["x"] == ([1, 1, 4, 8], [1, 1, 16, 8], [1, 1, 40, 8])
    x, sizes = ranges["tensors"]
    assert x["histograms"][2] == {"up_to": [4, 16, 48], "seen": [1, 5, 2]}
    assert sizes["values"] == {"min": [1, 1, 3, 4], "opt": [1, 1, 3, 4], "max": [1, 1, 9, 10]}
    assert [(r["seen"], r["shapes"]["x"][2]) for r in ranges["requests"]] == [(5, 16), (2, 40), (1, 4)]
    assert [(c["min"], c["max"]) for c in ranges["counts"] if "where" in c["name"]] == [(0, 30)]
    table = command("ranges", "show", tmp_path / "r.json").stdout
    assert "min 1x1x4x8   opt 1x1x16x8   max 1x1x40x8" in table
    assert "5 " + "#" * 40 + "\n" in table


def test_every_way_of_running_records_the_same_ranges(device, tmp_path):
    expected = record(tmp_path / "cpu.json", RESIZE, "cpu")
    open_session(RESIZE, device).save(tmp_path / "model.precast")
    for name, model, options in [
        ("frozen", RESIZE, {"cache_mode": "frozen"}),
        ("file", tmp_path / "model.precast", {}),
    ]:
        ranges = record(tmp_path / f"{name}.json", model, device, **options)
        assert (ranges["tensors"], ranges["requests"]) == (expected["tensors"], expected["requests"])


def test_the_values_of_a_shape_input_on_the_device_are_recorded(accelerator, tmp_path):
    session = open_session(RESIZE, accelerator, record_ranges=tmp_path / "r.json")
    feeds = {name: precast.OrtValue.ortvalue_from_numpy(x, accelerator) for name, x in resize_request(8, 4).items()}
    session.run(None, feeds)
    del session
    assert json.loads((tmp_path / "r.json").read_text())["tensors"][1]["values"]["opt"] == [1, 1, 4, 5]


def test_two_processes_collect_into_one_file(device, tmp_path):
    onnx.save(make_model(RESIZE), tmp_path / "model.onnx")
    path = tmp_path / "r.json"
    ours = open_session(RESIZE, device, record_ranges=path)
    ours.run(None, resize_request(8, 4))
    np.savez(tmp_path / "in.npz", **resize_request(20, 12))
    command("run", tmp_path / "model.onnx", "--input", tmp_path / "in.npz", "--device", device, "--record-ranges", path)
    ours.run(None, resize_request(8, 4))
    del ours
    ranges = json.loads(path.read_text())
    assert ranges["runs"] == 3
    assert ranges["tensors"][1]["values"] == {"min": [1, 1, 4, 5], "opt": [1, 1, 4, 5], "max": [1, 1, 12, 13]}

    session = open_session(RESIZE, device, ranges=path)
    for size, count in [(10, 0), (30, 1)]:
        assert_close(session.run(None, resize_request(12, size)), reference(RESIZE, resize_request(12, size)))
        assert session.stats()["runs_out_of_range"] == count


def test_the_file_is_written_while_the_engine_lives(tmp_path):
    session = open_session(PAIR, record_ranges=tmp_path / "r.json")
    for runs in (1, 2):
        session.run(None, pair(1, runs, 1))
        deadline = time.monotonic() + 60
        while json.loads((tmp_path / "r.json").read_text())["runs"] < runs:
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_forked_children_and_an_exit_without_freeing_record_each_run_once(tmp_path):
    onnx.save(make_model(PAIR), tmp_path / "model.onnx")
    code = """
        import ctypes, os, sys, numpy, precast
        session = precast.InferenceSession("model.onnx", device="cpu", record_ranges="r.json")
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))
        os.chdir("/")
        run = lambda n: session.run(None, {"left": numpy.ones((1, n), "f"), "right": numpy.ones((1, 1), "f")})
        run(1), run(2), run(3)
        for n in (4, 5):
            if os.fork() == 0:
                run(n), run(n)
                sys.exit()
        os.wait(), os.wait()
    """
    python(code, cwd=tmp_path)
    ranges = json.loads((tmp_path / "r.json").read_text())
    assert {r["shapes"]["left"][1]: r["seen"] for r in ranges["requests"]} == {1: 1, 2: 1, 3: 1, 4: 2, 5: 2}


def test_many_shapes_keep_exact_bounds_in_a_bounded_file(tmp_path):
    session = open_session(PAIR, record_ranges=tmp_path / "r.json")
    for size in [*range(1, 601), 77, 77]:
        session.run(None, {"left": np.ones((1, size), np.float32), "right": np.ones((1, 1), np.float32)})
    del session
    ranges = json.loads((tmp_path / "r.json").read_text())
    assert (ranges["runs"], len(ranges["requests"])) == (602, 256)
    assert spans(ranges)["left"] == ([1, 1], [1, 77], [1, 600])


def test_recording_in_paddles_format(tmp_path):
    open_session(PAIR, record_ranges=tmp_path / "r.pbtxt").run(None, pair(1, 2, 3))
    assert (tmp_path / "r.pbtxt").read_text().startswith('shape_range_info {\n  name: "left"\n  min_shape: 1\n')


def test_a_service_may_tune_from_the_file_that_it_records(tmp_path, log):
    options = {"ranges": tmp_path / "r.json", "record_ranges": tmp_path / "r.json"}
    open_session(PAIR, **options).run(None, pair(1, 2, 3))
    assert built_for(**options)["right"] == ([1, 3],) * 3
    assert not log


def test_a_path_that_cannot_be_written_fails_at_load(tmp_path):
    with pytest.raises(precast.FileError, match="record_ranges: cannot write .*absent"):
        open_session(PAIR, record_ranges=tmp_path / "absent" / "r.json")
    (tmp_path / "notes.txt").write_text("not to be lost")
    with pytest.raises(precast.InvalidArgument, match="record_ranges: .*notes.txt:1"):
        open_session(PAIR, record_ranges=tmp_path / "notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "not to be lost"
    assert os.listdir(tmp_path) == ["notes.txt"]


@pytest.mark.parametrize("name", ["B", "STEPS"])
@pytest.mark.parametrize("operands", ["x, t", "t, x"])
def test_the_fast_plan_serves_the_usual_request(device, name, operands):
    """One timestep goes with a batch of images, whether or not the file says that there are as many."""
    model = make_model(f"g (float[B,5] x, float[{name},5] t) => (float[B,5] y) {{ y = Add({operands}) }}")
    for usual, shape in {1: [1, 5], 4: ["x[0]", 5]}.items():
        session = open_session(model, device, opt_shapes=f"x:4x5,t:{usual}x5")
        assert [tensor["shape"] for tensor in plan_of(session)["inputs"]] == [["x[0]", 5], shape]
        for rows, steps in [(4, 1), (3, 3), (1, 2), (1, 1)]:
            feeds = {"x": random(rows, 5), "t": random(steps, 5, seed=1)}
            assert_close(session.run(None, feeds), [feeds["x"] + feeds["t"]])
