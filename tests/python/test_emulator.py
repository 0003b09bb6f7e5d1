"""The emulator's own checks, on kernels that break the rules of dependent launch."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import precast

DRIVER = Path(precast.__file__).parents[2] / "tests/emulator/libcuda.so.1"
LAUNCH = """
import ctypes, struct, sys
from ctypes import byref, c_size_t, c_void_p

cuda = ctypes.CDLL(sys.argv[1])
arena, pages, size, module, function = c_void_p(), c_void_p(), c_size_t(2 << 20), c_void_p(), c_void_p()
source = '#include "ptx.cuh"\\nextern "C" void kernel(int *arena) { %s }' % sys.argv[2]
image = "\\0".join(["precast emulated kernel", "90", source, "ptx.cuh", "a twin replaces it", "", ""])
two_blocks_of_a_warp = struct.pack("8I24x", 2, 1, 1, 32, 1, 1, 0, 0)
assert not cuda.cuMemAddressReserve(byref(arena), size, None, None, None)
assert not cuda.cuMemCreate(byref(pages), size, None, None)
assert not cuda.cuMemMap(arena, size, None, pages, None)
assert not cuda.cuMemRelease(pages)
assert not cuda.cuMemSetAccess(arena, size, None, None)
assert not cuda.cuModuleLoadData(byref(module), image.encode())
assert not cuda.cuModuleGetFunction(byref(function), module, b"kernel")
assert not cuda.cuLaunchKernelEx(two_blocks_of_a_warp, function, byref(ctypes.pointer(arena)), None)
sys.exit(cuda.cuStreamSynchronize(None) != 0)
"""


@pytest.mark.skipif(not DRIVER.exists() or not shutil.which("clang++"), reason="needs the emulator and clang++")
@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("wait_for_previous(); arena[0] = arena[1];", ""),
        ("int early = arena[1]; wait_for_previous(); arena[0] = early;", "before the wait"),
        ("if (blockIdx.x) arena[0] = 1; wait_for_previous();", "before the wait"),
        ("if (blockIdx.x) return; wait_for_previous();", "never waits"),
    ],
)
def test_a_kernel_must_wait_before_it_touches_the_arena(body, complaint):
    done = subprocess.run([sys.executable, "-c", LAUNCH, DRIVER, body], capture_output=True, text=True, check=False)
    assert done.returncode == bool(complaint), done.stderr
    assert complaint in done.stderr
