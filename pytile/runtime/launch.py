"""Turns a program and its arguments' sizes into calls of the driver."""

import ctypes
import logging
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pytile.core.evaluation import evaluate
from pytile.core.index import INT32_MAX, Var
from pytile.ir.program import Launch, Parameter, Program
from pytile.ir.values import Scalar, Tensor, TensorMap
from pytile.runtime.driver import Device

_logger = logging.getLogger("pytile")
_MAP_BYTES = 128
Packer = Callable[[Mapping[str, int], Mapping[str, float]], bytes]


class Packed(NamedTuple):
    """One launch with its arguments in place. Nothing changes it, so threads can share it."""

    function: Any
    grid: tuple[int, int, int]
    threads: int
    lds_bytes: int
    arguments: int
    starts_early: bool
    storage: Any  # what `arguments` points to


def _map_packer(device: Any, tensor_map: TensorMap, values: Mapping[Var, int]) -> Packer:
    name, itemsize = tensor_map.tensor.name, tensor_map.tensor.dtype.itemsize
    lengths = [evaluate(length, values) for length in tensor_map.lengths]
    strides = [evaluate(stride, values) * itemsize for stride in tensor_map.strides[1:]]
    if 0 in lengths:  # the driver refuses an empty tensor, and no copy will use it
        return lambda addresses, scalars: bytes(_MAP_BYTES)
    shape = (itemsize, lengths, strides, tensor_map.box, tensor_map.swizzle, tensor_map.sweeps)
    # Encoding takes as long as a launch, and a weight stays where it is while the other arrays move.
    last: tuple[int | None, bytes] = None, b""

    def pack(addresses: Mapping[str, int], scalars: Mapping[str, float]) -> bytes:
        nonlocal last
        address, encoded = last
        if address != addresses[name]:
            encoded = device.encode_tensor_map(addresses[name] + tensor_map.start * itemsize, *shape)
            last = addresses[name], encoded
        return encoded

    return pack


def _packer(device: Device, parameter: Parameter, values: Mapping[Var, int]) -> Packer:
    """Every argument takes a multiple of 8 bytes; the driver reads only as many as the kernel declares."""
    if isinstance(parameter, TensorMap):
        return _map_packer(device, parameter, values)
    if isinstance(parameter, Tensor):
        return lambda addresses, scalars: addresses[parameter.name].to_bytes(8, "little")
    if isinstance(parameter, Scalar):
        return lambda addresses, scalars: struct.pack("<f4x", scalars[parameter.name])
    packed = struct.pack("<q" if parameter.hi > INT32_MAX else "<i4x", values[parameter])
    return lambda addresses, scalars: packed


class Launcher:
    """A loaded program, for one set of sizes and strides."""

    def __init__(
        self, program: Program, name: str, device: Device, functions: Sequence[Any], values: Mapping[Var, int]
    ) -> None:
        self._name, self._device = name, device
        self._launches: list[tuple[Any, Launch, Any, list[Packer], list[int]]] = []
        self._lanes = program.target.warp_size
        for function, launch in zip(functions, program.launches):
            grid = tuple(int(evaluate(size, values)) for size in launch.grid)
            sizes = [_MAP_BYTES if isinstance(parameter, TensorMap) else 8 for parameter in launch.parameters]
            packers = [_packer(device, parameter, values) for parameter in launch.parameters]
            if 0 not in grid:
                self._launches.append((function, launch, grid, packers, np.cumsum([0, *sizes]).tolist()))

    def pack(self, addresses: Mapping[str, int], scalars: Mapping[str, float]) -> list[Packed]:
        packed = []
        for function, launch, grid, packers, offsets in self._launches:
            data = b"".join([pack(addresses, scalars) for pack in packers])
            start = _address_of(data)
            pointers = struct.pack(f"<{len(offsets)}Q", *[start + offset for offset in offsets])
            packed.append(
                Packed(
                    function,
                    grid,
                    launch.warps * self._lanes,
                    launch.lds_bytes,
                    _address_of(pointers),
                    launch.starts_early,
                    (data, pointers),
                )
            )
        return packed

    def launch(self, packed: Sequence[Packed], stream: int) -> None:
        for function, grid, threads, lds_bytes, pointers, starts_early, _ in packed:
            if _logger.isEnabledFor(logging.DEBUG):
                text = "launching %s on %s: grid %s, %d threads, %d bytes of LDS, stream %#x"
                _logger.debug(text, self._name, self._device.name, grid, threads, lds_bytes, stream)
            launch = self._device.launch_early if starts_early else self._device.launch
            launch(function, grid, threads, lds_bytes, stream, pointers)


def _address_of(data: bytes) -> int:
    return ctypes.c_void_p.from_buffer(ctypes.c_char_p(data)).value or 0
