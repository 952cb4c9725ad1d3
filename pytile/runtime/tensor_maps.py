"""TMA's descriptors. They are encoded through ctypes, since the bindings take several times as long."""

import contextlib
import ctypes
import struct
from collections.abc import Callable
from typing import NamedTuple

from pytile.core.bounded_dicts import remember
from pytile.core.errors import DeviceError
from pytile.ir.values import TensorMap

# The values of CUtensorMapDataType (a plain copy needs only the element's size), CUtensorMapSwizzle and their kin.
_MAP_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
_FLOAT32, _TFLOAT32 = 7, 11
MAP_SWIZZLES = {16: 0, 32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE, _L2_PROMOTION_128B, _FILL_ZEROS = 0, 2, 0
_MAP_BYTES = 128
_MOST_ENCODED = 64
_RULES = (
    "TMA needs 1 to 5 axes, an address, strides and box rows that are multiples of 16 bytes, "
    "box sides of 1 to 256, and box rows no wider than the swizzle."
)


class MapDriver(NamedTuple):
    """What a map needs of its device."""

    library: ctypes.CDLL
    current: Callable[[], contextlib.AbstractContextManager[None]]
    failure: Callable[[str, int, str], DeviceError]  # from the call, its status and advice


def map_type(form: TensorMap) -> int:
    if form.adds_floats:
        return _FLOAT32
    return _TFLOAT32 if form.rounds_to_tf32 else _MAP_TYPES[form.tensor.dtype.itemsize]


def _packed(kind: str, *values: int) -> bytes:
    return struct.pack(f"{len(values)}{kind}", *values)


class EncodedMap:
    """The 128 bytes at `location`, through which loads out of bounds give zeros. One thread fills and uses it."""

    def __init__(self, driver: MapDriver, form: TensorMap) -> None:
        self._driver = driver
        self._form = form
        self._memory = ctypes.create_string_buffer(2 * _MAP_BYTES)  # with room to align the map
        self.location = ctypes.addressof(self._memory) + -ctypes.addressof(self._memory) % _MAP_BYTES
        self._rank = rank = len(form.lengths)
        self._sizes: tuple[int, ...] | None = None  # that the map now holds
        self._address = 0
        # The layers of a model take turns with one kernel. By sizes, the map as it was encoded, and its address.
        self._encoded: dict[tuple[int, ...], tuple[bytes, int]] = {}

        # The driver reads its arguments from these, which are set in place.
        self._address_argument = ctypes.c_void_p()
        self._sizes_argument = (ctypes.c_int64 * (2 * rank))()
        self._pack_sizes = struct.Struct(f"{2 * rank - 1}q").pack_into
        extent: tuple[bytes | int, ...]
        if form.sweeps:
            lower, upper, steps = zip(*form.sweeps)
            self._encode = driver.library.cuTensorMapEncodeIm2col
            extent = (_packed("i", *lower), _packed("i", *upper), *form.box, _packed("I", 1, *steps, 1))
        else:
            self._encode = driver.library.cuTensorMapEncodeTiled
            extent = (_packed("I", *form.box), _packed("I", *[1] * rank))
        self._encode_arguments = (
            ctypes.c_void_p(self.location),
            map_type(form),
            rank,
            self._address_argument,
            ctypes.c_void_p(ctypes.addressof(self._sizes_argument)),
            ctypes.c_void_p(ctypes.addressof(self._sizes_argument) + 8 * rank),
            *extent,
            _NO_INTERLEAVE,
            MAP_SWIZZLES[form.swizzle],
            _L2_PROMOTION_128B,
            _FILL_ZEROS,
        )
        self._move = driver.library.cuTensorMapReplaceAddress
        self._move_arguments = (ctypes.c_void_p(self.location), self._address_argument)

    def fill(self, address: int, sizes: tuple[int, ...]) -> None:
        """`sizes` are the lengths, then the strides in bytes but for the innermost. Both run innermost first."""
        arguments: tuple[object, ...]
        if sizes != self._sizes and sizes in self._encoded:
            self._memory.raw, self._address = self._encoded[sizes]
            self._sizes = sizes
        if sizes == self._sizes:
            if address == self._address:  # a weight stays where it is
                return
            function, arguments = self._move, self._move_arguments  # four times as quick as encoding
        elif 0 in sizes[: self._rank]:  # the driver refuses an empty tensor, and no copy will use it
            return
        else:
            self._pack_sizes(self._sizes_argument, 0, *sizes)
            function, arguments = self._encode, self._encode_arguments
        self._sizes = None
        self._address_argument.value = address
        if function(*arguments):  # it needs a context, and this thread may have none
            with self._driver.current():
                status = function(*arguments)
            if status:
                raise self._driver.failure(self._spelt(function.__name__, address, sizes), status, _RULES)
        self._sizes = sizes
        self._address = address
        if function is self._encode:
            remember(self._encoded, sizes, (self._memory.raw, address), _MOST_ENCODED)

    def _spelt(self, function: str, address: int, sizes: tuple[int, ...]) -> str:
        form, lengths, strides_bytes = self._form, sizes[: self._rank], sizes[self._rank :]
        return (
            f"{function}({address=:#x}, itemsize={form.tensor.dtype.itemsize}, {lengths=}, {strides_bytes=}, "
            f"box={form.box}, swizzle_bytes={form.swizzle}, sweeps={form.sweeps})"
        )
