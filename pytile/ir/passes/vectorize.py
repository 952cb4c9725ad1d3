"""Proves how wide each access can be.

With the slot written `V q + r`, a width of V needs all of these:
  - V divides the thread's slots, and the pointer is aligned to V elements;
  - the offset reduces to `base(q) + r`, with `base` a multiple of V;
  - the mask does not depend on `r`.
"""

import functools
import math
from collections.abc import Iterable, Iterator

import attrs

from pytile.core.errors import SpecError
from pytile.core.evaluation import substitute
from pytile.core.index import Index, Var, multiple_of, same, variables
from pytile.ir import ops
from pytile.ir.passes.transposed_reads import as_transposed_read
from pytile.ir.values import Access, LdsBuffer, Register, Tensor, counted, lane_variable, slot_variable
from pytile.ir.walk import steering, walk, written
from pytile.targets import Target
from pytile.targets.families import async_copy_sizes


@functools.cache
def _digit(name: str, size: int) -> Var:
    return Var(name, 0, size - 1, age=math.inf)


def _with_width(access: Access, width: int) -> Access | str:
    """The access in vectors of `width`, or why that cannot be."""
    memory = access.memory
    nbytes = width * memory.dtype.itemsize
    if access.count % width:
        return f"a thread holds {access.count} element{'s' * (access.count > 1)}"
    within = _digit("r", width)
    slots = {slot_variable(access.count): width * counted(slot_variable(access.count // width)) + within}
    base = substitute(access.offset, slots) - within
    if within in variables(base):
        return f"a thread's elements do not lie in runs of {width} neighbours in {memory.name}"
    if memory.alignment % nbytes:
        return f"{memory.name} starts on a multiple of only {memory.alignment} bytes"
    if multiple_of(base) % width:
        return f"a stride or origin of {memory.name} is not known to be a multiple of {width} elements"
    mask = substitute(access.mask, slots)
    if within in variables(mask):
        return f"the edge of {memory.name} may cut a vector, as its length is not a multiple of {width}"
    return attrs.evolve(access, offset=base, mask=mask, count=access.count // width, width=width)


def widest(*accesses: Access, most_bytes: int = 16) -> list[Access]:
    """The accesses at the greatest width that all allow."""
    width = most_bytes // accesses[0].memory.dtype.itemsize
    limit = ""
    while width > 1:
        tried = [_with_width(access, width) for access in accesses]
        reasons = [result for result in tried if isinstance(result, str)]
        if not reasons:
            return [attrs.evolve(result, limit=limit) for result in tried if isinstance(result, Access)]
        width //= 2
        limit = reasons[0]
    return [attrs.evolve(access, limit=limit) for access in accesses]


def _as_matrices(access: Access) -> Access | None:
    """ldmatrix moves 8 x 8 matrices of 16-bit pairs: lane 4 g + t has word t of row g, or its transpose."""
    itemsize = access.memory.dtype.itemsize
    per_word = 4 // itemsize
    if not per_word or access.count % (2 * per_word) or not same(access.mask, 1):
        return None
    words = access.count // per_word
    matrices = math.gcd(4, words)
    lane = lane_variable(32)
    group, word, element, matrix = _digit("g", 8), _digit("t", 4), _digit("e", per_word), _digit("j", words)
    slot = per_word * matrix + counted(element)
    offset = substitute(access.offset, {lane: 4 * group + word, slot_variable(access.count): slot})
    own_matrix: dict[Var, Index] = {matrix: matrices * counted(slot_variable(words // matrices)) + lane // 8 % matrices}
    forms = [("matrix", per_word * word + counted(element), {group: lane % 8})]
    if itemsize == 2:
        forms.append(("transposed_matrix", group, {word: lane % 8 // 2, element: lane % 2}))
    for form, column, row in forms:
        base = offset - column
        if variables(base).isdisjoint(variables(column)) and multiple_of(base) * itemsize % 16 == 0:
            own_row = substitute(base, own_matrix | row)
            return attrs.evolve(access, offset=own_row, count=words // matrices, width=matrices * per_word, form=form)
    return None


def _dealt_among_lanes(op: ops.Load | ops.Store, target: Target) -> Access | None:
    """By an instruction that gives each lane elements that others have named."""
    if target.has("ldmatrix" if isinstance(op, ops.Load) else "stmatrix"):
        return _as_matrices(op.access)
    if target.has("transposed_lds_reads") and isinstance(op, ops.Load):
        return as_transposed_read(op.access)
    return None


def lane_dependent(body: tuple[ops.Op, ...], lane: Var) -> set[Var]:
    """The variables that may differ between the lanes of a warp."""
    found: set[Var | Register] = {lane}
    names = {op: (steering(op), written(op)) for op in walk(body)}

    def visit(block: Iterable[ops.Op], divergent: bool) -> None:
        for op in block:
            differs = not found.isdisjoint(names[op][0]) or isinstance(op, ops.Mma | ops.Wgmma | ops.Atomic)
            if differs or (divergent and not isinstance(op, ops.Let | ops.For)):
                found.update(names[op][1])
            if isinstance(op, ops.Block):
                visit(op.body, divergent or differs)

    known = 0
    while known < len(found):
        known = len(found)
        visit(body, False)
    return {value for value in found if isinstance(value, Var)}


def _uses(op: ops.Op, wanted: set[Var]) -> bool:
    return not wanted.isdisjoint(steering(op))


def _vectorize_copy(op: ops.AsyncCopy, target: Target) -> ops.AsyncCopy:
    memory = op.source.memory
    if target.has("warp_copy") and isinstance(memory, Tensor) and (memory.wide or memory.reversed):
        raise SpecError(
            f"{op.origin}: {target}'s asynchronous copies reach only 1 GiB forwards, and {memory.name} spans more or "
            "has a negative stride. Copy with load_tile and store_tile, as GemmPipelineCompV3 does."
        )
    for size in async_copy_sizes(target.family):
        destination, source = widest(op.destination, op.source, most_bytes=size)
        if source.vector_bytes != size:
            continue
        lane = lane_variable(target.warp_size)
        if not target.has("warp_copy") or lane not in variables(destination.offset - lane * destination.width):
            return attrs.evolve(op, destination=destination, source=source)
    cause = source.limit or f"{target} puts lane l's data at l x the vector's size, and this distribution does not"
    raise SpecError(
        f"{op.origin}: an asynchronous copy needs vectors of 4 bytes or more, but {cause}. "
        "Copy with load_tile and store_tile, as GemmPipelineCompV3 does."
    )


def vectorize(body: tuple[ops.Op, ...], target: Target) -> tuple[ops.Op, ...]:
    per_lane = lane_dependent(body, lane_variable(target.warp_size))
    # A matrix access takes its addresses from other lanes, so only the lane number itself may tell them apart.
    opaque = per_lane - {lane_variable(target.warp_size)}

    def visit(block: Iterable[ops.Op], divergent: bool) -> Iterator[ops.Op]:
        for op in block:
            if isinstance(op, ops.Block):
                yield attrs.evolve(op, body=tuple(visit(op.body, divergent or _uses(op, per_lane))))
            elif isinstance(op, ops.ReadIndex):
                uniform = op.variable not in per_lane
                scalar = uniform and op.source.slots == 1 and target.has("scalar_registers")
                yield attrs.evolve(op, uniform=uniform, scalar=scalar)
            elif isinstance(op, ops.AsyncCopy):
                yield _vectorize_copy(op, target)
            elif isinstance(op, ops.Load) or (isinstance(op, ops.Store) and op.combine == "set"):
                (access,) = widest(op.access)
                is_narrow = isinstance(access.memory, LdsBuffer) and access.vector_bytes < 8
                if is_narrow and not divergent and not _uses(op, opaque):
                    access = _dealt_among_lanes(op, target) or access
                yield attrs.evolve(op, access=access)
            else:
                yield op

    return tuple(visit(body, False))
