"""The Open Inference protocol (KServe v2) over HTTP, with Triton's extension for binary tensors."""

import json
import math
import re
import struct
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _convert
from .._convert import STRING, Port

Tensors = dict[str, NDArray[Any]]

JSON_LENGTH = "inference-header-content-length"

_DATATYPES = {
    **{name: name.upper() for name in "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()},
    **{"float16": "FP16", "float": "FP32", "double": "FP64", "bfloat16": "BF16", "string": "BYTES"},
}
_JSON_TYPES: dict[str, set[type]] = {"O": {str}, "b": {bool}, "i": {int}, "u": {int}}  # by NumPy's kind


class Refusal(Exception):
    """A reply that is an error."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def body(self) -> bytes:
        """In ASCII, since the message may quote a name that is not Unicode."""
        return json.dumps({"error": str(self)}).encode()


def too_large(limit: int) -> Refusal:
    return Refusal(413, f"the request is larger than {limit} bytes")


@dataclass
class Inference:
    """A request that has been read."""

    inputs: Tensors
    outputs: dict[str, bool]  # whether each is wanted as binary data
    id: str | None


def datatype_of(name: str, onnx_type: str) -> str:
    """Maps pass as the tensor of their values."""
    tensor = re.fullmatch(r"(?:optional\(|(?:seq\()?map\(\w+,)?tensor\((\w+)\)+", onnx_type)
    if not tensor or tensor[1] not in _DATATYPES:
        raise ValueError(f"'{name}' is a {onnx_type}, which the Open Inference protocol cannot carry")
    return _DATATYPES[tensor[1]]


def datatype(port: Port) -> str:
    return datatype_of(port.name, port.type)


def describe(port: Port) -> dict[str, Any]:
    shape = [size if isinstance(size, int) else -1 for size in port.shape or ()]
    keys = {"parameters": {"keys": port.keys}} if port.keys else {}
    return {"name": port.name, "datatype": datatype(port), "shape": shape, **keys}


def describe_input(port: Port) -> dict[str, Any]:
    """A scalar has the shape [1], as in Triton, since perf_analyzer can send no empty shape. A session takes either."""
    return describe(port._replace(shape=[1]) if port.shape == [] else port)


def decompress(body: bytes, encoding: str, limit: int) -> bytes:
    if encoding in ("", "identity"):
        return body
    if encoding not in ("gzip", "deflate"):
        raise Refusal(415, f"the encoding '{encoding}' is neither gzip nor deflate")
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
    try:
        plain = inflater.decompress(body, limit + 1)
    except zlib.error as error:
        raise Refusal(400, f"the body is not {encoding}: {error}") from None
    if len(plain) > limit:
        raise too_large(limit)
    return plain


# Reading. Each of these raises ValueError.


def _member(item: Any, key: str, kind: type, default: Any = ...) -> Any:
    if not isinstance(item, dict):
        raise ValueError(f"expected an object, not {json.dumps(item):.40}")
    if item.get(key) is None and default is not ...:
        return default
    if type(item.get(key)) is not kind:
        raise ValueError(f"'{key}' is missing or is no {kind.__name__}")
    return item[key]


def _parameter(item: Any, key: str, kind: type, default: Any) -> Any:
    parameters = _member(item, "parameters", dict, {})
    for unsupported in ("shared_memory_region", "classification"):
        if parameters.get(unsupported):
            raise ValueError(f"the parameter '{unsupported}' is not supported")
    return _member(parameters, key, kind, default)


def _split_strings(data: memoryview) -> Iterator[bytes]:
    at = 0
    while at < len(data):
        end = at + 4 + int.from_bytes(data[at : at + 4], "little")
        if end > len(data):
            raise ValueError("a string runs past the end of its data")
        yield bytes(data[at + 4 : end])
        at = end


def _from_binary(data: memoryview, port: Port) -> NDArray[Any]:
    if port.dtype == STRING:
        return np.array(list(_split_strings(data)), object)
    dtype = _convert.numpy_dtype(port.dtype)
    # Any byte but 0 is true, and kernels count on 0 or 1.
    return np.frombuffer(data, np.uint8).astype(dtype) if dtype.kind == "b" else np.frombuffer(data, dtype)


def _from_list(data: list[Any], port: Port) -> NDArray[Any]:
    given = np.array(data, object).ravel()
    dtype = _convert.numpy_dtype(port.dtype)
    if not set(map(type, given)) <= _JSON_TYPES.get(dtype.kind, {int, float}):
        raise ValueError(f"its data is not all {datatype(port)}")
    if port.dtype == STRING:
        return np.array([text.encode("utf-8", "surrogateescape") for text in given], object)
    try:
        return np.array(given.tolist(), dtype)
    except OverflowError as error:
        raise ValueError(str(error)) from None


def _read_tensor(item: Any, port: Port, binary: memoryview) -> tuple[NDArray[Any], memoryview]:
    if (given := _member(item, "datatype", str)) != datatype(port):
        raise ValueError(f"it is {given}, but the model takes {datatype(port)}")
    shape = _member(item, "shape", list)
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError("its shape must be whole numbers, 0 or more")
    size = _parameter(item, "binary_data_size", int, None)
    if size is not None and not 0 <= size <= len(binary):
        raise ValueError(f"it has {size} bytes of binary data, but {len(binary)} are left")
    flat = _from_list(_member(item, "data", list), port) if size is None else _from_binary(binary[:size], port)
    if flat.size != math.prod(shape):
        raise ValueError(f"it has {flat.size} elements, but the shape {shape}")
    return flat.reshape(shape), binary[size or 0 :]


def _read_inputs(items: list[Any], ports: Mapping[str, Port], binary: memoryview) -> Tensors:
    tensors: Tensors = {}
    for item in items:
        name = _member(item, "name", str)
        if name not in ports or name in tensors:
            raise ValueError(
                f"input '{name}' is {'given twice' if name in tensors else 'not one of ' + ', '.join(ports)}"
            )
        try:
            tensors[name], binary = _read_tensor(item, ports[name], binary)
        except ValueError as error:
            raise ValueError(f"input '{name}': {error}") from None
    if binary:
        raise ValueError(f"{len(binary)} bytes of binary data belong to no input")
    return tensors


def read_request(
    body: bytes, json_length: str | None, inputs: Mapping[str, Port], outputs: Mapping[str, Port]
) -> Inference:
    try:
        length = len(body) if json_length is None else int(json_length)
        if not 0 <= length <= len(body):
            raise ValueError(f"the JSON is said to have {length} of the body's {len(body)} bytes")
        request = json.loads(body[:length])
        binary = _parameter(request, "binary_data_output", bool, False)
        wanted = {
            _member(item, "name", str): _parameter(item, "binary_data", bool, binary)
            for item in _member(request, "outputs", list, [])
        }
        if unknown := [name for name in wanted if name not in outputs]:
            raise ValueError(f"output '{unknown[0]}' is not one of {', '.join(outputs)}")
        tensors = _read_inputs(_member(request, "inputs", list), inputs, memoryview(body)[length:])
        return Inference(tensors, wanted or dict.fromkeys(outputs, binary), _member(request, "id", str, None))
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"cannot read the request: {error}") from None


# Writing.


def _to_binary(array: NDArray[Any]) -> bytes:
    if array.dtype != object:
        return array.tobytes()
    strings = (text.encode("utf-8", "surrogateescape") for text in array.flat)
    return b"".join(struct.pack("<I", len(text)) + text for text in strings)


def write_reply(
    model: str, request: Inference, results: Tensors, outputs: Mapping[str, Port]
) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if binary data follows."""
    items, blobs = [], []
    for name, binary in request.outputs.items():
        array = results[name]
        item: dict[str, Any] = {"name": name, "datatype": datatype(outputs[name]), "shape": array.shape}
        if binary:
            blobs.append(_to_binary(array))
            item["parameters"] = {"binary_data_size": len(blobs[-1])}
        else:
            item["data"] = array.ravel().tolist()
        items.append(item)
    reply = {"model_name": model, "model_version": "1", "outputs": items}
    text = json.dumps(reply if request.id is None else reply | {"id": request.id}).encode()
    return b"".join([text, *blobs]), len(text) if blobs else None
