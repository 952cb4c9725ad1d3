"""Matrix instructions. Each warp's fragments are put together by the instruction's own lane maps."""

import functools
from typing import Any

import ml_dtypes
import numpy as np

from pytile.core.dtypes import F32, F64, I32, DType, convert
from pytile.core.errors import DeadlockError, OutOfBoundsError, RaceError
from pytile.ir import ops
from pytile.ir.values import MatrixDescriptor, Register
from pytile.layout.distribution import TileDistribution
from pytile.layout.swizzle import swizzle_bytes
from pytile.sim.agents import Agents
from pytile.sim.bounds import BoundsCheck
from pytile.sim.execute.registers import require_whole_warps
from pytile.sim.footprint import Footprint
from pytile.sim.machine import Action, Machine, executes
from pytile.sim.tables import Patterns
from pytile.sim.threads import Threads
from pytile.targets import instructions
from pytile.targets.matrix import warpgroup_accumulator


@functools.lru_cache(maxsize=256)
def _fragments(fragment: TileDistribution, down: int, across: int) -> tuple[np.ndarray, np.ndarray]:
    """For `down` x `across` fragments: the element in each of a warp's slots, and a slot for each element."""
    height, width = fragment.lengths
    row, column = np.moveaxis(fragment.table()[0], -1, 0)[:, :, None, None, :]
    rows, columns = row + height * np.arange(down)[:, None, None], column + width * np.arange(across)[:, None]
    elements = (rows * (width * across) + columns).ravel()
    slots = np.empty(height * down * width * across, np.intp)
    slots[elements] = np.arange(len(elements))
    return elements, slots.reshape(height * down, width * across)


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


def _in_slots(product: np.ndarray, threads: Threads, elements: np.ndarray) -> np.ndarray:
    product = product.astype(np.int64).astype(I32) if product.dtype == F64 else product
    return product.reshape(threads.warps, -1).take(elements, 1).reshape(threads.size, -1)


@executes(ops.Mma)
def _mma(op: ops.Mma, machine: Machine) -> Action:
    instruction, (m, n, k) = op.instruction, op.repeats
    a_slots, b_slots = _fragments(instruction.a, m, k)[1], np.ascontiguousarray(_fragments(instruction.b, n, k)[1].T)
    elements = _fragments(instruction.c, m, n)[0]

    def run(threads: Threads) -> None:
        require_whole_warps(threads, op, "a matrix instruction")
        a = _widened(threads.read(op.a, op.origin)).reshape(threads.warps, -1).take(a_slots, 1)
        b = _widened(threads.read(op.b, op.origin)).reshape(threads.warps, -1).take(b_slots, 1)
        total = threads.read(op.accumulator, op.origin)
        if instruction.flushes_subnormals:
            a, b, total = _flushed(a, instruction.dtype), _flushed(b, instruction.dtype), _flushed(total, F32)
            depth = instruction.shape[2]
            for start in range(0, k * depth, depth):  # each instruction flushes its own result
                product = a[..., start : start + depth] @ b[:, start : start + depth]
                total = _flushed(total + _in_slots(product, threads, elements), F32)
        else:
            total = total + _in_slots(a @ b, threads, elements)
        threads.write(op.accumulator, total, op.origin)
        machine.observer.count_matrix(instruction.name, threads.active.warps * m * n * k)

    return run


def _require_whole_warpgroups(threads: Threads, op: ops.Wgmma) -> None:
    if threads.active.everyone:
        return
    by_group = threads.active.mask.reshape(-1, 4 * threads.block.lanes)
    if (absent := by_group.any(1, keepdims=True) & ~by_group).any():
        raise DeadlockError(
            f"{op.origin}: wgmma needs all four warps of a warpgroup, and a branch or a loop keeps "
            f"{threads.who(int(absent.argmax()))} away; let whole warpgroups take the branch."
        )


def _operand_port(
    op: ops.Wgmma, matrix: MatrixDescriptor, agents: Agents, is_a: bool
) -> Patterns[tuple[np.ndarray, Footprint]]:
    """Decodes the descriptors into element numbers of LDS, as [warp, row, k]; b has one entry if all warps agree."""
    buffer = matrix.buffer
    itemsize, span = buffer.dtype.itemsize, matrix.swizzle
    k = np.arange(32 // itemsize)

    def build(threads: Threads, *starts: Any) -> tuple[np.ndarray, Footprint]:
        warp = np.arange(threads.warps)
        first = np.stack([np.broadcast_to(start, (threads.size, 1))[::32, 0] for start in starts], 1)
        first = buffer.start + first.reshape(threads.warps, -1, 1, op.depth, 1)
        row = np.arange(16) + (threads.first_warp + warp[:, None]) % 4 * 16 if is_a else np.arange(op.n)[None]
        row = row[:, None, :, None, None]
        if not is_a and (first == first[0]).all():
            first = first[:1]
        if matrix.transposed:
            panel, within = np.divmod(row, span // itemsize)
            addresses = first + panel * matrix.leading + within * itemsize + k // 8 * matrix.stride + k % 8 * span
        else:
            addresses = first + row // 8 * matrix.stride + row % 8 * span + k * itemsize
        addresses = swizzle_bytes(addresses, span).reshape(len(addresses), -1, op.depth * len(k))
        if (first % 16).any() or addresses.min() < buffer.start or addresses.max() >= buffer.start + buffer.nbytes:
            raise OutOfBoundsError(f"{op.origin}: {threads.who()}'s wgmma reads outside {buffer.name}, or misaligned.")
        pieces = np.stack([own[own % 16 == 0] for own in addresses])
        running = threads.first_warp + warp[threads.active.mask[::32]]
        pieces = np.broadcast_to(pieces, (threads.warps, pieces.shape[1]))[running - threads.first_warp]
        # One lane stands for each agent of a warp.
        readers = (agents.first_lanes[:, None] + np.repeat(32 * running, pieces.shape[1])).ravel()
        footprint = Footprint(buffer, np.tile(pieces.ravel(), agents.per_warp), readers, 16, agents, False, "wgmma")
        return addresses // itemsize, footprint

    return Patterns(matrix.starts, build)


@executes(ops.Wgmma)
def _wgmma(op: ops.Wgmma, machine: Machine) -> Action:
    dtype = op.b.buffer.dtype
    a_port = _operand_port(op, op.a, machine.agents, True) if isinstance(op.a, MatrixDescriptor) else None
    a_slots = _fragments(instructions(machine.target, dtype)[0].a, op.bands, op.depth)[1]
    b_port = _operand_port(op, op.b, machine.agents, False)
    elements = _fragments(warpgroup_accumulator(op.n), op.bands, 1)[0]
    accumulates = Patterns([op.accumulate], lambda threads, value: bool(np.any(value)))
    owned = [register for register in (op.accumulator, op.a) if isinstance(register, Register)]
    in_lds = [matrix for matrix in (op.a, op.b) if isinstance(matrix, MatrixDescriptor)]
    checks = [BoundsCheck(x.bounds, x.buffer, "reads", op.origin, machine) for x in in_lds if x.bounds]
    name = f"wgmma.m64n{op.n}k{32 // dtype.itemsize}.{dtype.name}"

    def run(threads: Threads) -> None:
        block, times = threads.block, []
        require_whole_warps(threads, op, "wgmma")
        _require_whole_warpgroups(threads, op)
        for register in owned:
            if register not in threads.fenced:
                raise RaceError(
                    f"{op.origin}: {threads.who()} gives the tile {register.name!r} to wgmma with no wgmma fence since "
                    "the tile was made or last used; put the fence first."
                )

        def from_lds(port: Patterns[tuple[np.ndarray, Footprint]]) -> np.ndarray:
            where, footprint = port(threads)
            times.append(block.lds.access(footprint, op.origin, block).times)
            return _widened(block.lds.bytes.view(f"u{dtype.itemsize}").take(where).view(dtype))

        a = (
            from_lds(a_port)
            if a_port
            else _widened(threads.peek(owned[1], op.origin)).reshape(threads.warps, -1).take(a_slots, 1)
        )
        b = from_lds(b_port)
        for check in checks:
            check(threads, threads.active.mask[:, None])
        product = a.reshape(len(b), -1, a.shape[-1]) @ b.transpose(0, 2, 1)
        total = _in_slots(product, threads, elements)
        threads.in_flight.pop(op.accumulator, None)  # wgmmas on one accumulator follow each other by themselves
        threads.write(
            op.accumulator,
            threads.peek(op.accumulator, op.origin) + total if accumulates(threads) else total,
            op.origin,
        )
        threads.fenced.add(op.accumulator)
        operation = block.queues["wgmma"].issue(threads.agents, op.origin, times)
        threads.in_flight.update(dict.fromkeys(owned, operation))
        machine.observer.count_matrix(name, threads.active.warps // 4 * op.bands * op.depth)

    return run
