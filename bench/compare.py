"""How far a model's outputs are from a reference. 0 is agreement."""

import numpy as np
from cases import Array


def relative_error(actual: Array, expected: Array) -> float:
    if actual.shape != expected.shape:
        return float("inf")
    exact = expected.astype(np.float64)
    return float(np.linalg.norm(actual.astype(np.float64) - exact) / np.linalg.norm(exact))


def matched_points(outputs: list[Array]) -> set[tuple[int, ...]]:
    points0, points1, matches = outputs[:3]
    return {(*points0[i].tolist(), *points1[j].tolist()) for i, j in matches}


def unpaired_matches(actual: list[Array], expected: list[Array]) -> float:
    """Matches pair up if they join the same two pixels."""
    ours, theirs = matched_points(actual), matched_points(expected)
    return 1 - len(ours & theirs) / max(len(ours), len(theirs)) if ours or theirs else 0


def overlaps(box: Array, boxes: Array) -> Array:
    sides = np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])
    shared = sides.clip(0).prod(1)
    result: Array = shared / ((box[2:] - box[:2]).prod() + (boxes[:, 2:] - boxes[:, :2]).prod(1) - shared + 1e-9)
    return result


def unpaired_detections(actual: list[Array], expected: list[Array]) -> float:
    """Detections pair up, each at most once, if they have one label and overlap by more than 0.9."""
    boxes, labels = actual[0].astype(np.float64), actual[1]
    free = np.ones(len(boxes), bool)
    for box, label in zip(expected[0].astype(np.float64), expected[1], strict=True):
        fit = overlaps(box, boxes) * (labels == label) * free
        if fit.max(initial=0) > 0.9:
            free[fit.argmax()] = False
    most = max(len(boxes), len(expected[0]))
    return 1 - int((~free).sum()) / most if most else 0


def error(model: str, actual: list[Array], expected: list[Array]) -> float:
    """The share of matches or detections that do not pair up; otherwise the first output's relative error."""
    if model == "matcher":
        return unpaired_matches(actual, expected)
    if model == "maskrcnn":
        return unpaired_detections(actual, expected)
    return relative_error(actual[0], expected[0])
