"""TensorRT's EfficientNMS_TRT, against its description written out in NumPy."""

import numpy as np
import pytest
from graphs import steps_of
from onnx import helper
from support import assert_close, open_session, random

SETTINGS = {"score_threshold": 0.3, "iou_threshold": 0.4, "max_output_boxes": 30, "background_class": -1}


def detector(feeds, domain="TRT", **settings):
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), [f"{name}_images", "boxes", *x.shape[2:]]
        )
        for name, x in feeds.items()
    ]
    names = ["count", "corners", "confidences", "classes"]
    node = helper.make_node("EfficientNMS_TRT", list(feeds), names, domain=domain, plugin_version="1", **settings)
    graph = helper.make_graph([node], "g", inputs, list(map(helper.make_empty_tensor_value_info, names)))
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)])


def ordered(boxes):
    return np.concatenate([np.minimum(boxes[..., :2], boxes[..., 2:]), np.maximum(boxes[..., :2], boxes[..., 2:])], -1)


def overlap(a, b):
    shared = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0).prod()
    return shared and shared / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared)


def expected(feeds, **settings):
    scores, boxes = feeds["scores"].astype(np.float32), feeds["boxes"].astype(np.float32)
    boxes = np.broadcast_to(boxes if boxes.ndim == 4 else boxes[:, :, None], (*scores.shape, 4))
    anchors = feeds["anchors"][:, :, None] if "anchors" in feeds else None
    if settings.get("box_coding"):
        centre, size = boxes[..., :2], boxes[..., 2:]
        if anchors is not None:
            centre, size = centre * anchors[..., 2:] + anchors[..., :2], anchors[..., 2:] * np.exp(size)
        boxes = np.concatenate([centre - size / 2, centre + size / 2], -1)
    elif anchors is not None:
        boxes = ordered(boxes) + ordered(anchors)
    scores = 1 / (1 + np.exp(-scores)) if settings.get("score_activation") else scores

    images, most, dtype = len(scores), settings["max_output_boxes"], feeds["scores"].dtype
    count, classes = np.zeros((images, 1), np.int32), np.zeros((images, most), np.int32)
    corners, confidences = np.zeros((images, most, 4), dtype), np.zeros((images, most), dtype)
    for image in range(images):
        kept = []
        for box, label in zip(
            *np.unravel_index(np.argsort(-scores[image], None, "stable"), scores.shape[1:]), strict=True
        ):
            score, own = scores[image, box, label], boxes[image, box, label]
            if not score >= settings["score_threshold"] or label == settings["background_class"] or len(kept) == most:
                continue
            rivals = (other for other, its_label in kept if settings.get("class_agnostic") or its_label == label)
            if all(overlap(ordered(own), other) < settings["iou_threshold"] for other in rivals):
                corners[image, len(kept)], confidences[image, len(kept)], classes[image, len(kept)] = own, score, label
                kept.append((ordered(own), label))
        count[image] = len(kept)
    return [count, corners, confidences, classes]


def request(images, count, per_class=False, dtype=np.float32):
    boxes = random(images, count, *[3] * per_class, 4) / 2 + [0, 0, 2, 2]
    return {"boxes": boxes.astype(dtype), "scores": np.tanh(random(images, count, 3)).astype(dtype)}


@pytest.mark.parametrize(
    ("more", "per_class", "anchored"),
    [
        ({}, False, False),
        ({"class_agnostic": 1, "background_class": 0}, False, False),
        ({"box_coding": 1, "score_activation": 1, "score_threshold": 0.6}, True, False),
        ({"max_output_boxes": 4}, False, True),
        ({"box_coding": 1}, True, True),
    ],
)
def test_each_setting(device, more, per_class, anchored):
    session, settings = None, SETTINGS | more
    for images, count in (2, 50), (1, 3), (2, 0):
        feeds = request(images, count, per_class) | ({"anchors": 1 + np.abs(random(1, count, 4))} if anchored else {})
        session = session or open_session(detector(feeds, **settings), device)
        assert_close(session.run(None, feeds), expected(feeds, **settings))
    assert not {"fetch", "late", "copy"} & {step["kind"] for step in steps_of(session)}


@pytest.mark.parametrize("tactic", ["nms.masks", "nms.direct"])
def test_labels_across_tiles(gpu, tactic):
    feeds, settings = request(2, 700), SETTINGS | {"iou_threshold": 0.6, "max_output_boxes": 500}
    session = open_session(detector(feeds, **settings), gpu, prefer_tactics=tactic)
    assert tactic in [step["tactic"] for step in session.profile(feeds)["steps"]]
    assert_close(session.run(None, feeds), expected(feeds, **settings))


@pytest.mark.parametrize("domain", ["", "trt", "trt.plugins"])
def test_thresholds_are_inclusive_and_nans_are_dropped(domain):
    boxes = np.float16([[[0, 0, 2, 1], [0, 0, 1, 1], [0, 0, 1, 1], [5, 5, 6, 6]]])
    feeds = {"boxes": boxes, "scores": np.float16([[[0.75, 0], [0.5, 0], [0, 0.25], [np.nan, 0]]])}
    model = detector(feeds, domain, score_threshold=0.25, iou_threshold=0.5, max_output_boxes=3)
    count, corners, confidences, classes = open_session(model).run(None, feeds)
    assert (count.tolist(), confidences.tolist(), classes.tolist()) == ([[2]], [[0.75, 0.25, 0]], [[0, 1, 0]])
    assert corners.dtype == np.float16
