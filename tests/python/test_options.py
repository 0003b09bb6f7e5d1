"""Options: Precast's own, the environment, and those of ONNX Runtime's providers."""

import json
import os

import numpy as np
import onnx
import pytest
from support import ROOT, make_model, open_session, python, random

import precast

NEGATE = make_model("g (float[N] x) => (float[N] y) { y = Neg(x) }").SerializeToString()
CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def key_options(session):
    return session.manifest()["key"]["options"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precison": "fp16"}, "unknown option 'precison'; did you mean 'precision'"),
        ({"precision": "fp61"}, "option precision: 'fp61' is not one of tf32|fp32|fp16|bf16"),
        ({"cache_mode": "frozn"}, "did you mean 'frozen'"),
        ({"device": "gpu"}, "did you mean 'cuda'"),
        ({"device": "cuda:x"}, "not a whole number"),
        ({"threads": -1}, "option threads: '-1' is not a whole number"),
        ({"threads": "2.5"}, "not a whole number"),
        ({"graphs": "maybe"}, "neither on nor off"),
        ({"memory_limit": "2 parsecs"}, "not a size"),
        ({"capture_omit": "weight"}, "did you mean 'weights'"),
        ({"trt_fp16_enabled": True}, "did you mean 'trt_fp16_enable'"),
        ({"trt_fp16_enable": "perhaps"}, "trt_fp16_enable: 'perhaps' is neither true nor false"),
    ],
)
def test_a_wrong_option_is_an_error_with_a_suggestion(options, message):
    with pytest.raises(precast.InvalidArgument, match=message):
        precast.InferenceSession(NEGATE, **options)


def test_the_environment_ranks_lowest(monkeypatch):
    monkeypatch.setenv("PRECAST_DEVICE", "mirror")
    monkeypatch.setenv("PRECAST_PRECISION", "BF16")
    settings = precast.SessionOptions()
    session = precast.InferenceSession(NEGATE, settings)
    assert (session.manifest()["target"], key_options(session)) == ("mirror", {"precision": "bf16"})
    settings.add_session_config_entry("precast.precision", "fp32")
    assert key_options(precast.InferenceSession(NEGATE, settings)) == {"precision": "fp32"}
    providers = [(CPU, {"precision": "fp16"})]
    assert key_options(precast.InferenceSession(NEGATE, settings, providers)) == {"precision": "fp16"}
    assert key_options(precast.InferenceSession(NEGATE, settings, providers, precision="tf32")) == {}
    monkeypatch.setenv("PRECAST_THREADS", "many")
    with pytest.raises(precast.InvalidArgument, match="PRECAST_THREADS: 'many'"):
        precast.InferenceSession(NEGATE)


def test_an_earlier_providers_option_wins(monkeypatch):
    monkeypatch.setenv("PRECAST_DEVICE", "cpu")
    providers = [(TENSORRT, {"trt_fp16_enable": "True"}), (CUDA, {"use_tf32": 0}), CPU]
    assert key_options(precast.InferenceSession(NEGATE, providers=providers)) == {"precision": "fp16"}
    providers[0] = (TENSORRT, {"trt_fp16_enable": False})
    assert key_options(precast.InferenceSession(NEGATE, providers=providers)) == {"precision": "fp32"}


def test_providers_choose_the_gpu(gpu):
    for providers in ([CUDA], [TENSORRT, CUDA, CPU]):
        session = precast.InferenceSession(NEGATE, providers=providers)
        assert session.manifest()["target"].startswith("sm_")
        assert session.get_providers() == [*providers, CPU][: max(len(providers), 2)]
        assert session.get_provider_options()[CUDA] == {"device_id": "0"}
    assert precast.InferenceSession(NEGATE, providers=[CPU, CUDA]).get_providers() == [CPU]
    assert (precast.get_device(), CUDA in precast.get_available_providers()) == ("GPU", True)
    with pytest.raises(precast.NoDevice):
        precast.InferenceSession(NEGATE, providers=[(CUDA, {"device_id": 99}), CPU])


def test_without_a_gpu_the_cpu_must_be_allowed_and_is_announced_once():
    code = f"""
        import precast
        precast.set_log_callback(lambda level, message: print(message.split(":")[0]))
        for providers in (["{CUDA}", "{CPU}"], None, ["{CUDA}"]):
            try:
                print(*precast.InferenceSession({NEGATE!r}, providers=providers).get_providers())
            except precast.NoDevice:
                print("no device")
        print(precast.get_device(), *precast.get_available_providers())
    """
    printed = python(code, env=os.environ | NO_GPU).splitlines()
    assert printed == ["running on the CPU", CPU, CPU, "no device", f"CPU {CPU}"]


def test_an_unknown_provider_is_passed_over():
    with pytest.warns(UserWarning, match="no provider CoreMLExecutionProvider"):
        session = precast.InferenceSession(NEGATE, providers=["CoreMLExecutionProvider", (CPU, {"use_arena": 1})])
    assert session.get_providers() == [CPU]


def test_the_log_level_comes_from_the_session_or_the_process(log):
    settings = precast.SessionOptions()
    settings.log_severity_level = 1
    open_session(NEGATE, cache_mode="off")
    assert not log
    open_session(NEGATE, cache_mode="off", sess_options=settings)
    precast.set_default_logger_severity(1)
    try:
        open_session(NEGATE, cache_mode="off")
    finally:
        precast.set_default_logger_severity(2)
    assert [line.split()[0] for line in log] == ["built", "built"]


MATCHER = """g (float[1,M,2] kpts0, float[1,M,16] desc0, float[1,N,2] kpts1, float[1,N,16] desc1)
    => (int64[3,K] matches) {
    p0 = MatMul(kpts0, w)
    p1 = MatMul(kpts1, w)
    d0 = Add(desc0, p0)
    d1 = Add(desc1, p1)
    turned = Transpose<perm=[0,2,1]>(d1)
    scores = MatMul(d0, turned)
    good = Greater(scores, threshold)
    matches = NonZero(good)
}"""
SCRIPT = """
    import json, sys
    import numpy as np
    import precast as ort

    ort.set_log_callback(lambda level, message: print(message, file=notices))
    notices = open("notices.txt", "w", buffering=1)
    shapes = lambda n: f"kpts0:1x{n}x2,desc0:1x{n}x16,kpts1:1x{n}x2,desc1:1x{n}x16"
    providers = [
        ("TensorrtExecutionProvider", {
            "device_id": 0, "trt_fp16_enable": True, "trt_max_workspace_size": 2147483648,
            "trt_engine_cache_enable": True, "trt_engine_cache_path": "weights/cache",
            "trt_timing_cache_enable": True, "trt_timing_cache_path": "weights/timings",
            "trt_profile_min_shapes": shapes(1), "trt_profile_opt_shapes": shapes(8),
            "trt_profile_max_shapes": shapes(16),
        }),
        ("CUDAExecutionProvider", {"cudnn_conv_algo_search": "HEURISTIC"}),
        "CPUExecutionProvider",
    ]
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    first = ort.InferenceSession("matcher.onnx", sess_options=options, providers=providers)
    session = ort.InferenceSession("matcher.onnx", sess_options=options, providers=providers)
    eye = 8 * np.eye(16, dtype=np.float32)[None]
    feeds = {"kpts0": np.ones((1, 3, 2), "f"), "desc0": eye[:, :3],
             "kpts1": np.ones((1, 16, 2), "f"), "desc1": eye[:, ::-1]}
    print(json.dumps([first.stats()["builds"], session.run(None, feeds)[0].tolist(), session.manifest()]))
"""


def test_a_script_for_the_tensorrt_provider_builds_once_over_two_starts(device, tmp_path):
    onnx.save(make_model(MATCHER, w=random(2, 16) / 100, threshold=np.float32(30)), tmp_path / "matcher.onnx")
    environment = os.environ | ({"PRECAST_TUNING_SECONDS": "0.5"} if device == "cuda" else {"PRECAST_DEVICE": device})
    for expected_builds in (1, 0):
        builds, matches, manifest = json.loads(python(SCRIPT, cwd=tmp_path, env=environment))
        assert (builds, matches) == (expected_builds, [[0, 0, 0], [0, 1, 2], [15, 14, 13]])
        assert sorted((tmp_path / "notices.txt").read_text().splitlines()) == [
            "option cudnn_conv_algo_search has no effect in Precast",
            "option trt_max_workspace_size has no effect in Precast",
        ]
    assert manifest["target"].startswith("sm_" if device == "cuda" else device)
    assert manifest["key"]["options"] == {"precision": "fp16"}
    assert manifest["ranges"]["tensors"][3]["shape"] == {"min": [1, 1, 16], "opt": [1, 8, 16], "max": [1, 16, 16]}
    assert len(list((tmp_path / "weights" / "cache").rglob("*.precast"))) == 1
    assert (tmp_path / "weights" / "timings" / "timings.json").exists() == bool(manifest["timings"])


def test_the_manual_has_every_option_as_the_table_defines_it():
    manual = (ROOT / "docs" / "options.md").read_text()
    for name, _, values, default, help_text in precast._native.option_table():
        cells = [
            f"`{name}`",
            "`" + values.replace("|", "`, `") + "`",
            f"`{default}`" if default else "",
            help_text.replace("*", "`*`"),
        ]
        assert "| " + " | ".join(cells) + " |" in manual


def test_options_that_matter_elsewhere_say_once_that_they_do_not_here():
    code = """
        import precast, support

        precast.set_log_callback(lambda severity, message: print(message))
        model = support.make_model("g (float[N] x) => (float[N] y) { y = Neg(x) }").SerializeToString()
        options = precast.SessionOptions()
        options.inter_op_num_threads, options.enable_mem_pattern = 2, False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        precast.InferenceSession(model, options, device="cpu", disabled_optimizers=None)
        options.graph_optimization_level = precast.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.use_deterministic_compute = True
        options.add_free_dimension_override_by_name("N", 2)
        options.add_session_config_entry("session.set_denormal_as_zero", "1")
        precast.InferenceSession(model, options, device="cpu", log_level="error")
        print("so far silent")
        cuda = dict.fromkeys(["enable_cudnn", "gpu_device_mem_limit", "external_data_loader_reading_threads"], "1")
        for _ in range(2):
            precast.InferenceSession(model, options, device="cpu", disabled_optimizers=["GeluFusion"], **cuda)
            precast.RunOptions().only_execute_path_to_fetches = True
    """
    first, *lines = python(code, cwd=ROOT / "tests/python").splitlines()
    assert first == "so far silent"
    assert sorted(line.partition(" has no effect")[0].removeprefix("option ") for line in lines) == [
        "disabled_optimizers",
        "enable_cudnn",
        "external_data_loader_reading_threads",
        "free_dimension_override",
        "gpu_device_mem_limit",
        "graph_optimization_level",
        "only_execute_path_to_fetches",
        "session.set_denormal_as_zero",
        "use_deterministic_compute",
    ]
