"""Keeps converted graphs in Precast's cache, so that a graph is traced and converted once.

AOTAutograd makes the keys and the entries. Its key covers Dynamo's graph, the types, strides and dynamic sizes of the
inputs, and PyTorch's own code and settings, and an entry serves only sizes that meet the guards it was traced under.
Weights and options have no part in a conversion. They enter the key of each engine, as they do for any model.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import stat
import tempfile
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import onnx
import torch
import torch._functorch.config
from torch import fx
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache

from .. import _native
from ..errors import Error


class _Store:
    """AOTAutograd works in a scratch folder, so that the cache's rules hold for what it reads and writes."""

    def __init__(self, root: Path, is_writable: bool, scratch: Path) -> None:
        self._folder = root / "torch"
        self._is_writable = is_writable
        self._scratch = scratch

    def _path(self, key: str, entry: bytes) -> Path:
        """`precast cache verify` checks the same sum."""
        return self._folder / f"{key}-{zlib.crc32(key.encode() + entry):08x}.graph"

    def fetch(self, key: str) -> str:
        """The scratch folder of a key, with the entries that are whole. They are pickles, and so must be private."""
        fetched = self._scratch / key
        if not fetched.exists():
            fetched.mkdir()
            for path in self._folder.glob(f"{key}-*.graph"):
                with contextlib.suppress(OSError):  # it may have been evicted meanwhile
                    entry = path.read_bytes()
                    is_private = not (self._folder.stat().st_mode | path.stat().st_mode) & stat.S_IWOTH
                    if is_private and path == self._path(key, entry):
                        (fetched / path.name).write_bytes(entry)
        return str(fetched)

    def keep(self) -> None:
        """Adds the new entries, and marks the others as used."""
        try:
            for path in self._scratch.glob("*/*") if self._is_writable else ():
                if (self._folder / path.name).exists():
                    os.utime(self._folder / path.name)
                else:
                    self._add(path.parent.name, path.read_bytes())
        except OSError as error:
            warnings.warn(f"the converted graph is not kept in the cache: {error}", RuntimeWarning, stacklevel=2)

    def _add(self, key: str, entry: bytes) -> None:
        for folder in (*reversed(self._folder.parents), self._folder):
            folder.mkdir(0o755, exist_ok=True)
        temporary = self._folder.parent / f"{key}-{os.urandom(8).hex()}.tmp"  # pruning removes one that is left
        with open(temporary, "xb", opener=lambda path, flags: os.open(path, flags, 0o644)) as file:
            file.write(entry)
        temporary.replace(self._path(key, entry))


@functools.cache
def _converter_version() -> str:
    digest = hashlib.sha256(f"{_native.version} {onnx.__version__}".encode())
    for path in sorted(Path(__file__).parent.glob("*.py*")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _key_tag(graph: fx.GraphModule, freezing: bool) -> str:
    """What decides a conversion and is missing from AOTAutograd's key, in some releases of PyTorch or in all."""
    inputs = graph.graph.find_nodes(op="placeholder")
    weights = [node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type") for node in inputs]
    names = [node.name for node in inputs]  # those of symbols reach the engines' keys
    backends, cuda = torch.backends, torch.backends.cuda
    attention = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    kernels = attention, backends.mha.get_fastpath_enabled(), backends.cudnn.enabled, backends.mkldnn.enabled
    casts = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    modes = casts, torch.is_inference_mode_enabled(), torch.get_default_dtype()
    return repr((torch.compiler.config.cache_key_tag, _converter_version(), weights, freezing, names, kernels, modes))


def _says_all(node: fx.Node) -> bool:
    """Whether the graph's text decides what the node does. A user's operator or constant may change under its name."""
    target = getattr(node.target, "overloadpacket", node.target)
    if isinstance(target, torch._ops.OpOverloadPacket):
        return str(target).startswith(("aten.", "prims."))
    return node.op not in ("get_attr", "call_module")


@contextlib.contextmanager
def reusing_conversions(graph: fx.GraphModule, options: _native.Options, freezing: bool) -> Iterator[None]:
    """Inside, AOTAutograd looks for this graph in the cache that `options` names, and adds it if it may."""
    try:
        cache = json.loads(options.list_cache())
    except Error:  # it is off or not to be trusted, which the first engine reports
        cache = None
    if not cache or not all(map(_says_all, graph.graph.nodes)):
        with torch._functorch.config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
            yield
        return
    with tempfile.TemporaryDirectory(prefix="precast-") as scratch:
        store = _Store(Path(cache["folder"]), cache["writable"], Path(scratch))
        with (
            torch._functorch.config.patch(bundled_autograd_cache=True, enable_remote_autograd_cache=False),
            torch.compiler.config.patch(cache_key_tag=_key_tag(graph, freezing)),
            mock.patch.object(AOTAutogradCache, "_get_tmp_dir_for_key", store.fetch),
        ):
            yield
        store.keep()
