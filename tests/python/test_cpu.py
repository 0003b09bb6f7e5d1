"""The CPU back end in a whole process: threads, forks, and its optional library."""

import numpy as np
import onnx
from support import assert_close, make_model, open_session, python, random, reference

# The first convolution and the last product suit oneDNN, and the second convolution Winograd's method.
MODEL = make_model(
    """g (float[n,3,h,w] x) => (float[n,h,w,2] y) {
        stem = Conv<pads = [1, 1, 1, 1]>(x, first)
        active = Relu(stem)
        deep = Conv<pads = [1, 1, 1, 1]>(active, second)
        pixels = Transpose<perm = [0, 2, 3, 1]>(deep)
        weights = Softmax(pixels)
        y = MatMul(weights, last)
    }""",
    first=random(32, 3, 3, 3) / 5,
    second=random(32, 32, 3, 3) / 17,
    last=random(32, 2),
)


def test_threads_change_no_bit():
    sessions = [open_session(MODEL, threads=threads) for threads in (1, 2, 5)]
    for shape in ((2, 3, 45, 67), (1, 3, 2, 3), (0, 3, 9, 9)):
        feeds = {"x": random(*shape)}
        answers = [session.run(None, feeds)[0] for session in sessions]
        assert answers[0].shape == (shape[0], *shape[2:], 2)
        if shape[0]:
            assert_close(answers[0], reference(MODEL, feeds)[0])
        assert all(np.array_equal(answer, answers[0]) for answer in answers)


def test_only_the_threads_asked_for_run_and_a_fork_runs_too(tmp_path):
    onnx.save(MODEL, tmp_path / "m.onnx")
    code = """
        import os, sys
        import numpy as np
        import precast

        feeds = {"x": np.linspace(-1, 1, 3 * 64 * 64, dtype=np.float32).reshape(1, 3, 64, 64)}
        before = len(os.listdir("/proc/self/task"))
        session = precast.InferenceSession(sys.argv[1], device="cpu", threads=2)
        (answer,) = session.run(None, feeds)
        print(len(os.listdir("/proc/self/task")) - before)
        if not os.fork():
            os._exit(0 if np.array_equal(session.run(None, feeds)[0], answer) else 1)
        print(os.wait()[1])
    """
    open_session(tmp_path / "m.onnx", precision="tf32")  # so that the child builds nothing
    assert python(code, tmp_path / "m.onnx").split() == ["1", "0"]
