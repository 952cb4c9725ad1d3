"""ck_tile's advice to AMD's scheduler: spread a step's memory instructions evenly among its MFMAs."""

from pytile import lang
from pytile.gemm.pipelines.staging import Product

MFMA, GLOBAL_READ, LDS_READ, LDS_WRITE = 0x008, 0x020, 0x100, 0x200


def _vectors(tiles: list[lang.Tile]) -> int:
    """The 16-byte instructions that move a thread's share of the tiles."""
    return sum(lang.ceil_div(tile.distribution.slots * tile.dtype.itemsize, 16) for tile in tiles if tile.distribution)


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
    groups = [group for phase in phases for group in phase]
    lang.schedule_hint("sched_group_barrier", *((mask, count, 0) for mask, count in groups if count > 0))
    lang.schedule_hint("sched_barrier", [0])
