"""Finds what slows a launch down. Each fault's cost is the time that the model saves when it is mended."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import attrs

from pytile.core.origin import Origin
from pytile.explain.accesses import Banking, Transfer
from pytile.explain.occupancy import occupancy_of
from pytile.explain.pressure import SPILL_ADVICE, spelt_spill
from pytile.explain.rates import FITTED, LINE_BYTES, SECTOR_BYTES, WIDEST_VECTOR_BYTES
from pytile.explain.records import Finding
from pytile.explain.survey import Survey
from pytile.explain.timing import Timing, time_launch
from pytile.explain.work import Work, each_work, map_work
from pytile.ir import ops
from pytile.ir.values import LdsBuffer
from pytile.ir.walk import operands, walk

_NOTICEABLE = 0.08  # of a launch's time. Below it only narrow accesses, bank conflicts and spills are listed
_ALIGN = "Give the array rows that start and end on multiples of 16 bytes, and keep origins on them too."
_SCATTERED = 2  # times the lines that would hold an instruction's bytes
_MOST_TIMED = 12  # lines with a fault of one kind. The others, which run least, are listed as costing nothing


class _Fault(NamedTuple):
    cause: str
    origin: Origin
    description: str
    advice: str
    mended: Survey | float  # or the seconds that it would take


def _by_line(survey: Survey, key_of: Callable[[Work], object]) -> list[list[Work]]:
    """The ops that have a key, grouped by their line and that key. The groups that run most come first."""
    groups: dict[object, list[Work]] = defaultdict(list)
    totals: dict[object, float] = defaultdict(float)
    for work, runs, _ in each_work(survey.body):
        if key := key_of(work):
            groups[work.op.origin, key].append(work)
            totals[work.op.origin, key] += runs * work.warps * sum(work.mix.values())
    return [groups[key] for key in sorted(groups, key=lambda key: -totals[key])]


def _with_mended(survey: Survey, works: Sequence[Work], mend: Callable[[Work], Work]) -> Survey:
    chosen = set(works)
    return attrs.evolve(survey, body=map_work(survey.body, lambda work: mend(work) if work in chosen else work))


def _memory_name(access: Transfer | Banking) -> str:
    return access.tensor.name if isinstance(access, Transfer) else f"{access.buffer} in LDS"


# ---- Accesses ----


def _access_of(work: Work) -> Transfer | Banking | None:
    return work.transfer or work.banking


def _narrowness(work: Work) -> tuple[str, str, int, str] | None:
    """The action, the memory, the vector's bytes and why they are no more."""
    access = _access_of(work)
    if not access or not access.vector_bytes or not access.why_no_wider:
        return None
    # A single value for each thread is a narrow access only if the lanes want different ones from global memory.
    is_single = access.why_no_wider.startswith("a thread holds 1 element")
    if is_single and (not work.transfer or work.transfer.sector_bytes <= work.warps * SECTOR_BYTES):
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
    mix = {kind: count * share for kind, count in work.mix.items()}
    return attrs.evolve(_with_whole_lines(work), mix=mix, banking=banking)


def _narrow_accesses(survey: Survey) -> Iterator[_Fault]:
    for works in _by_line(survey, _narrowness):
        narrowness = _narrowness(works[0])
        assert narrowness
        action, memory, nbytes, reason = narrowness
        if "neighbours" in reason or "a thread holds" in reason:
            advice = "Give each thread 16 bytes that lie side by side, by a larger tile or another distribution."
        else:
            advice = _ALIGN
        description = f"it {action} {memory} {nbytes} byte{'s' * (nbytes > 1)} at a time, not 16: {reason}."
        yield _Fault("narrow access", works[0].op.origin, description, advice, _with_mended(survey, works, _widened))


def _scattering(work: Work) -> tuple[str, str] | None:
    transfer = work.transfer
    if not transfer or not transfer.vector_bytes or _narrowness(work):
        return None
    instructions = work.warps * max(count for kind, count in work.mix.items() if kind.startswith(("global", "copy")))
    is_scattered = transfer.lines > _SCATTERED * max(transfer.nbytes / LINE_BYTES, instructions)
    return (transfer.action, transfer.tensor.name) if is_scattered else None


def _scattered_accesses(survey: Survey) -> Iterator[_Fault]:
    for works in _by_line(survey, _scattering):
        transfer = works[0].transfer
        assert transfer
        pieces = f"pieces of about {transfer.nbytes / transfer.lines:.0f} bytes"
        description = f"a warp {transfer.action} {transfer.tensor.name} in {pieces}, but a cache line has {LINE_BYTES}."
        advice = "Make the tile longer along the array's contiguous axis, or turn it in LDS first."
        mended = _with_mended(survey, works, _with_whole_lines)
        yield _Fault("scattered access", works[0].op.origin, description, advice, mended)


def _conflict(work: Work) -> tuple[str, str] | None:
    banking = work.banking
    return (banking.action, banking.buffer) if banking and banking.cycles > banking.least_cycles else None


def _without_conflicts(work: Work) -> Work:
    assert work.banking
    return attrs.evolve(work, banking=attrs.evolve(work.banking, cycles=work.banking.least_cycles))


def _bank_conflicts(survey: Survey) -> Iterator[_Fault]:
    for works in _by_line(survey, _conflict):
        bankings = [work.banking for work in works if work.banking]
        ways = sum(each.cycles for each in bankings) / sum(each.least_cycles for each in bankings)
        description = (
            f"it {bankings[0].action} {_memory_name(bankings[0])} {ways:.3g} times as slowly as it could, since "
            "several lanes use the same bank at once."
        )
        advice = "Pad the buffer's rows, or swizzle it; lang.choose_lds_layout finds a layout."
        mended = _with_mended(survey, works, _without_conflicts)
        yield _Fault("bank conflict", works[0].op.origin, description, advice, mended)


def _unhidden_loads(survey: Survey, timing: Timing) -> Iterator[_Fault]:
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
            mended = _with_mended(survey, loads, lambda work: attrs.evolve(work, is_prefetched=True))
            yield _Fault("no prefetch", unhidden[0].op.origin, description, advice, mended)


# ---- Instructions ----


def _could_be_wgmma(work: Work) -> bool:
    return (
        isinstance(work.op, ops.Mma) and work.op.instruction.family == "mma" and work.op.instruction.dtype.itemsize < 4
    )


def _older_instructions(survey: Survey) -> Iterator[_Fault]:
    def at_full_rate(work: Work) -> Work:
        return attrs.evolve(work, products=work.products * FITTED.hopper_mma_share / FITTED.matrix_share)

    for works in _by_line(survey, _could_be_wgmma) if survey.target.has("wgmma") else ():
        description = "it multiplies with mma.sync, which on this card is slower than wgmma."
        advice = "lang.make_gemm takes wgmma if each 4 warps have 64 rows or more, and k is a multiple of 32 bytes."
        mended = _with_mended(survey, works, at_full_rate)
        yield _Fault("older instruction", works[0].op.origin, description, advice, mended)


# ---- Registers, occupancy and waves ----


def _spill(survey: Survey, definition: Origin) -> Iterator[_Fault]:
    def without_spills(work: Work) -> Work:
        return attrs.evolve(work, mix={kind: count for kind, count in work.mix.items() if kind != "spill"})

    if survey.spills:
        origin = survey.peak.tiles[0].origin if survey.peak.tiles else definition
        description = spelt_spill(survey.peak, survey.registers, survey.spills)
        mended = attrs.evolve(survey, body=map_work(survey.body, without_spills))
        yield _Fault("spill", origin, description, SPILL_ADVICE, mended)


def _largest_buffer(survey: Survey) -> tuple[LdsBuffer, Origin] | None:
    """With the line that first uses it."""
    uses = [(x, op.origin) for op in walk(survey.launch.body) for x in operands(op) if isinstance(x, LdsBuffer)]
    return max(uses, key=lambda use: use[0].nbytes, default=None)


def _small_grid(survey: Survey, definition: Origin) -> Iterator[_Fault]:
    if survey.blocks >= survey.room:
        return
    description = f"the grid has {survey.blocks:,} blocks, and the card has room for {survey.room:,}."
    advice = "Divide the work among more blocks, by smaller tiles or by splitting a loop."
    filled = attrs.evolve(survey.occupancy, blocks=survey.room // survey.target.compute_units)
    seconds = time_launch(attrs.evolve(survey, occupancy=filled)).even_seconds
    yield _Fault("low occupancy", definition, description, advice, seconds)


def _low_occupancy(survey: Survey, timing: Timing, definition: Origin) -> Iterator[_Fault]:
    """Mended, a block takes half as much of what limits it."""
    occupancy, launch, target, origin = survey.occupancy, survey.launch, survey.target, definition
    if survey.blocks <= survey.room or occupancy.limit == "warps":
        return
    if occupancy.limit == "lds":
        reason = f"Each block takes {launch.lds_bytes:,} bytes of LDS."
        if largest := _largest_buffer(survey):
            buffer, origin = largest
            reason += f" The largest buffer is {buffer.name}, with {buffer.nbytes:,}."
        advice = "Use smaller buffers or fewer stages, or give each block more warps."
        halved = attrs.evolve(launch, lds_bytes=launch.lds_bytes // 2)
        roomy = occupancy_of(halved, target, survey.registers, survey.blocks)
    elif occupancy.limit == "registers":
        reason = f"Each thread takes {survey.registers} registers. The largest tiles: {survey.peak.spelt()}."
        origin = survey.peak.tiles[0].origin if survey.peak.tiles else origin
        advice = "Use smaller tiles, or ask for more blocks with blocks_per_cu=."
        roomy = occupancy_of(launch, target, survey.registers // 2, survey.blocks)
    else:
        reason, advice = f"It has no room for more than {occupancy.blocks} blocks.", "Give each block more warps."
        roomy = attrs.evolve(occupancy, blocks=2 * occupancy.blocks)
    held = f"a compute unit holds {occupancy.warps} of {occupancy.most_warps} warps, too few to hide their waits."
    saved = timing.even_seconds - time_launch(attrs.evolve(survey, occupancy=roomy)).even_seconds
    yield _Fault("low occupancy", origin, f"{held} {reason}", advice, timing.seconds - saved)


def _short_last_wave(survey: Survey, timing: Timing, definition: Origin) -> Iterator[_Fault]:
    blocks, room = survey.blocks, survey.room
    if blocks < room:
        return
    if rest := blocks % room:
        description = f"the card runs {room:,} of the {blocks:,} blocks at once, which leaves {rest:,} for the end."
    else:
        description = f"the longest block has {survey.skew:.2f} times the work of the mean one, and runs on alone."
    advice = f"Choose a tile whose count is at or just below a multiple of {room:,}, or a much smaller tile."
    yield _Fault("short last wave", definition, description, advice, timing.even_seconds)


def _findings(faults: Iterable[_Fault], timing: Timing) -> Iterator[Finding]:
    for number, (cause, origin, description, advice, mended) in enumerate(faults):
        if isinstance(mended, Survey):
            mended = time_launch(mended).seconds if number < _MOST_TIMED else timing.seconds
        if origin.is_built_in and advice != _ALIGN:
            advice = "This line is pytile's own. pt.tune tries other tiles, and the spec's fields set them."
        yield Finding(cause, str(origin), max(0, timing.seconds - mended), description, advice)


def find_faults(survey: Survey, timing: Timing, definition: Origin) -> list[Finding]:
    """The costliest first. `definition` is the line that decides the grid."""
    if not survey.blocks:
        return []
    found: list[Finding] = []
    for faults in (_narrow_accesses(survey), _bank_conflicts(survey), _spill(survey, definition)):
        found += _findings(faults, timing)
    for faults in (
        _scattered_accesses(survey),
        _unhidden_loads(survey, timing),
        _older_instructions(survey),
        _small_grid(survey, definition),
        _low_occupancy(survey, timing, definition),
        _short_last_wave(survey, timing, definition),
    ):
        found += [each for each in _findings(faults, timing) if each.seconds > _NOTICEABLE * timing.seconds]
    return sorted(found, key=lambda finding: -finding.seconds)
