"""The command line of `precast serve`. It builds one engine file, and every replica loads that."""

import argparse
import importlib.util
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any, NoReturn

from .. import _native
from ..errors import Error
from ..options import create_options
from . import openai
from .embeddings import check_ports
from .protocol import datatype_of
from .sentence_folder import Recipe, encoder_of, is_sentence_folder, read_recipe

_RUN_OPTION = 2
_FAILED, _WRONG_USAGE = 1, 2
_LISTS = ("PATTERNS", "FILES")
# Ray reads these as it is imported. The first keeps all of a local Ray on loopback, as it is on macOS by default.
_LOCAL_RAY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
}


def _fail(message: str, status: int) -> NoReturn:
    if "--json" in sys.argv:
        print(json.dumps({"error": message, "exit_status": status}))
    print(f"precast: error: {message}", file=sys.stderr)
    sys.exit(status)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _fail(message, _WRONG_USAGE)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number, 1 or more")
    return int(text)


def _size(text: str) -> int:
    """As the library reads BYTES."""
    match = re.fullmatch(r"(\d+\.?\d*) *(?:([KMGT])i?)?B?", text, re.IGNORECASE)
    size = int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper())) if match else 0
    if not size:
        raise argparse.ArgumentTypeError(f"'{text}' is not a size such as 1048576, 512M or 1.5G")
    return size


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("precast serve", description="Serves a model over HTTP, on Ray Serve.", allow_abbrev=False)
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="an ONNX file, an engine file, or a sentence-transformers folder")
    add("--model-file", type=Path, metavar="FILE", help="an ONNX file or an engine file, in place of the folder's own")
    add("--name", help="the model's name in URLs; by default the file's")
    add("--host", default="127.0.0.1", help="where to listen; default %(default)s")
    add("--port", type=_positive, default=8000, help="default %(default)s")
    add("--api-key", metavar="KEY", help=f"which requests must bear; {openai.KEY_VARIABLE} keeps it out of `ps`")
    add("--route-prefix", default="/", help="the path before /v2, for several models on one cluster")
    add("--address", help="a Ray cluster to join; by default a local Ray is started")
    add("--replicas", type=_positive, help="by default one for each GPU, or one on the CPU")
    add("--max-batch", type=_positive, default=32, help="the most rows that are joined; default %(default)s")
    add("--max-queued", type=_positive, default=256, help="waiting requests, past which 503; default %(default)s")
    add("--max-request-bytes", type=_size, default="64M", help="past which 413; default %(default)s")
    add("--json", action="store_true", help="prints the line that says that it is ready as JSON")
    group = parser.add_argument_group("options of the engine")
    for name, _, values, _, help_text in _native.option_table():
        switch: dict[str, Any] = {"nargs": "?", "const": "on"} if values == "on|off" else {}
        group.add_argument(_flag(name), action="append", metavar=values, help=help_text, **switch)
    return parser


def _options(arguments: argparse.Namespace) -> dict[str, str]:
    """Lists add up when their flag is repeated; any other option takes its last value."""
    given = ((name, values, getattr(arguments, name)) for name, _, values, _, _ in _native.option_table())
    return {name: ",".join(uses) if values in _LISTS else uses[-1] for name, values, uses in given if uses}


def _precast(*words: str) -> str:
    """In a process of its own, so that this one never holds a GPU."""
    line = [sys.executable, "-m", "precast", *words, "--json"]
    done = subprocess.run(line, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        if "--json" in sys.argv:
            print(done.stdout, end="")
        sys.exit(done.returncode)
    return done.stdout


def _engine_file(model: Path, options: dict[str, str], folder: Path, embeds: bool = False) -> tuple[Path, str]:
    """The file and its target. Refuses a model whose inputs and outputs do not suit its routes."""
    flags = [f"{_flag(name)}={value}" for name, value in options.items()]
    with open(model, "rb") as file:
        is_engine = file.read(8) == b"\x89PRECAST"
    if not is_engine:
        _precast("build", str(model.absolute()), "--output", str(folder / "model.precast"), *flags)
        model = folder / "model.precast"
    report = json.loads(_precast("explain", str(model.absolute()), *flags))
    for port in report["inputs"] + report["outputs"]:
        datatype_of(port["name"], port["type"])
    if embeds:
        check_ports(*([port["name"] for port in report[side]] for side in ("inputs", "outputs")))
    return model, report["target"]


def _find_model(arguments: argparse.Namespace) -> tuple[Path, Recipe | None]:
    """The file to run, and for a sentence-transformers folder what else it holds."""
    if is_sentence_folder(arguments.model):
        return arguments.model_file or encoder_of(arguments.model), read_recipe(arguments.model)
    if arguments.model.is_dir():
        raise ValueError(
            f"{arguments.model} has no modules.json, so it is no sentence-transformers folder; name a file"
        )
    if arguments.model_file:
        _fail("--model-file goes with a folder", _WRONG_USAGE)
    return arguments.model, None


def _key_digest(given: str | None) -> bytes | None:
    """The key leaves the environment, which Ray's processes inherit."""
    inherited = os.environ.pop(openai.KEY_VARIABLE, None)
    key = inherited if given is None else given
    if key is not None and not (key.strip() and key.isascii()):
        _fail("the API key must be ASCII, and not empty", _WRONG_USAGE)
    return None if key is None else openai.digest_of_key(key)


def _options_of_replicas(options: dict[str, str]) -> dict[str, str]:
    """Ray gives each replica its GPU and another folder, and the rest of the build is in the file."""
    settings = create_options(options, (), None)
    chosen = {}
    for name, kind, values, _, _ in _native.option_table():
        value = settings.get(name)
        if value is not None and (kind == _RUN_OPTION or name == "plugins"):
            paths = value.split(",") if values == "FILES" else [value] if values in ("FILE", "FOLDER") else []
            chosen[name] = ",".join(os.path.abspath(path) for path in paths if path) or value
    return chosen


def _check_port(host: str, port: int) -> None:
    """Ray would find out too, but only once it has started."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, OverflowError) as error:
        _fail(f"cannot listen on port {port} of {host}: {error}", _FAILED)


def _serve(arguments: argparse.Namespace, options: dict[str, str], replica_options: dict[str, str]) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if not arguments.address:
        _check_port(arguments.host, arguments.port)
        os.environ.update(_LOCAL_RAY)
    model, recipe = _find_model(arguments)
    with tempfile.TemporaryDirectory() as folder:
        engine, target = _engine_file(model, options, Path(folder), recipe is not None)
        from .cluster import serving

        with serving(arguments, engine, target.startswith("sm_"), replica_options, recipe) as (url, replicas):
            stop = threading.Event()
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: stop.set())
            ready = {"url": url, "target": target, "replicas": replicas}
            print(json.dumps(ready) if arguments.json else f"serving {url} from {replicas} x {target}", flush=True)
            stop.wait()


def main() -> None:
    parser = _parser()
    arguments = parser.parse_args()
    arguments.key_digest = _key_digest(arguments.api_key)
    stem = Path(os.path.abspath(arguments.model)).name if arguments.model.is_dir() else arguments.model.stem
    arguments.name = arguments.name or re.sub(r"[^\w.-]", "_", stem, flags=re.ASCII)
    if not re.fullmatch(r"[\w.-]+", arguments.name, flags=re.ASCII):
        parser.error("a name may hold only letters, digits, and _ . -")
    arguments.route_prefix = "/" + arguments.route_prefix.strip("/")
    options = _options(arguments)
    try:
        replica_options = _options_of_replicas(options)
    except Error as error:
        parser.error(str(error))
    if not all(map(importlib.util.find_spec, ("ray", "starlette", "prometheus_client"))):
        _fail("serving needs Ray Serve: pip install 'precast[serve]'", _FAILED)
    try:
        _serve(arguments, options, replica_options)
    except ModuleNotFoundError as error:
        _fail(f"serving this model needs {error.name}: pip install 'precast[serve]'", _FAILED)
    except (OSError, RuntimeError, ValueError) as error:
        _fail(str(error), _FAILED)


if __name__ == "__main__":
    main()
