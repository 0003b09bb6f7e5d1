"""Fixtures that all of the Python tests share."""

import os
import re
from functools import cache
from pathlib import Path

import pytest

import precast


def pytest_addoption(parser):
    parser.addoption("--sample", type=Path, help="runs only the first GPU case for each pattern in this file")


def pytest_collection_modifyitems(config, items):
    if not (path := config.getoption("sample", None)):
        return
    on_gpu = [item for item in items if "cuda" in item.name]
    items.clear()
    for pattern in re.findall(r"^test_\S*", path.read_text(), re.MULTILINE):
        expression = ".*".join(map(re.escape, pattern.split("*")))
        if not (matches := [item for item in on_gpu if re.match(expression, item.name)]):
            raise pytest.UsageError(f"{path}: no GPU test matches {pattern}")
        items.append(matches[0])


@cache
def _why_no_gpu():
    try:
        precast.OrtValue.ortvalue_from_shape_and_type([1], "float32", "cuda")
    except precast.NoDevice as error:
        return str(error)
    return None


@pytest.fixture(scope="session", autouse=True)
def _private_environment(tmp_path_factory):
    """Tests and their child processes see none of the user's options, and share a cache of their own."""
    with pytest.MonkeyPatch.context() as patch:
        for name, *_ in precast._native.option_table():
            patch.delenv(f"PRECAST_{name.upper()}", raising=False)
        patch.setenv("PRECAST_CACHE_DIR", os.environ.get("PRECAST_TEST_CACHE") or str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PRECAST_TUNING_SECONDS", "0")
        patch.setenv("PRECAST_THREADS", "1")
        for name in {"PYTHONPATH", "LD_LIBRARY_PATH"} & set(os.environ):  # children may run in another folder
            patch.setenv(name, os.pathsep.join(map(os.path.abspath, filter(None, os.environ[name].split(os.pathsep)))))
        yield


def _available(name):
    if name == "cuda" and (reason := _why_no_gpu()):
        pytest.skip(reason)
    return name


@pytest.fixture(params=["cpu", "mirror", "cuda"])
def device(request):
    """Each device in turn. The mirror is a second CPU with memory of its own."""
    return _available(request.param)


@pytest.fixture(params=["mirror", "cuda"])
def accelerator(request):
    """Each device that is not the host."""
    return _available(request.param)


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    """Each device whose memory Python can bind."""
    return _available(request.param)


@pytest.fixture(params=["cuda"])
def gpu(request):
    return _available(request.param)


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    """An empty cache for one test, in which the first use of a model is a build."""
    path = tmp_path / "cache"
    monkeypatch.setenv("PRECAST_CACHE_DIR", str(path))
    return path


@pytest.fixture
def log():
    """The messages that the library logs during the test."""
    messages = []
    precast.set_log_callback(lambda severity, message: messages.append(message))
    yield messages
    precast.set_log_callback(None)
