"""ONNX's maps as Python's dictionaries. The engine has them as a matrix, with a column for each of the port's keys."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._convert import Port, numpy_dtype
from .errors import InvalidArgument


class MapPort:
    def __init__(self, port: Port) -> None:
        self._port, self._key_type = port, str if "map(string" in port.type else numbers.Integral
        self.keys: list[Any] = list(port.keys if self._key_type is str else map(int, port.keys))
        # ONNX Runtime's maps are sorted, and programs read their values in order.
        self._order = sorted(range(len(self.keys)), key=self.keys.__getitem__)
        self._sorted_keys = [self.keys[column] for column in self._order]

    def to_dictionaries(self, matrix: NDArray[Any]) -> list[dict[Any, Any]]:
        return [dict(zip(self._sorted_keys, row, strict=True)) for row in matrix[:, self._order].tolist()]

    def to_matrix(self, given: Any) -> Any:
        """A mapping is one row, and a list of them a batch; anything else passes. Unknown keys are dropped, unless the
        port has no keys and so takes any."""
        rows = [given] if isinstance(given, Mapping) else given
        if not isinstance(rows, (list, tuple)) or not all(isinstance(row, Mapping) for row in rows):
            return given
        if not all(isinstance(key, self._key_type) for row in rows for key in row):
            raise InvalidArgument(f"a key does not have the type that a {self._port.type} takes")
        values = [[row.get(key, 0) for key in self.keys or sorted(row)] for row in rows]
        return values or np.zeros((0, len(self.keys)), numpy_dtype(self._port.dtype))
