"""Matrix instructions. Each warp's fragments are put together by the instruction's own lane maps."""

import functools
from typing import NamedTuple

import ml_dtypes
import numpy as np

from pytile.core.dtypes import E2M1, F32, F64, I32, DType, convert, truncated_to_tf32
from pytile.core.errors import RaceError
from pytile.ir import ops
from pytile.ir.values import MatrixDescriptor, Register
from pytile.layout.distribution import TileDistribution
from pytile.sim.bounds import BoundsCheck
from pytile.sim.execute.convergence import require_whole_warpgroups, require_whole_warps
from pytile.sim.machine import Action, Machine
from pytile.sim.ports.wgmma import WgmmaPort
from pytile.sim.tables import Patterns
from pytile.sim.threads import Threads
from pytile.targets import instructions
from pytile.targets.matrix import MICROSCALED_BLOCK, exponent_map, warpgroup_accumulator


class _Fragments(NamedTuple):
    """How a warp's registers make up a matrix. Its slots are numbered lane after lane, and its elements by row."""

    element_of_slot: np.ndarray
    slot_of_element: np.ndarray  # [row, column]


@functools.lru_cache(maxsize=256)
def _fragments(fragment: TileDistribution, down: int, across: int) -> _Fragments:
    """For a matrix of `down` x `across` fragments."""
    height, width = fragment.lengths
    # Each is [lane, fragment down, fragment across, slot].
    row, column = np.moveaxis(fragment.table()[0], -1, 0)[:, :, None, None, :]
    rows = row + height * np.arange(down)[:, None, None]
    columns = column + width * np.arange(across)[:, None]
    elements = (rows * (width * across) + columns).ravel()
    slots = np.empty(height * down * width * across, np.intp)
    slots[elements] = np.arange(len(elements))
    return _Fragments(elements, slots.reshape(height * down, width * across))


def _widened(values: np.ndarray) -> np.ndarray:
    """BLAS has no integers, and float64 holds their sums exactly."""
    return values.astype(F64) if values.dtype.kind == "i" else convert(values, F32)


def _flushed(values: np.ndarray, dtype: DType) -> np.ndarray:
    """With zeros for those that are subnormal in `dtype`."""
    small = np.abs(values) < _least_normal(dtype)
    return np.where(small, values * 0, values) if small.any() else values


@functools.cache
def _least_normal(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).smallest_normal)


def _as_matrices(values: np.ndarray, threads: Threads, slot_of_element: np.ndarray) -> np.ndarray:
    """From [thread, slot] to [warp, row, column]."""
    return _widened(values).reshape(threads.warps, -1).take(slot_of_element, 1)


def _in_slots(product: np.ndarray, threads: Threads, element_of_slot: np.ndarray) -> np.ndarray:
    """From [warp, row, column] to [thread, slot]."""
    if product.dtype == F64:  # of integers, which wrap round
        product = product.astype(np.int64).astype(I32)
    return product.reshape(threads.warps, -1).take(element_of_slot, 1).reshape(threads.size, -1)


def _decoded(stored: np.ndarray, dtype: DType) -> np.ndarray:
    """From each thread's bytes to its elements, lowest bits first."""
    if dtype == E2M1:
        stored = np.stack([stored & 15, stored >> 4], -1).reshape(len(stored), -1)
    return stored.view(dtype)


def _microscaled_mma(op: ops.Mma, machine: Machine) -> Action:
    instruction = op.instruction
    assert instruction.formats is not None
    m, n, k = op.repeats
    sides = list(zip((op.a, op.b), op.exponents, instruction.formats, (instruction.a, instruction.b), (m, n)))
    c_elements = _fragments(instruction.c, m, n).element_of_slot

    def run(threads: Threads) -> None:
        require_whole_warps(threads, op, "a matrix instruction")
        operands = []
        for codes, exponents, dtype, fragment, down in sides:
            element_slots = _fragments(fragment, down, k).slot_of_element
            scale_slots = _fragments(exponent_map(instruction), down, k).slot_of_element
            elements = _as_matrices(_decoded(threads.read(codes, op.origin), dtype), threads, element_slots)
            scales = _as_matrices(threads.read(exponents, op.origin), threads, scale_slots)
            # The hardware adds the exponents, so nothing overflows on the way. Nor does it in float64.
            operands.append(elements.astype(F64) * scales.repeat(MICROSCALED_BLOCK, -1))
        product = (operands[0] @ operands[1].transpose(0, 2, 1)).astype(F32)
        total = threads.read(op.accumulator, op.origin) + _in_slots(product, threads, c_elements)
        threads.write(op.accumulator, total, op.origin)
        machine.observer.count_matrix(instruction.name, threads.active.warps * m * n * k)

    return run


def mma(op: ops.Mma, machine: Machine) -> Action:
    if op.exponents:
        return _microscaled_mma(op, machine)
    instruction = op.instruction
    m, n, k = op.repeats
    a_slots = _fragments(instruction.a, m, k).slot_of_element
    b_slots = np.ascontiguousarray(_fragments(instruction.b, n, k).slot_of_element.T)
    c_elements = _fragments(instruction.c, m, n).element_of_slot

    def add_without_subnormals(threads: Threads, total: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        a = _flushed(a, instruction.dtype)
        b = _flushed(b, instruction.dtype)
        total = _flushed(total, F32)
        depth = instruction.shape[2]
        for start in range(0, k * depth, depth):  # each instruction flushes its own result
            product = a[..., start : start + depth] @ b[:, start : start + depth]
            total = _flushed(total + _in_slots(product, threads, c_elements), F32)
        return total

    def run(threads: Threads) -> None:
        require_whole_warps(threads, op, "a matrix instruction")
        a = _as_matrices(threads.read(op.a, op.origin), threads, a_slots)
        b = _as_matrices(threads.read(op.b, op.origin), threads, b_slots)
        if instruction.precision == "tf32":
            a, b = truncated_to_tf32(a), truncated_to_tf32(b)
        total = threads.read(op.accumulator, op.origin)
        if instruction.flushes_subnormals:
            total = add_without_subnormals(threads, total, a, b)
        else:
            total = total + _in_slots(a @ b, threads, c_elements)
        threads.write(op.accumulator, total, op.origin)
        machine.observer.count_matrix(instruction.name, threads.active.warps * m * n * k)

    return run


def add_products(op: ops.AddProducts, machine: Machine) -> Action:
    def run(threads: Threads) -> None:
        total, a, b = (threads.read(register, op.origin) for register in (op.accumulator, op.a, op.b))
        threads.write(op.accumulator, (total + a.astype(F64) * b).astype(F32), op.origin)

    return run


def compute_now(op: ops.ComputeNow, machine: Machine) -> Action:
    def run(threads: Threads) -> None:
        threads.read(op.register, op.origin)

    return run


def _require_fenced(threads: Threads, op: ops.Wgmma, registers: list[Register]) -> None:
    for register in registers:
        if register not in threads.fenced:
            raise RaceError(
                f"{op.origin}: {threads.who()} gives the tile {register.name!r} to wgmma with no wgmma fence since "
                "the tile was made or last used; put the fence first."
            )


def wgmma(op: ops.Wgmma, machine: Machine) -> Action:
    dtype = op.b.buffer.dtype
    name = f"wgmma.m64n{op.n}k{32 // dtype.itemsize}.{dtype.name}"
    a_source = op.a if isinstance(op.a, Register) else WgmmaPort(op, op.a, "a", machine)
    b_port = WgmmaPort(op, op.b, "b", machine)
    precision = "tf32" if dtype == F32 else "exact"
    a_slots = _fragments(instructions(machine.target, dtype, precision)[0].a, op.bands, op.depth).slot_of_element
    c_elements = _fragments(warpgroup_accumulator(op.n), op.bands, 1).element_of_slot
    accumulates = Patterns([op.accumulate], lambda threads, tables: bool(np.any(tables[0])))
    registers = [operand for operand in (op.accumulator, op.a) if isinstance(operand, Register)]
    bounds_checks = [
        BoundsCheck(operand.bounds, operand.buffer, "reads", op.origin, machine.observer)
        for operand in (op.a, op.b)
        if isinstance(operand, MatrixDescriptor) and operand.bounds
    ]

    def multiply(threads: Threads) -> tuple[np.ndarray, list[np.ndarray]]:
        """The product, and the times of the reads from LDS."""
        times = []
        if isinstance(a_source, Register):
            a = _as_matrices(threads.peek(a_source, op.origin), threads, a_slots)
        else:
            a, record = a_source.load(threads)
            a = _widened(a)
            times.append(record.times)
        b, record = b_port.load(threads)
        times.append(record.times)
        for check in bounds_checks:
            check(threads, threads.active.mask[:, None])
        if precision == "tf32":
            a, b = truncated_to_tf32(a), truncated_to_tf32(b)
        # Where all warps share B, their rows of A make one matrix.
        product = a.reshape(len(b), -1, a.shape[-1]) @ _widened(b).transpose(0, 2, 1)
        return _in_slots(product, threads, c_elements), times

    def run(threads: Threads) -> None:
        require_whole_warpgroups(threads, op)
        _require_fenced(threads, op, registers)
        total, times = multiply(threads)
        threads.in_flight.pop(op.accumulator, None)  # wgmmas on one accumulator follow each other by themselves
        if accumulates(threads):
            total = threads.peek(op.accumulator, op.origin) + total
        threads.write(op.accumulator, total, op.origin)
        threads.fenced.add(op.accumulator)
        operation = threads.shared.queues["wgmma"].issue(threads.agents, op.origin, times)
        threads.in_flight.update(dict.fromkeys(registers, operation))
        machine.observer.count_matrix(name, threads.active.warps // 4 * op.bands * op.depth)

    return run
