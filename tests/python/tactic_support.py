"""Runs a model on one of the GPU's tactics and compares with ONNX Runtime in float32."""

import re

import numpy as np
from support import assert_close, make_model, open_session, reference

TOLERANCES = {np.float32: (1e-4, 1e-5), np.float16: (4e-3, 4e-3)}


def _converted(arrays, dtype):
    return {name: a.astype(dtype) if a.dtype.kind == "f" else a for name, a in arrays.items()}


def check_tactic(tactic, text, requests, dtype=np.float32, opset=21, initializers=None):
    """In `text` the type `real` stands for `dtype`. Both sides get the same rounded inputs. Gives the session."""
    weights = _converted({name: np.asarray(a) for name, a in (initializers or {}).items()}, dtype)
    name, precision = ("float", "fp32") if dtype == np.float32 else ("float16", "fp16")
    session = open_session(
        make_model(re.sub(r"\breal\b", name, text), opset, **weights),
        "cuda",
        prefer_tactics=tactic,
        precision=precision,
    )
    assert re.search(re.escape(tactic).replace(r"\*", r"\S*") + r"(\s|$)", session.explain()), session.explain()
    exact = make_model(re.sub(r"\breal\b", "float", text), opset, **_converted(weights, np.float32))
    for request in requests:
        feeds = _converted(request, dtype)
        expected = reference(exact, _converted(feeds, np.float32))
        expected = [a.astype(dtype) if a.dtype.kind == "f" else a for a in expected]
        assert_close(session.run(None, feeds), expected, *TOLERANCES[dtype])
    return session
