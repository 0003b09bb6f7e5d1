"""What the fuzz targets have found, each made small."""

import numpy as np
import pytest
from support import make_model, open_session, random

import precast


def test_an_empty_output_with_a_huge_axis_is_refused(device):
    model = make_model(
        """g (float[4,2,W] x) => (float[?,?,?] y) {
            y = Resize <axes = [1, 2], keep_aspect_ratio_policy = "not_smaller"> (x, , , sizes) }""",
        sizes=np.array([1, 3]),
    )
    session = open_session(model, device)
    with pytest.raises(precast.Error, match=r"output 'y'.*too large"):
        session.run(None, {"x": random(4, 2, 0)})
    assert session.run(None, {"x": random(4, 2, 6)})[0].shape == (4, 1, 3)
