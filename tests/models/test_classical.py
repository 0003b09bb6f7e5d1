"""Models that scikit-learn, XGBoost and LightGBM train here, as skl2onnx and onnxmltools export them by default."""

import numpy as np
import onnxmltools
import onnxruntime
import pandas as pd
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from onnxmltools.convert.common.data_types import FloatTensorType as BoostedInput
from skl2onnx import to_onnx
from skl2onnx.common import data_types
from sklearn import cluster, compose, datasets, decomposition, ensemble, feature_extraction, impute, linear_model, svm
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from xgboost import XGBClassifier, XGBRegressor

import precast
import precast.provider

X, Y = datasets.make_classification(400, 8, n_informative=6, n_redundant=0, n_classes=3, random_state=0)
X = X.astype(np.float32)
NAMES = np.array(["setosa", "iris", "émeraude"])[Y]
TARGETS = {"three": Y, "two": Y % 2, "names": NAMES, "number": X[:, 0] * X[:, 1] + Y}
UNSEEN = np.concatenate([X[:50], 2 * np.random.default_rng(0).standard_normal((150, 8), np.float32)])


def assert_same(found, expected):
    if isinstance(expected, list):
        assert [list(row) for row in found] == [list(row) for row in expected]
        found, expected = (np.float32([list(row.values()) for row in rows]) for rows in (found, expected))
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
    else:
        np.testing.assert_array_equal(found, expected)


def assert_agrees(model, device, *feeds):
    ours = precast.InferenceSession(model.SerializeToString(), device=device)
    peer = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    assert [(port.name, port.type) for port in ours.get_outputs()] == [(p.name, p.type) for p in peer.get_outputs()]
    for feed in feeds:
        for found, expected in zip(ours.run(None, feed), peer.run(None, feed), strict=True):
            assert_same(found, expected)


@pytest.mark.parametrize(
    ("estimator", "target"),
    [
        (ensemble.RandomForestClassifier(20, random_state=0), "three"),
        (ensemble.RandomForestClassifier(21, random_state=0), "two"),
        (ensemble.ExtraTreesClassifier(20, max_depth=5, random_state=0), "names"),
        (ensemble.RandomForestRegressor(20, random_state=0), "number"),
        (ensemble.GradientBoostingClassifier(n_estimators=20, random_state=0), "three"),
        (ensemble.GradientBoostingClassifier(n_estimators=20, random_state=0), "two"),
        (ensemble.GradientBoostingRegressor(n_estimators=20, random_state=0), "number"),
        (ensemble.IsolationForest(n_estimators=3, random_state=0), "two"),
        (make_pipeline(StandardScaler(), decomposition.PCA(4), linear_model.LogisticRegression()), "names"),
        (linear_model.Ridge(), "number"),
        (svm.SVC(), "three"),
        (svm.SVR(), "number"),
        (KNeighborsClassifier(), "three"),
        (MLPClassifier(16, learning_rate_init=0.1, random_state=0), "three"),
        (cluster.KMeans(3, random_state=0), "three"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_scikit_learns_estimators(device, estimator, target):
    model = to_onnx(estimator.fit(X, TARGETS[target]), X[:1], target_opset={"": 18, "ai.onnx.ml": 3})
    assert_agrees(model, device, {"X": UNSEEN}, {"X": UNSEEN[:1]})


@pytest.mark.parametrize(
    ("kind", "target"),
    [
        (XGBClassifier, "three"),
        (XGBClassifier, "two"),
        (XGBRegressor, "number"),
        (LGBMClassifier, "names"),
        (LGBMClassifier, "two"),
        (LGBMRegressor, "number"),
    ],
)
def test_boosted_trees_with_missing_values(device, kind, target):
    train, unseen = (np.where(np.abs(x) < 0.2, np.float32("nan"), x) for x in (X, UNSEEN))
    convert = onnxmltools.convert_xgboost if "XGB" in kind.__name__ else onnxmltools.convert_lightgbm
    estimator = kind(n_estimators=20, n_jobs=1).fit(train, TARGETS[target])
    assert_agrees(convert(estimator, initial_types=[("X", BoostedInput([None, 8]))]), device, {"X": unseen})


def test_a_forest_names_each_rows_leaves_and_paths(device):
    forest = ensemble.RandomForestClassifier(3, max_depth=4, random_state=0).fit(X, Y)
    model = to_onnx(forest, X[:1], options={"decision_leaf": True, "decision_path": True, "zipmap": False})
    assert_agrees(model, device, {"X": UNSEEN})


def test_a_pipeline_over_a_table_of_numbers_and_categories(device):
    table = pd.DataFrame({"age": np.where(X[:, 0] > 2, np.nan, X[:, 1]), "fare": X[:, 2], "port": NAMES[::-1]})
    numbers = make_pipeline(impute.SimpleImputer(), StandardScaler())
    columns = compose.make_column_transformer(
        (numbers, ["age", "fare"]), (OneHotEncoder(handle_unknown="ignore"), ["port"])
    )
    pipeline = make_pipeline(columns, linear_model.LogisticRegression()).fit(table, Y)
    inputs = [(name, data_types.FloatTensorType([None, 1])) for name in ("age", "fare")]
    model = to_onnx(pipeline, initial_types=[*inputs, ("port", data_types.StringTensorType([None, 1]))])
    feed = {name: table[[name]].to_numpy(object if name == "port" else np.float32, copy=True) for name in table}
    feed["port"][0] = "unheard of"
    assert_agrees(model, device, feed)


def test_a_pipeline_over_text(device):
    texts = np.array(["The fast engine runs", "a slow build, again", "Fast, fast kernels!", "the build fails"], object)
    pipeline = make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), linear_model.LogisticRegression())
    inputs, options = [("X", data_types.StringTensorType([None, 1]))], {TfidfVectorizer: {"locale": "C.UTF-8"}}
    model = to_onnx(pipeline.fit(texts, [1, 0, 1, 0]), initial_types=inputs, options=options)
    assert_agrees(model, device, {"X": texts[:, None]}, {"X": np.array([["nothing known"]], object)})


def test_a_pipeline_over_dictionaries(device):
    rows = [{f"f{i}": float(value) for i, value in enumerate(row) if value > 0} for row in X]
    pipeline = make_pipeline(feature_extraction.DictVectorizer(), linear_model.LogisticRegression()).fit(rows, NAMES)
    mapping = data_types.DictionaryType(data_types.StringTensorType([1]), data_types.FloatTensorType([1]))
    assert_agrees(to_onnx(pipeline, initial_types=[("X", mapping)]), device, {"X": rows[0]}, {"X": rows[1]})


def test_the_provider_leaves_the_maps_to_onnx_runtime():
    model = to_onnx(ensemble.RandomForestClassifier(20, random_state=0).fit(X, Y), X[:1]).SerializeToString()
    inside = onnxruntime.InferenceSession(model, precast.provider.session_options(device="cpu"))
    plain = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    for found, expected in zip(inside.run(None, {"X": UNSEEN}), plain.run(None, {"X": UNSEEN}), strict=True):
        assert_same(found, expected)
