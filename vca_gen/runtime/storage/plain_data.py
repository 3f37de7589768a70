"""The types that another trainer's pickle may hold beside its tensors: flags, dates, paths and NumPy's values.

NumPy's own classes are never admitted, since a pickle can make them read any bytes as pointers. Its names are given to
the stand-ins here.
"""

import argparse
import types
from collections.abc import Iterable
from datetime import date, datetime, time, timedelta, timezone
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

_NUMBER_CODES = {"b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"}
_OF_RANDOM_STATES = (
    "_pickle.__randomstate_ctor", "_pickle.__generator_ctor", "_pickle.__bit_generator_ctor", "_mt19937.MT19937",
    "_pcg64.PCG64", "bit_generator.__pyx_unpickle_SeedSequence", "bit_generator.SeedSequence",
)  # fmt: skip
# Plain values that no importer needs, and the types that a defaultdict names as its factory.
_UNREAD = (
    *(f"builtins.{name}" for name in ("range", "frozenset", "slice", "bytes", "list", "dict", "int", "float", "str")),
    "torch.torch_version.TorchVersion", "decimal.Decimal", "fractions.Fraction", "uuid.UUID", "time.struct_time",
    "pandas._libs.tslibs.timestamps._unpickle_timestamp",
)  # fmt: skip


class _PickledDtype:
    def __init__(self, code: str, *_flags: object) -> None:
        self.code, self.is_big_endian = code, False

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.is_big_endian = state[1] == ">"


class UnreadValue:
    """Stands where a pickle held a value that no importer needs, such as a NumPy array or a random state."""

    def __init__(self, *_arguments: object) -> None:
        pass

    def __setstate__(self, _state: object) -> None:
        pass


def _python_number(dtype: _PickledDtype, content: bytes) -> object:
    if dtype.code not in _NUMBER_CODES:
        return UnreadValue()
    return np.frombuffer(content, (">" if dtype.is_big_endian else "<") + dtype.code)[0].item()


def _python_dict(*_factory: object) -> dict[Any, Any]:
    return {}


def _python_list(items: Iterable[Any] = (), *_most: object) -> list[Any]:
    return list(items)


PLAIN_DATA: list[Any] = [
    *(argparse.Namespace, types.SimpleNamespace, date, datetime, time, timedelta, timezone),
    # Either system's paths are read as pure ones, which every system can make. Python 3.13 moved them.
    *(
        (pure, f"{module}.{name}")
        for pure in (PurePosixPath, PureWindowsPath)
        for name in (pure.__name__, pure.__name__.removeprefix("Pure"))
        for module in ("pathlib", "pathlib._local")
    ),
    (_python_dict, "collections.defaultdict"),
    (_python_list, "collections.deque"),
    *((UnreadValue, name) for name in _UNREAD),
    *((UnreadValue, f"numpy.{np.dtype(code).name}") for code in _NUMBER_CODES),
    (_PickledDtype, "numpy.dtype"),
    (UnreadValue, "numpy.ndarray"),
    *((UnreadValue, f"numpy.random.{name}") for name in _OF_RANDOM_STATES),
    # NumPy 2 renamed this module.
    *((UnreadValue, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
    *((_python_number, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
]
"""For `torch.serialization.safe_globals`."""
