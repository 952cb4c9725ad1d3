"""The faults of single loads, stores and products."""

import math
from collections import defaultdict
from collections.abc import Iterator

import attrs

from pytile.explain.accesses import Banking, Transfer
from pytile.explain.faults import Fault, by_line, with_mended
from pytile.explain.rates import FITTED, LINE_BYTES, WIDEST_VECTOR_BYTES
from pytile.explain.survey import Survey
from pytile.explain.timing import Timing
from pytile.explain.work import Work, each_work
from pytile.ir import ops

ALIGN = "Give the array rows that start and end on multiples of 16 bytes, and if you can, keep origins on them too."
_UNNAMED_BUFFERS = {
    "lds": "LDS",
    "exchange": "the LDS through which pytile passes a tile between threads",
    "operand": "the LDS in which pytile stages an operand",
}
_AVOID_EXCHANGE = "Where you can, load the tile in the distribution that this line needs, or do this less often."
_LOOKED_UP = "Its places come from data. Look up whole rows, or sort the indices, if the problem allows it."
_SCATTERED = 2  # times the lines that would hold an instruction's bytes


def _memory_name(access: Transfer | Banking) -> str:
    if isinstance(access, Transfer):
        return access.tensor.name
    return _UNNAMED_BUFFERS.get(access.buffer, f"{access.buffer} in LDS")


def _is_pytiles_buffer(access: Transfer | Banking) -> bool:
    return isinstance(access, Banking) and access.buffer in ("exchange", "operand")


def _access_of(work: Work) -> Transfer | Banking | None:
    return work.transfer or work.banking


def _narrowness(work: Work) -> tuple[str, str, int, str] | None:
    """The action, the memory, the vector's bytes and why they are no more."""
    access = _access_of(work)
    if not access or not access.vector_bytes or not access.why_no_wider:
        return None
    # A single value for each thread is a narrow access only if the lanes want different ones from global memory.
    is_single = access.why_no_wider.startswith("a thread holds 1 element")
    if is_single and (not work.transfer or work.transfer.sector_bytes < work.warps * 32 * access.vector_bytes):
        return None
    return access.action, _memory_name(access), access.vector_bytes, access.why_no_wider


def _with_whole_lines(work: Work) -> Work:
    if not (transfer := work.transfer) or not transfer.sector_bytes:
        return work
    sector_bytes = min(transfer.sector_bytes, transfer.nbytes)
    whole = attrs.evolve(
        transfer,
        lines=min(transfer.lines, transfer.nbytes / LINE_BYTES),
        requests=min(transfer.requests, sector_bytes / LINE_BYTES),
        sector_bytes=sector_bytes,
        fresh=min(1, transfer.fresh * transfer.sector_bytes / sector_bytes),
    )
    return attrs.evolve(work, transfer=whole)


def _widened(work: Work) -> Work:
    access = _access_of(work)
    assert access and access.vector_bytes
    share = access.vector_bytes / WIDEST_VECTOR_BYTES
    banking = work.banking
    if banking and access.vector_bytes < 4:  # a bank serves a whole word in the time of a part
        banking = attrs.evolve(banking, cycles=banking.cycles * access.vector_bytes / 4)
    mix = {kind: count if kind == "spill" else count * share for kind, count in work.mix.items()}
    return attrs.evolve(_with_whole_lines(work), mix=mix, banking=banking)


def _how_to_widen(access: Transfer | Banking | None, reason: str) -> str:
    assert access
    if _is_pytiles_buffer(access):
        return _AVOID_EXCHANGE
    if isinstance(access, Transfer) and access.is_looked_up:
        return _LOOKED_UP
    if reason.startswith("a thread holds"):
        return "Give each thread 16 bytes or more, by a larger tile or fewer warps."
    if "neighbours" not in reason:
        return ALIGN
    if isinstance(access, Banking):
        return "Lay the buffer out so that the axis along which a thread holds its elements is contiguous."
    return (
        "Use a distribution that runs along the array's contiguous axis, if it has one. A tile that is held the other "
        "way, as after .T, has to pass through LDS first; lang.redistribute does that."
    )


def narrow_accesses(survey: Survey) -> Iterator[Fault]:
    for works in by_line(survey, _narrowness):
        narrowness = _narrowness(works[0])
        assert narrowness
        action, memory, nbytes, reason = narrowness
        advice = _how_to_widen(_access_of(works[0]), reason)
        description = f"it {action} {memory} {nbytes} byte{'s' * (nbytes > 1)} at a time, not 16: {reason}."
        yield Fault("narrow access", works[0].op.origin, description, advice, with_mended(survey, works, _widened))


def _scattering(work: Work) -> tuple[str, str] | None:
    transfer = work.transfer
    if not transfer or not transfer.vector_bytes or _narrowness(work):
        return None
    instructions = work.warps * max(count for kind, count in work.mix.items() if kind.startswith(("global", "copy")))
    is_scattered = transfer.lines > _SCATTERED * max(transfer.nbytes / LINE_BYTES, instructions)
    return (transfer.action, transfer.tensor.name) if is_scattered else None


def scattered_accesses(survey: Survey) -> Iterator[Fault]:
    for works in by_line(survey, _scattering):
        transfer = works[0].transfer
        assert transfer
        pieces = f"pieces of about {transfer.nbytes / transfer.lines:.0f} bytes"
        description = f"a warp {transfer.action} {transfer.tensor.name} in {pieces}, but a cache line has {LINE_BYTES}."
        advice = "Make the tile longer along the array's contiguous axis, or turn it in LDS first."
        mended = with_mended(survey, works, _with_whole_lines)
        origin = works[0].op.origin
        yield Fault("scattered access", origin, description, _LOOKED_UP if transfer.is_looked_up else advice, mended)


def _updated_array(work: Work) -> str | None:
    return work.transfer.tensor.name if work.transfer and work.transfer.action == "updates" else None


def _spread_out(work: Work) -> Work:
    assert work.transfer
    return attrs.evolve(work, transfer=attrs.evolve(work.transfer, updated_lines=math.inf))


def contended_atomics(survey: Survey) -> Iterator[Fault]:
    for works in by_line(survey, _updated_array):
        description = f"all blocks update the same few places in {_updated_array(works[0])}, and have to take turns."
        advice = "Give each block more work, and combine its updates first, by lang.reduce or in LDS."
        yield Fault("contention", works[0].op.origin, description, advice, with_mended(survey, works, _spread_out))


def _conflict(work: Work) -> tuple[str, str] | None:
    banking = work.banking
    return (banking.action, banking.buffer) if banking and banking.cycles > banking.least_cycles else None


def _without_conflicts(work: Work) -> Work:
    assert work.banking
    return attrs.evolve(work, banking=attrs.evolve(work.banking, cycles=work.banking.least_cycles))


def bank_conflicts(survey: Survey) -> Iterator[Fault]:
    for works in by_line(survey, _conflict):
        bankings = [work.banking for work in works if work.banking]
        ways = sum(each.cycles for each in bankings) / sum(each.least_cycles for each in bankings)
        description = (
            f"it {bankings[0].action} {_memory_name(bankings[0])} {ways:.3g} times as slowly as it could, since "
            "several lanes use the same bank at once."
        )
        step = 16 if bankings[0].is_of_matrices else max(bankings[0].vector_bytes or 0, 4)
        advice = f"Pad the buffer's rows to an odd multiple of {step} bytes, or take lang.choose_lds_layout's swizzle."
        if _is_pytiles_buffer(bankings[0]):
            advice = _AVOID_EXCHANGE
        elif bankings[0].buffer.endswith("_stages"):
            advice = "Have `windows` return the window turned as it is read, and make the products before the loop."
        mended = with_mended(survey, works, _without_conflicts)
        yield Fault("bank conflict", works[0].op.origin, description, advice, mended)


def unhidden_loads(survey: Survey, timing: Timing) -> Iterator[Fault]:
    """A loop's loads hide one another's cost, so they are mended together, and named by the first."""
    by_loop: dict[object, list[Work]] = defaultdict(list)
    for work, _, loop in each_work(survey.body):
        if work.transfer and work.transfer.action == "reads":
            by_loop[loop].append(work)
    for loads in by_loop.values():
        if unhidden := [work for work in loads if work in timing.unhidden]:
            names = " and ".join(dict.fromkeys(work.transfer.tensor.name for work in unhidden if work.transfer))
            description = f"each round of the loop loads {names}, and has little to do but wait for the data."
            advice = "Load later rounds' tiles before using this one's; lang.pipelined does, with 2 stages or more."
            mended = with_mended(survey, loads, lambda work: attrs.evolve(work, is_prefetched=True))
            yield Fault("no prefetch", unhidden[0].op.origin, description, advice, mended)


def _could_be_wgmma(work: Work) -> bool:
    return (
        isinstance(work.op, ops.Mma) and work.op.instruction.family == "mma" and work.op.instruction.dtype.itemsize < 4
    )


def _by_wgmma(work: Work) -> Work:
    """It reads its operands from LDS by itself, and once for four warps."""
    if work.banking and work.banking.action == "reads":
        mix = {**work.mix, "LDS load": 0}
        return attrs.evolve(work, mix=mix, banking=attrs.evolve(work.banking, cycles=work.banking.cycles / 2))
    return attrs.evolve(work, products=work.products * FITTED.hopper_mma_share / FITTED.matrix_share)


def older_instructions(survey: Survey) -> Iterator[Fault]:
    for works in by_line(survey, _could_be_wgmma) if survey.target.has("wgmma") else ():
        description = "it multiplies with mma.sync, which on this card is slower than wgmma."
        advice = "lang.make_gemm takes wgmma if each 4 warps have 64 rows or more, and k is a multiple of 32 bytes."
        of_the_line = [work for work, _, _ in each_work(survey.body) if work.op.origin == works[0].op.origin]
        mended = with_mended(survey, of_the_line, _by_wgmma)
        yield Fault("older instruction", works[0].op.origin, description, advice, mended)
