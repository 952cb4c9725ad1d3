"""wgmma reads tf32 only along K. The producer's spare warps turn a tile that TMA brings across K, where it lies.

Each 32 rows of such a tile are one panel, and take the same bytes of the stage before and after. A warp reads a panel
with a lane for each row, and writes it back with each lane's K contiguous. Neither access has a bank conflict.
"""

from pytile import lang

TURNED_ROWS = 32
_DEEPEST = 32  # a deeper tile has several panels along K, and then its rows move


def must_be_turned(view: lang.TensorView) -> bool:
    return lang.contiguous_axis(view) == 0 and view.dtype.itemsize == 4


def why_not_turned(lengths: tuple[int, int]) -> str | None:
    rows, k = lengths
    if rows % TURNED_ROWS == 0 and _DEEPEST % k == 0:
        return None
    return (
        f"its 32-bit elements have to be transposed, for which its tile's {rows} rows must be a multiple of "
        f"{TURNED_ROWS}, and its K of {k} must divide {_DEEPEST}"
    )


def before_turning(stage: lang.TileWindow) -> lang.TileWindow:
    """The same memory, as TMA fills it."""
    layout = lang.make_panel_lds_descriptor(stage.lengths, stage.dtype.itemsize, contiguous=0)
    return lang.make_tile_window(stage.view.with_descriptor(layout), stage.lengths)


def turn(stage: lang.TileWindow, first: lang.Index, step: int) -> None:
    """A role of one warp turns the panels `first`, `first + step` and so on."""
    rows, k = stage.lengths
    by_rows = lang.make_tile_distribution([[1, TURNED_ROWS], [k]], [[(1, 0)], [(1, 1)]], [(2, 0)])
    for panel in lang.range(first, rows // TURNED_ROWS, step, name="panel"):
        corner, lengths = (panel * TURNED_ROWS, 0), (TURNED_ROWS, k)
        tile = lang.load_tile(before_turning(stage).at(corner, lengths), distribution=by_rows)
        lang.warp_sync()
        lang.store_tile(stage.at(corner, lengths), tile)
