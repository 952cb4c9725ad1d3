"""ck_tile's advice to AMD's scheduler: spread a step's memory instructions evenly among its MFMAs."""

from pytile import lang
from pytile.gemm.pipelines.staging import Operands, Product

MFMA, GLOBAL_READ, LDS_READ, LDS_WRITE = 0x008, 0x020, 0x100, 0x200
_SCALAR, _ANYTHING = 0x004, 0x7FF


def _vectors(tiles: list[lang.Tile]) -> int:
    """The 16-byte instructions that move a thread's share of the tiles."""
    return sum(lang.ceil_div(tile.distribution.slots * tile.dtype.itemsize, 16) for tile in tiles if tile.distribution)


def _end_with(groups: list[tuple[int, int]]) -> None:
    lang.schedule_hint("sched_group_barrier", *((mask, count, 0) for mask, count in groups if count > 0))
    lang.schedule_hint("sched_barrier", [0])


def interleave(
    gemm: Product, fetched: list[lang.FetchedTile], fragments: list[lang.Tile], reads_first: bool = False
) -> None:
    """Ends a step that wrote `fetched` to LDS, loaded it anew, multiplied, and read `fragments`."""
    if gemm.instruction_family != "mfma":
        return
    loads, reads = _vectors([tile for each in fetched for tile in each.tiles]), _vectors(fragments)
    # An MFMA of 32 x 32 hides two 16-byte LDS reads, and one of 16 x 16 hides one.
    rate = 2 if gemm.instruction_shape[0] == 32 else 1
    reading = [((LDS_READ, min(rate, reads - done)), (MFMA, 1)) for done in range(0, reads, rate)]
    mfmas_per_load = (gemm.instruction_count - len(reading)) // loads
    loading = [((LDS_WRITE, 1), (MFMA, 1), (GLOBAL_READ, 1), (MFMA, mfmas_per_load - 1))] * loads
    phases = [*reading, *loading] if reads_first else [*loading, *reading]
    _end_with([group for phase in phases for group in phase])


def start_reads_first(gemm: Product) -> None:
    """A compiler that is too old to interleave keeps the reads before the products. RDNA lacks the registers."""
    if gemm.instruction_family == "mfma":
        lang.schedule_hint("sched_barrier", [_ANYTHING])


def keep_order_but_of_products() -> None:
    lang.schedule_hint("sched_barrier", [MFMA | _SCALAR])


def await_reads() -> None:
    """Starts a stretch with one wait for its operands, which were read long before, in place of one for each."""
    lang.schedule_hint("wait_for_lds", [])


def _reading(gemm: Product, reads: int, products: int) -> list[tuple[int, int]]:
    """An MFMA of 32 x 32 hides two LDS reads, and one of 16 x 16 hides one."""
    rate = max(2 if gemm.instruction_shape[0] == 32 else 1, lang.ceil_div(reads, max(1, products)))
    return [group for done in range(0, reads, rate) for group in ((LDS_READ, min(rate, reads - done)), (MFMA, 1))]


def reads_among_products(gemm: Product, operands: Operands) -> None:
    """Ends a stretch that read one slice and multiplied another."""
    _end_with(_reading(gemm, operands.count_reads(gemm), gemm.instruction_count))


def refill_among_products(gemm: Product, operands: Operands) -> None:
    """Ends a stretch that refilled LDS, multiplied a slice, and after a barrier read another."""
    products = gemm.instruction_count
    late = products // 4
    early = products - late
    counts = [(matrix.count_loads(), matrix.count_writes()) for matrix in operands.matrices]
    moves = [kind for loads, writes in counts for kind in [LDS_WRITE] * writes + [GLOBAL_READ] * loads]
    groups = []
    for number, kind in enumerate(moves):
        groups += [(kind, 1), (MFMA, (number + 1) * early // len(moves) - number * early // len(moves))]
    _end_with([*groups, (LDS_READ, operands.count_reads(gemm)), (MFMA, late)])
