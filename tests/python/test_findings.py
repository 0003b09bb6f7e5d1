"""What the fuzz targets have found, each made small."""

import numpy as np
import pytest
from support import make_model, open_session, random

import precast


def test_an_empty_output_with_a_huge_axis_is_refused(device):
    session = open_session("g (float[W] x, int64[3] sizes) => (float[?,?,?] y) { y = Expand(x, sizes) }", device)
    with pytest.raises(precast.Error, match=r"output 'y'.*too large"):
        session.run(None, {"x": random(0), "sizes": np.array([1 << 31, 1 << 31, 1])})


def test_an_empty_axis_has_no_aspect_ratio(device):
    model = make_model(
        """g (float[4,2,W] x) => (float[?,?,?] y) {
            y = Resize <axes = [1, 2], keep_aspect_ratio_policy = "not_smaller"> (x, , , sizes) }""",
        sizes=np.array([1, 3]),
    )
    session = open_session(model, device)
    with pytest.raises(precast.Error, match=r"'y_node'.*aspect ratio"):
        session.run(None, {"x": random(4, 2, 0)})
    assert session.run(None, {"x": random(4, 2, 6)})[0].shape == (4, 1, 3)


HUGE = {"n31": np.array([1 << 31, 1]), "n32": np.array([1 << 32, 1]), "both": np.array([1 << 32, 1 << 40])}
WRAPPING_SIZES = {
    "across axes": "t = Tile(x, both)",
    "in one axis": "a = Tile(x, n32) t = Tile(a, n32)",
    "in a sum": "a = Tile(x, n31) b = Tile(a, n31) t = Concat <axis = 0> (b, b, b, b)",
}


@pytest.mark.parametrize("reader", ["Identity(t)", "ReduceSum(t)"])
@pytest.mark.parametrize("nodes", WRAPPING_SIZES.values(), ids=WRAPPING_SIZES)
def test_a_size_that_is_a_multiple_of_two_to_the_64_is_not_taken_for_zero(device, nodes, reader):
    constants = {name: value for name, value in HUGE.items() if name in nodes}
    session = open_session(
        make_model(f"g (float[H,W] x) => (float[?,?] y) {{ {nodes} y = {reader} }}", **constants), device
    )
    with pytest.raises(precast.Error, match=r"more than 2\^63 elements"):
        session.run(None, {"x": random(6, 6)})
    assert not session.run(None, {"x": random(0, 0)})[0].any()
