"""The public surface, line by line in surface.txt: what users' programs and scripts depend on.

A line that goes or changes breaks them. After an addition, record it: python tests/python/test_surface.py
"""

import enum
import inspect
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from support import BUILD, ROOT, command, open_session

import precast
import precast.compat
import precast.provider
from precast.serve.metrics import Meter

RECORD = Path(__file__).with_name("surface.txt")
HEADER = ROOT / "include" / "precast.h"


def header_text():
    return re.sub(r"/\*.*?\*/", "", HEADER.read_text(), flags=re.DOTALL)


def c_functions():
    """Functions and the types of callbacks, without the names of their parameters."""
    text = re.sub(r"^#.*", "", header_text(), flags=re.MULTILINE)
    for result, name, parameters in re.findall(
        r"(?:PRECAST_API|PRECAST_CHECKED|typedef)([^;{()]*?)(\w+)\(([^;]*)\);", text
    ):
        types = [re.sub(r"(?<=[ *])\w+$", "", " ".join(each.split())).strip() for each in parameters.split(",")]
        yield f"c {name}({', '.join(types)}) -> {' '.join(result.split())}"


def c_values():
    """Constants and the layouts of structs, as a compiler sees them."""
    text = header_text()
    lines = [f'printf("c {name} = %d\\n", {name});' for name in re.findall(r"(PRECAST_\w+)(?: =| \(?-?\d)", text)]
    for name, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", text, flags=re.DOTALL):
        body = re.sub(r"\(\*(\w+)\)\([^)]*\)", r"\1", body)  # pointers to functions
        for field in re.findall(r"(\w+)(?:\[\w+\])?\s*[,;]", body):
            where = f"offsetof({name}, {field}), sizeof(({name} *)0)->{field}"
            lines.append(f'printf("c {name}.{field} at %zu, %zu bytes\\n", {where});')
        # Callers allocate these, with no `size` to say how large.
        if name in ("precast_tensor", "precast_string"):
            lines.append(f'printf("c {name} is %zu bytes\\n", sizeof({name}));')
    lines.append('printf("c PRECAST_PLUGIN_SYMBOL = %s\\n", PRECAST_PLUGIN_SYMBOL);')
    source = f'#include <stdio.h>\n#include "{HEADER}"\nint main(void) {{ {" ".join(lines)} }}'
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["cc", "-x", "c", "-", "-o", f"{folder}/values"], input=source, text=True, check=True)
        return subprocess.check_output([f"{folder}/values"], text=True).splitlines()


def options_and_counters():
    for name, kind, values, default, _ in precast._native.option_table():
        yield f"option {name} is a {('build option', 'hint', 'run option')[kind]}" + f", {default} by default" * bool(
            default
        )
        yield from (f"option {name}={value}" for value in re.split("[|,]", values) if not value.isupper())
    yield from (f"counter {name}" for name in open_session("g (float x) => (float y) { y = Neg(x) }").stats())


def command_line():
    options = {"--" + row[0].replace("_", "-") for row in precast._native.option_table()}
    for name in re.findall(r"^  ([a-z]+)\b", command("--help").stdout, flags=re.MULTILINE):
        yield f"command {name}"
        text = command(name, "--help", env=os.environ | {"PRECAST_PYTHON": sys.executable}).stdout
        for line in re.findall(r"^  (-\w, --[\w-]+|--[\w-]+|[a-z][a-z-]*\b)", text, flags=re.MULTILINE):
            yield from (f"command {name} {word}" for word in line.split(", ") if word not in options)


def parameters_of(name, function):
    yield f"python {name}()"
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, each in enumerate(parameters):
        place = position if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) else each.kind.name.lower()
        yield f"python {name}({place}: {each.name}" + f" = {each.default!r}" * (each.default is not each.empty) + ")"


def python_class(name, kind):
    yield f"python class {name}"
    if issubclass(kind, Exception):
        yield from (f"python {name} is a {base.__name__}" for base in kind.__bases__)
        yield f"python {name}.code = {kind.code}"
    elif issubclass(kind, enum.Enum):
        yield from (f"python {name}.{member.name} = {member.value}" for member in kind)
    else:
        fields = [*kind.__dict__.get("__annotations__", ()), *(vars(kind()) if name.endswith("Options") else ())]
        yield from (f"python {name}.{field}" for field in fields if not field.startswith("_"))
        for member, value in vars(kind).items():
            if not member.startswith("_") or member in ("__init__", "__array__", "__dlpack__", "__dlpack_device__"):
                is_function = isinstance(value, staticmethod) or inspect.isfunction(value)
                yield from (
                    parameters_of(f"{name}.{member}", getattr(kind, member))
                    if is_function
                    else [f"python {name}.{member}"]
                )


def python_names():
    for name in precast.__all__:
        value = getattr(precast, name)
        yield from python_class(name, value) if inspect.isclass(value) else parameters_of(name, value)
    yield from parameters_of("compat.install", precast.compat.install)
    yield from parameters_of("provider.library_path", precast.provider.library_path)
    yield from parameters_of("provider.session_options", precast.provider.session_options)
    yield f"python provider.NAME = {precast.provider.NAME}"


def framework_names():
    """Importing the backend needs PyTorch, so its names are read from its text. tests/serve calls the routes."""
    listed = re.search(r"^__all__ = (.*)", (ROOT / "python/precast/torch_backend/__init__.py").read_text(), re.M)
    yield from (f"python torch_backend.{name}()" for name in re.findall(r"\w+", listed[1]))
    meter = Meter()
    meter.observe(200, 0)
    counters = open_session("g (float x) => (float y) { y = Neg(x) }").stats()
    yield from (f"metric {sample.name}" for family in meter.report(counters).families for sample in family.samples)


def surface():
    return {*c_functions(), *c_values(), *options_and_counters(), *command_line(), *python_names(), *framework_names()}


def test_the_surface_is_as_recorded():
    recorded, present = set(RECORD.read_text().splitlines()), surface()
    assert sorted(recorded - present) == [], "these are gone or changed, which breaks users"
    assert sorted(present - recorded) == [], f"record these additions: python {Path(__file__).relative_to(ROOT)}"


def test_the_library_exports_exactly_the_headers_functions():
    listing = subprocess.check_output(["nm", "--dynamic", "--defined-only", BUILD / "libprecast.so"], text=True)
    declared = re.findall(r"^PRECAST_(?:API|CHECKED)[^;(]*?(\w+)\(", header_text(), flags=re.MULTILINE)
    assert sorted(line.split()[-1] for line in listing.splitlines()) == sorted(declared)


def test_the_library_has_no_way_to_end_the_process_or_to_write_to_its_output():
    """It does call _exit, in the children that precast_reduce forks, and its default log uses stderr."""
    listing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", BUILD / "libprecast.so"], text=True)
    imported = set(re.findall(r" U (\w+)", listing))
    assert "malloc" in imported
    assert not imported & {
        "abort",
        "exit",
        "__assert_fail",
        "raise",
        "stdout",
        "printf",
        "__printf_chk",
        "puts",
        "perror",
    }


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(surface() | set(RECORD.read_text().splitlines()))))
