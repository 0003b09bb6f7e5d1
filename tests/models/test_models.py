"""Published models against ONNX Runtime. See catalogue.py for a machine with no network."""

import functools
import os
from pathlib import Path

import catalogue
import numpy as np
import onnxruntime
import pytest
from graphs import steps_of
from support import open_session, relative_error

# Relative norms. The float16 file rounds at every node. In the quantised one, an activation near a boundary takes
# either code and later layers amplify that: ONNX Runtime differs from itself by 0.11 between optimisation levels.
TOLERANCES = {"minilm_fp16": 1e-2, "minilm_quantized": 0.2}


@functools.lru_cache(maxsize=1)
def case(name):
    """The model, its requests and ONNX Runtime's answers."""
    if carried := os.environ.get("PRECAST_TEST_MODELS"):
        folder = Path(carried) / name
        if not folder.exists():
            pytest.skip(f"{folder} does not exist")
    else:
        folder = catalogue.prepared(name)
    model, requests = catalogue.load(folder)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level = 3
    reference = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return model, requests, [reference.run(None, request) for request in requests]


@pytest.mark.parametrize("name", catalogue.MAKERS)
def test_agrees_with_onnx_runtime(name, device):
    model, requests, answers = case(name)
    engine = open_session(model, device)
    for request, answer in zip(requests, answers, strict=True):
        for actual, expected in zip(engine.run(None, request), answer, strict=True):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            assert relative_error(actual, expected) <= TOLERANCES.get(name, 1e-4)


@pytest.mark.parametrize(("name", "attention_steps"), [("ocr_cls", 0), ("ocr_rec", 2)])
def test_a_paddle_export_has_no_step_for_a_batch_norm_or_an_activation(name, attention_steps, device):
    steps = steps_of(open_session(case(name)[0], device))
    in_maps = {node["op_type"] for step in steps if step["kind"] == "map" for node in step["nodes"]}
    assert not in_maps & {"BatchNormalization", "Clip", "Erf", "HardSigmoid", "Relu", "Sigmoid"}
    assert "Conv" in {node["op_type"] for step in steps for node in step["nodes"]}
    assert [step["kind"] for step in steps].count("attention") == attention_steps


def embeddings(tokens, mask):
    sums = (tokens.astype(np.float64) * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


@pytest.mark.parametrize(("name", "precision"), [("minilm", "tf32"), ("minilm", "fp16"), ("minilm_fp16", "fp16")])
def test_embeddings_are_within_a_cosine_of_0_999(name, precision, device):
    model, requests, answers = case(name)
    engine = open_session(model, device, precision=precision)
    for request, answer in zip(requests, answers, strict=True):
        ours, theirs = (embeddings(run[0], request["attention_mask"]) for run in (engine.run(None, request), answer))
        assert (ours * theirs).sum(axis=1).min() >= 0.999


def test_quantised_embeddings_are_as_near_the_original_as_onnx_runtimes(device):
    exact = case("minilm")[2]
    model, requests, answers = case("minilm_quantized")
    engine = open_session(model, device)
    ours = [relative_error(engine.run(None, r)[0], e[0]) for r, e in zip(requests, exact, strict=True)]
    theirs = [relative_error(a[0], e[0]) for a, e in zip(answers, exact, strict=True)]
    assert np.mean(ours) <= 1.2 * np.mean(theirs)
