"""The command line of `precast serve`. It builds one engine file, and every replica loads that."""

import argparse
import importlib.util
import ipaddress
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
from typing import Any
from urllib.parse import urlsplit

from .. import _native
from .._flags import FAILED, WRONG_USAGE, Parser, add_options, fail, flag, read_options, show_warnings_plainly
from ..errors import Error, InvalidArgument
from ..generate.folder import is_engine_file
from ..options import create_options
from . import openai
from .embeddings import check_ports
from .protocol import datatype_of
from .source import Source, read_source

_INSTALL = "install the extra precast[serve]; in Precast's checkout, pip install '.[serve]'"
_RUN_OPTION = 2
_GENERATOR_FLAGS = {
    "max_sequences": "that run at one time on a replica",
    "max_step_tokens": "in one step; a longer prompt goes in chunks",
    "cache_tokens": "the room of a replica's cache; by default from the free memory",
}
# Ray reads these as it is imported. The first keeps all of a local Ray on loopback, as it is on macOS by default.
_LOCAL_RAY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    "no_grpc_proxy": "127.0.0.1",  # or requests would go from Serve's proxy to its replicas through an `http_proxy`
}
_RAY_DEFAULTS = {
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Ray's processes get them for Ray's own code
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",  # or a busy machine's proxy is killed while it still imports
    # Most of a small request's time is Ray Serve's own. These spare it the object store and two changes of thread.
    "RAY_SERVE_PROXY_USE_GRPC": "1",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
}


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


def _parser() -> argparse.ArgumentParser:
    parser = Parser("precast serve", description="Serves a model over HTTP, on Ray Serve.", allow_abbrev=False)
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="an ONNX file or an engine file; or the folder of a language model or a sentence-transformers model, or "
        "its name on the Hugging Face Hub",
    )
    add("--model-file", type=Path, metavar="FILE", help="an ONNX file or an engine file, in place of the folder's own")
    add("--name", help="the model's name in URLs; by default the file's or the folder's")
    add("--host", default="127.0.0.1", help="where to listen; default %(default)s")
    add("--port", type=_positive, default=8000, help="default %(default)s")
    add("--api-key", metavar="KEY", help=f"which requests must bear; {openai.KEY_VARIABLE} keeps it out of `ps`")
    add("--route-prefix", default="/", help="the path before /v1 and /v2, for several models on one cluster")
    add("--address", help="a Ray cluster to join; by default a local Ray is started")
    add("--replicas", type=_positive, help="by default one for each GPU, or one on the CPU")
    add("--max-batch", type=_positive, default=32, help="the most rows that are joined; default %(default)s")
    add("--max-queued", type=_positive, default=256, help="waiting requests, past which 503; default %(default)s")
    add("--max-request-bytes", type=_size, default="64M", help="past which 413; default %(default)s")
    add("--json", action="store_true", help="prints the line that says that it is ready as JSON")
    group = parser.add_argument_group("for a language model")
    group.add_argument("--chat-template", type=Path, metavar="FILE", help="a Jinja file, in place of the model's own")
    for name, meaning in _GENERATOR_FLAGS.items():
        group.add_argument(flag(name), type=_positive, metavar="N", help=meaning)
    add_options(parser)
    return parser


def _precast(*words: str) -> str:
    """In a process of its own, so that this one never holds a GPU."""
    line = [sys.executable, "-m", "precast", *words, "--json"]
    done = subprocess.run(line, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        if "--json" in sys.argv:
            print(done.stdout, end="")
        sys.exit(done.returncode)
    return done.stdout


def _check_ports(report: dict[str, Any], source: Source) -> None:
    inputs, outputs = ([port["name"] for port in report[side]] for side in ("inputs", "outputs"))
    if source.generates != ("generator.tokens" in inputs):
        raise ValueError(
            f"{source.model} is no generator's engine; `precast generate FOLDER --save-engine FILE` writes one"
            if source.generates
            else f"{source.model} is for a generator, which needs its tokenizer: serve FOLDER --model-file FILE"
        )
    if source.recipe:
        check_ports(inputs, outputs)
    for port in [] if source.generates else report["inputs"] + report["outputs"]:
        datatype_of(port["name"], port["type"])


def _engine_file(source: Source, folder: Path) -> tuple[Path, str, dict[str, str]]:
    """The file, its target, and the options without which a copy of it would not load. Refuses a model whose inputs and
    outputs do not suit its routes."""
    flags, engine = [f"{flag(name)}={value}" for name, value in source.options.items()], source.model.absolute()
    if not is_engine_file(engine):
        _precast("build", str(engine), "--output", str(folder / "model.precast"), *flags, "--weights=")
        engine = folder / "model.precast"
    report = json.loads(_precast("explain", str(engine), *flags))
    _check_ports(report, source)
    weights = report["weights_file"]
    return engine, report["target"], {"weights": os.path.abspath(weights)} if weights else {}


def _key_digest(given: str | None) -> bytes | None:
    """The key leaves the environment, which Ray's processes inherit."""
    inherited = os.environ.pop(openai.KEY_VARIABLE, None)
    key = inherited if given is None else given
    if key is not None and not (key.strip() and key.isascii()):
        fail("the API key must be ASCII, and not empty", WRONG_USAGE)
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
        fail(f"cannot listen on port {port} of {host}: {error}", FAILED)


def _warn_if_open(url: str, has_key: bool) -> None:
    """It takes the URL that holds, since a cluster that was joined may have a host of its own."""
    host = urlsplit(url).hostname or ""
    try:
        is_loopback = ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_loopback = host == "localhost"
    if not (is_loopback or has_key):
        advice = f"whoever can reach it can use the model; set {openai.KEY_VARIABLE} or --api-key"
        print(
            f"precast: warning: the server listens on {host or 'every address'} with no key, so {advice}",
            file=sys.stderr,
        )


def _serve(arguments: argparse.Namespace, options: dict[str, str], replica_options: dict[str, Any]) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if not arguments.address:
        _check_port(arguments.host, arguments.port)
        os.environ.update(_RAY_DEFAULTS | os.environ | _LOCAL_RAY)
    source = read_source(arguments.model, arguments.model_file, options, arguments.chat_template)
    sizes = {name: size for name in _GENERATOR_FLAGS if (size := getattr(arguments, name))}
    given = [*sizes, *(["chat_template"] if arguments.chat_template else [])]
    if given and not source.generates:
        fail(f"{flag(given[0])} goes with the folder of a language model", WRONG_USAGE)
    with tempfile.TemporaryDirectory() as folder:
        engine, target, needed = _engine_file(source, Path(folder))
        from .cluster import serving

        settings = replica_options | needed | sizes
        with serving(arguments, engine, target.startswith("sm_"), settings, source) as (url, replicas):
            _warn_if_open(url, arguments.key_digest is not None)
            stop = threading.Event()
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: stop.set())
            ready = {"url": url, "target": target, "replicas": replicas}
            print(json.dumps(ready) if arguments.json else f"serving {url} from {replicas} x {target}", flush=True)
            stop.wait()


def main() -> None:
    show_warnings_plainly()
    parser = _parser()
    arguments = parser.parse_args()
    arguments.key_digest = _key_digest(arguments.api_key)
    path = Path(os.path.abspath(arguments.model))
    if arguments.model_file and path.is_file():
        parser.error("--model-file goes with a folder")
    stem = path.stem if path.is_file() else path.name
    arguments.name = arguments.name or re.sub(r"[^\w.-]", "_", stem, flags=re.ASCII)
    if not re.fullmatch(r"[\w.-]+", arguments.name, flags=re.ASCII):
        parser.error("a name may hold only letters, digits, and _ . -")
    arguments.route_prefix = "/" + arguments.route_prefix.strip("/")
    options = read_options(arguments)
    try:
        replica_options = _options_of_replicas(options)
    except Error as error:
        parser.error(str(error))
    if not all(map(importlib.util.find_spec, ("ray", "starlette", "prometheus_client"))):
        fail(f"serving needs Ray Serve: {_INSTALL}", FAILED)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # until it is ready, so that a build's files go too
    try:
        _serve(arguments, options, replica_options)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except ModuleNotFoundError as error:
        fail(f"serving this model needs {error.name}: {_INSTALL}", FAILED)
    except InvalidArgument as error:
        parser.error(str(error))
    except (OSError, RuntimeError, ValueError) as error:
        fail(str(error), FAILED)


if __name__ == "__main__":
    main()
