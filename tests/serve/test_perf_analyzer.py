"""Triton's own load generator, which builds its requests from the server's description of the model."""

import re
import shutil
import subprocess
import sysconfig

import pytest
from servers import serving
from support import make_model

PROGRAM = shutil.which("perf_analyzer", path=sysconfig.get_path("scripts")) or shutil.which("perf_analyzer")
BATCHED = "g (float[N,T] x) => (float[N,T] y) { y = Relu(x) }"
WITH_A_SCALAR = "g (float[N,3] x, float k, string[2] s) => (y, t) { y = Mul(x, k)\n t = Identity(s) }"


@pytest.mark.skipif(not PROGRAM, reason="perf-analyzer's wheel has the program only for glibc 2.38 and later")
@pytest.mark.parametrize(
    ("model", "flags", "rows"),
    [(BATCHED, "--shape x:5 -b 4", 4), (WITH_A_SCALAR, "--shape x:2,3", 1)],
    ids=["batched", "with a scalar"],
)
def test_it_counts_what_the_server_counts(tmp_path, model, flags, rows):
    with serving(tmp_path, make_model(model)) as server:
        line = f"-u 127.0.0.1:{server.port} -m my_model --request-count 20 --concurrency-range 2 {flags}"
        done = subprocess.run([PROGRAM, *line.split()], capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    counts = {name: int(count) for name, count in re.findall(r"(\w[\w ]*) count: (\d+)", done.stdout)}
    assert (counts["Request"], counts["Successful request"], counts["Inference"]) == (20, 20, 20 * rows)
