"""The operators of ai.onnx.ml, node by node. tests/models/test_classical.py has whole exports."""

import numpy as np
import pytest
from graphs import steps_of
from onnx import TensorProto, helper, numpy_helper
from support import check, open_session, random

import precast

ML = "ai.onnx.ml"
FLOAT, DOUBLE, INT64, STRING = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT64, TensorProto.STRING
CORNERS = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 2, 0.5, np.nextafter(np.float32(1), 2), 1e-45])


def node(op_type, inputs, outputs, **attributes):
    return helper.make_node(op_type, inputs.split(), outputs.split(), op_type, domain=ML, **attributes)


def model_of(nodes, inputs, outputs, version=3):
    """`inputs` maps names to a type and a shape, or to a TypeProto."""
    ports = [
        helper.make_tensor_value_info(name, *kind) if isinstance(kind, tuple) else helper.make_value_info(name, kind)
        for name, kind in inputs.items()
    ]
    graph = helper.make_graph(
        nodes, "g", ports, [helper.make_empty_tensor_value_info(name) for name in outputs.split()]
    )
    return helper.make_model(
        graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid(ML, version)]
    )


def single(op_type, element=FLOAT, shape=("N", 4), outputs="y", version=3, **attributes):
    return model_of([node(op_type, "x", outputs, **attributes)], {"x": (element, shape)}, outputs, version)


def numbers(*shape, seed=1):
    return random(*shape, seed=seed).ravel().tolist()


def test_a_scaler_and_a_linear_regressor(device):
    nodes = [
        node("Scaler", "x", "z", offset=[1.0, 2.0], scale=[2.0, 0.5]),
        node("LinearRegressor", "z", "y", coefficients=[1.0, 3.0], intercepts=[0.5]),
    ]
    session = precast.InferenceSession(
        model_of(nodes, {"x": (FLOAT, ["N", 2])}, "y").SerializeToString(), device=device
    )
    assert session.run(None, {"x": [[2, 4], [1, 2]]})[0].tolist() == [[5.5], [0.5]]
    with pytest.raises(precast.InvalidModel, match="features"):
        open_session(model_of(nodes, {"x": (FLOAT, ["N", 3])}, "y"))


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("Scaler", {"offset": [1.0], "scale": [3.0]}),
        ("Binarizer", {"threshold": 0.25}),
        ("Imputer", {"imputed_value_floats": [1.0, 2.0, 3.0, 4.0], "replaced_value_float": 0.0}),
        *(("Normalizer", {"norm": norm}) for norm in ("MAX", "L1", "L2")),
        ("FeatureVectorizer", {"inputdimensions": [6]}),
        ("FeatureVectorizer", {"inputdimensions": [3]}),
        ("LinearRegressor", {"coefficients": numbers(3, 4), "targets": 3, "post_transform": "SOFTMAX"}),
    ],
)
def test_arithmetic_on_features(device, op_type, attributes):
    x = random(6, 4)
    x[1], x[2, 1] = 0, 0
    check(single(op_type, **attributes), device, {"x": x})


def test_an_imputer_replaces_nans_and_integers(device):
    model = single("Imputer", imputed_value_floats=[7.0], replaced_value_float=np.nan)
    check(model, device, {"x": CORNERS[:8].reshape(2, 4)})
    model = single("Imputer", INT64, imputed_value_int64s=[1, 2, 3, 1 << 40], replaced_value_int64=-1)
    check(model, device, {"x": np.array([[-1, 5, 0, -1]])})


def test_features_are_extracted(device):
    model = model_of([node("ArrayFeatureExtractor", "x i", "y")], {"x": (FLOAT, ["N", 4]), "i": (INT64, ["K"])}, "y")
    session = check(model, device, {"x": random(3, 4), "i": np.array([3, 0, 3])})
    with pytest.raises(precast.OutOfRange):
        session.run(None, {"x": random(3, 4), "i": np.array([4])})


@pytest.mark.parametrize("count", [1, 2, 7, 300])
def test_numbers_are_encoded(device, count):
    keys = np.random.default_rng(count).permutation(400)[:count] - 50
    x = np.arange(-60, 360).reshape(-1, 4)
    check(
        single("LabelEncoder", INT64, keys_int64s=keys.tolist(), values_floats=numbers(count), default_float=9.0),
        device,
        {"x": x},
    )
    check(single("OneHotEncoder", INT64, cats_int64s=keys.tolist()), device, {"x": x})


def test_float_keys_include_nan_and_both_zeros(device):
    model = single("LabelEncoder", shape=["N"], version=4, keys_floats=[np.nan, 0.0, -1.0], values_int64s=[5, 6, 7])
    assert open_session(model, device).run(None, {"x": CORNERS[:7]})[0].tolist() == [5, -1, -1, 6, 6, -1, 7]


def test_an_unknown_category_can_be_an_error(device):
    session = open_session(single("OneHotEncoder", INT64, ["N"], cats_int64s=[4, 2], zeros=0), device)
    assert session.run(None, {"x": [2, 4]})[0].tolist() == [[0, 1], [1, 0]]
    with pytest.raises(precast.OutOfRange, match="OneHotEncoder"):
        session.run(None, {"x": [3]})


def test_strings_are_encoded_both_ways(device):
    words, codes = np.array(["b", "", "zz", "é"], object), np.array([7, 1, 9, 0])
    mapper = {"cats_strings": ["é", "b", ""], "cats_int64s": [9, 7, 0], "default_int64": -5, "default_string": "?"}
    check(single("CategoryMapper", STRING, ["N"], **mapper), device, {"x": words})
    check(single("CategoryMapper", INT64, ["N"], **mapper), device, {"x": codes})
    check(
        single("LabelEncoder", STRING, ["N"], keys_strings=["b", "é"], values_strings=["1", "2"]), device, {"x": words}
    )
    check(single("LabelEncoder", INT64, ["N"], version=1, classes_strings=["p", "q"]), device, {"x": codes})


def test_only_the_text_of_a_pipeline_is_late(device):
    nodes = [
        node("OneHotEncoder", "x", "hot", cats_strings=["a", "b", "c"]),
        node(
            "LinearClassifier",
            "hot",
            "label scores",
            classlabels_strings=["no", "yes"],
            coefficients=numbers(2, 3),
            intercepts=[0.0, 0.5],
        ),
    ]
    model = model_of(nodes, {"x": (STRING, ["N"])}, "label scores")
    session = check(model, device, {"x": np.array(["c", "?", "a", "b"], object)})
    kinds = [step["kind"] for step in steps_of(session)]
    assert (kinds.count("late"), "map" in kinds) == (2, True)


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"])
def test_a_linear_classifier(device, transform):
    weights = np.abs(random(3, 4)) / 8 * [[1], [transform != "SOFTMAX_ZERO"], [1]]
    model = single(
        "LinearClassifier",
        outputs="label scores",
        classlabels_ints=[5, 3, 9],
        post_transform=transform,
        coefficients=weights.ravel().tolist(),
        intercepts=[0.1, 0.0, 0.1],
    )
    check(model, device, {"x": np.abs(np.tanh(random(20, 4)))}, atol=1e-4)


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_support_vector_regression(device, kernel):
    model = single(
        "SVMRegressor",
        kernel_type=kernel,
        kernel_params=[0.3, 0.5, 3.0],
        n_supports=5,
        rho=[0.25],
        support_vectors=numbers(5, 4),
        coefficients=numbers(5),
    )
    check(model, device, {"x": random(9, 4)})


@pytest.mark.parametrize("probabilities", [False, True])
@pytest.mark.parametrize("sizes", [[2, 3], [2, 1, 3, 2]])
def test_support_vector_classification(device, sizes, probabilities):
    classes, total = len(sizes), sum(sizes)
    pairs = classes * (classes - 1) // 2
    more = {"prob_a": [-2.0] * pairs, "prob_b": numbers(pairs, seed=3)} if probabilities else {}
    model = single(
        "SVMClassifier",
        outputs="label scores",
        classlabels_ints=list(range(10, 10 + classes)),
        kernel_type="RBF",
        kernel_params=[0.2, 0.0, 3.0],
        vectors_per_class=sizes,
        rho=(random(pairs) / 8).tolist(),
        support_vectors=numbers(total, 4),
        coefficients=numbers(classes - 1, total),
        **more,
    )
    check(model, device, {"x": random(40, 4)})


# Trees.

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]


def listed_trees(role, count, targets_of_tree, seed=0, positive=False):
    """The attributes of random trees of uneven depth, with every kind of test at the corners of float32."""
    rng, nodes, weights = np.random.default_rng(seed), [], []

    def grow(tree, depth):
        nodes.append(
            own := {"treeids": tree, "nodeids": len(nodes), "featureids": int(rng.integers(4)), "modes": "LEAF"}
        )
        own |= {"values": float(rng.choice(CORNERS[1:])), "missing_value_tracks_true": int(rng.integers(2))}
        own |= {"truenodeids": 0, "falsenodeids": 0}
        if rng.integers(7) > depth:
            own |= {
                "modes": rng.choice(MODES),
                "truenodeids": grow(tree, depth + 1),
                "falsenodeids": grow(tree, depth + 1),
            }
        else:
            for target in targets_of_tree(tree):
                weight = rng.random() / count * 1.1 if positive else rng.standard_normal()
                weights.append({"treeids": tree, "nodeids": own["nodeids"], "ids": target, "weights": weight})
        return own["nodeids"]

    for tree in range(count):
        grow(tree, 0)
    listed = {f"nodes_{key}": [each[key] for each in nodes] for key in nodes[0]}
    return listed | {f"{role}_{key}": [each[key] for each in weights] for key in weights[0]}


def corner_rows(count, dtype=np.float32):
    return {"x": np.random.default_rng(count).choice(CORNERS, (count, 4)).astype(dtype)}


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("boosted", [False, True], ids=["every target", "one target each"])
def test_a_tree_regressor(device, aggregate, boosted):
    trees = listed_trees("target", 37, lambda tree: [tree % 5 % 2 * 2] if boosted else [0, 2])
    model = single(
        "TreeEnsembleRegressor", n_targets=3, aggregate_function=aggregate, base_values=[1.0, 0.0, 3.0], **trees
    )
    session = check(model, device, corner_rows(1), corner_rows(301))
    assert session.run(None, corner_rows(0))[0].shape == (0, 3)
    assert "trees" in [step["kind"] for step in steps_of(session)]
    assert session.can_batch({"x": (1, 4)})


@pytest.mark.parametrize(("element", "dtype"), [(DOUBLE, np.float64), (INT64, np.int64)])
def test_trees_on_other_types(device, element, dtype):
    trees = listed_trees("class", 9, lambda tree: range(3))
    model = single("TreeEnsembleClassifier", element, outputs="label scores", classlabels_int64s=[4, 5, 6], **trees)
    x = np.random.default_rng(0).choice([-1, 0, 1, 1 + 1e-12, 1 - 1e-12, 2], (200, 4))
    check(model, device, {"x": x.astype(dtype)})


@pytest.mark.parametrize(
    ("classes", "positive", "more"),
    [
        (2, True, {}),
        (2, False, {}),
        (2, False, {"post_transform": "LOGISTIC", "base_values": [0.5]}),
        (3, False, {"post_transform": "SOFTMAX", "base_values": [0.5, 0.0, -1.0]}),
    ],
    ids=["binary votes", "binary margin", "binary logit", "three classes"],
)
def test_a_tree_classifier(device, classes, positive, more):
    trees = listed_trees("class", 12, lambda tree: [tree % 3 * (classes > 2)], positive=positive)
    model = single(
        "TreeEnsembleClassifier", outputs="label scores", classlabels_strings=list("abc"[:classes]), **trees, **more
    )
    feeds = corner_rows(100)
    session = check(model, device, feeds)
    assert len(set(session.run(None, feeds)[0])) == classes


def test_half_precision_changes_no_branch(device):
    model = single("TreeEnsembleRegressor", n_targets=1, **listed_trees("target", 5, lambda tree: [0]))
    check(model, device, corner_rows(100), precision="fp16", atol=1e-2)


@pytest.mark.parametrize("nan_passes", [0, 1])
def test_a_split_on_a_set(device, nan_passes):
    members = np.float32([2, -1, 0.5, 2, 1, np.nextafter(np.float32(1), 2), np.inf, np.nan])
    model = single(
        "TreeEnsemble",
        shape=["N", 1],
        version=5,
        n_targets=1,
        tree_roots=[0],
        nodes_featureids=[0],
        nodes_modes=numpy_helper.from_array(np.uint8([6])),
        nodes_splits=numpy_helper.from_array(np.float32([0])),
        membership_values=numpy_helper.from_array(members),
        nodes_missing_value_tracks_true=[nan_passes],
        nodes_trueleafs=[1],
        nodes_truenodeids=[1],
        nodes_falseleafs=[1],
        nodes_falsenodeids=[0],
        leaf_targetids=[0, 0],
        leaf_weights=numpy_helper.from_array(np.float32([0, 1])),
    )
    found = open_session(model, device).run(None, {"x": CORNERS[:, None]})[0]
    assert found.ravel().tolist() == [nan_passes, *np.isin(CORNERS[1:], members)]


STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [0, 0, 0],
    "nodes_values": [0.0, 0.0, 0.0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
    "target_treeids": [0, 0],
    "target_nodeids": [1, 2],
    "target_ids": [0, 0],
    "target_weights": [1.0, 2.0],
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_falsenodeids": [7, 0, 0]}, "no node 7"),
        ({"nodes_nodeids": [0, 1, 1]}, "two nodes 1"),
        ({"nodes_featureids": [4, 0, 0]}, "need 5 features"),
        ({"nodes_featureids": [-1, 0, 0]}, "feature -1"),
        ({"nodes_values": [0.0]}, "has 1 values and needs 3"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "unknown mode"),
        ({"target_ids": [0, 1]}, "target 1"),
    ],
)
def test_a_malformed_tree_is_refused(change, message):
    with pytest.raises(precast.Error, match=message):
        open_session(single("TreeEnsembleRegressor", **STUMP | change))


def test_a_weight_that_a_leaf_repeats_for_the_one_target_counts_once(device):
    leaves = {"target_treeids": [0] * 4, "target_nodeids": [1, 1, 2, 2], "target_ids": [0] * 4}
    model = single("TreeEnsembleRegressor", **STUMP | leaves | {"target_weights": [1.0, 1.0, 2.0, 2.0]})
    x = np.float32([[-1] * 4, [1] * 4])
    assert open_session(model, device).run(None, {"x": x})[0].tolist() == [[1], [2]]


# Maps.


def zipping(**labels):
    return single("ZipMap", shape=("N", 3), **labels)


def vectorizing(key, value, op_type="DictVectorizer", **attributes):
    mapping = helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, [1]))
    return model_of([node(op_type, "x", "y", **attributes)], {"x": mapping}, "y")


def peer_of(model):
    onnxruntime = pytest.importorskip("onnxruntime")
    return onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])


def described(session):
    return [(port.type, port.shape) for port in session.get_inputs() + session.get_outputs()]


@pytest.mark.parametrize("labels", [{"classlabels_int64s": [10, -2, 9]}, {"classlabels_strings": ["b", "é", "10"]}])
def test_zipmap_gives_onnx_runtimes_dictionaries_also_from_an_engine_file(device, labels, tmp_path):
    model, feed = zipping(**labels), {"x": random(2, 3)}
    session, peer = open_session(model, device), peer_of(model)
    expected = [list(row.items()) for row in peer.run(None, feed)[0]]
    assert [list(row.items()) for row in session.run(["y"], feed)[0]] == expected
    assert described(session) == described(peer)
    assert session.run(None, {"x": random(0, 3)}) == [[]]

    session.save(tmp_path / "engine")
    loaded = precast.InferenceSession(tmp_path / "engine", device=device)
    binding = loaded.io_binding()
    binding.bind_cpu_input("x", feed["x"])
    binding.bind_output("y")
    loaded.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu() == peer.run(None, feed)


@pytest.mark.parametrize(
    ("model", "given"),
    [
        (vectorizing(STRING, FLOAT, string_vocabulary=["b", "a", "c"]), {"a": 1.5, "b": -2.0, "unknown": 7.0}),
        (vectorizing(INT64, FLOAT, int64_vocabulary=[7, 3]), {3: 0.5}),
    ],
)
def test_a_dictionary_is_vectorized(device, model, given):
    session, peer = open_session(model, device), peer_of(model)
    (expected,) = peer.run(None, {"x": given})
    np.testing.assert_array_equal(session.run(None, {"x": given})[0], expected, strict=True)
    np.testing.assert_array_equal(session.run(None, {"x": [{}, given]})[0], np.concatenate([0 * expected, expected]))
    assert described(session)[0] == described(peer)[0]
    with pytest.raises(precast.InvalidArgument, match="input 'x': a key does not have the type"):
        session.run(None, {"x": {1.5: 1}})


@pytest.mark.parametrize("cast_to", ["TO_FLOAT", "TO_INT64"])
@pytest.mark.parametrize("form", [{}, {"map_form": "SPARSE"}, {"map_form": "SPARSE", "max_map": 12}])
def test_a_dictionary_is_cast_also_from_an_engine_file(device, form, cast_to, tmp_path):
    model = vectorizing(INT64, FLOAT, "CastMap", cast_to=cast_to, **form)
    open_session(model, device).save(tmp_path / "engine")
    session, peer = precast.InferenceSession(tmp_path / "engine", device=device), peer_of(model)
    assert described(session)[0] == described(peer)[0]
    for given in ({10: 1.5, 0: -2.75, 9: 3.0, 40: 7.0}, {2: 0.5}):
        np.testing.assert_array_equal(session.run(None, {"x": given})[0], peer.run(None, {"x": given})[0], strict=True)


@pytest.mark.parametrize(
    ("value", "attributes", "message"),
    [
        (STRING, {}, r"the input 'x' has the type map\(int64,tensor\(string\)\)"),
        (FLOAT, {"cast_to": "TO_STRING"}, "values must stay numbers"),
        (FLOAT, {"map_form": "sparse"}, "map_form"),
        (FLOAT, {"map_form": "SPARSE", "max_map": 0}, "'max_map' must be from 1 to"),
        (FLOAT, {"map_form": "SPARSE", "max_map": 1 << 40}, "'max_map' must be from 1 to"),
    ],
)
def test_a_cast_of_a_map_is_refused(value, attributes, message):
    with pytest.raises(precast.Error, match=message):
        open_session(vectorizing(INT64, value, "CastMap", **attributes), "cpu")


def test_a_map_inside_a_branch_is_refused():
    branch = zipping(classlabels_int64s=[1, 2, 3]).graph
    del branch.input[:]
    choice = helper.make_node("If", ["c"], ["z"], then_branch=branch, else_branch=branch)
    with pytest.raises(precast.Unsupported, match="an input or an output of the model itself"):
        open_session(model_of([choice], {"x": (FLOAT, ("N", 3)), "c": (TensorProto.BOOL, ())}, "z"), "cpu")


def test_a_map_that_is_not_only_vectorized_is_refused():
    model = vectorizing(STRING, FLOAT, string_vocabulary=["a"])
    model.graph.node.append(node("DictVectorizer", "x", "other", string_vocabulary=["b"]))
    with pytest.raises(precast.Unsupported, match=r"the input 'x' has the type map\(string,tensor\(float\)\)"):
        open_session(model, "cpu")
    with pytest.raises(precast.InvalidModel, match="ZipMap.*no keys"):
        open_session(zipping(), "cpu")
