"""How an operand's tile is dealt to the threads that copy it."""

import math

from pytile import lang
from pytile.targets import Target

_IS_MACHINERY = True


def contiguous_in_memory(view: lang.TensorView) -> int:
    """Which of the view's last two axes to copy along: the last, unless the other is known to be contiguous."""
    return 0 if lang.contiguous_axis(view) == 0 else 1


def reads_transpose(view: lang.TensorView, target: Target) -> bool:
    """Whether reads from LDS can transpose its elements. If not, each thread does it on the way to LDS."""
    if view.dtype.itemsize == 4:  # CDNA multiplies them so slowly that they can be read one by one
        return target.warp_size == 64
    return target.has("transposed_lds_reads") or (target.has("ldmatrix") and view.dtype.itemsize == 2)


def _raked(lengths: tuple[int, int], along: int, vector: int, pattern: str) -> lang.TileDistribution:
    warps, lanes = lang.num_warps(), lang.target().warp_size
    if along == 1:
        return lang.make_raked_distribution(lengths, warps, lanes, vector, pattern)
    return lang.make_raked_distribution(lengths[::-1], warps, lanes, vector, pattern).transposed()


def copy_distribution(lengths: tuple[int, int], view: lang.TensorView, contiguous_in_lds: int) -> lang.TileDistribution:
    """Lanes run along the axis that is contiguous in memory. A thread that transposes holds neighbouring vectors."""
    contiguous = contiguous_in_memory(view)
    pattern = "block_raked" if contiguous == contiguous_in_lds else "thread_raked"
    return _raked(lengths, contiguous, 16 // view.dtype.itemsize, pattern)


# ---- fp32 that LDS holds column by column ----

_BANKS = 32
_MOST_LANES_ALONG_K = 8  # as a pad must keep the columns aligned to 16 bytes


def _columns(lengths: tuple[int, int], together: int, pad: int) -> lang.TensorDescriptor:
    """`pad` elements follow every `together` columns."""
    rows, depth = lengths
    memory = lang.make_naive_tensor_descriptor((rows, depth // together, together), (1, together * rows + pad, rows))
    transforms = [lang.make_pass_through_transform(rows), lang.make_merge_transform((depth // together, together))]
    return lang.transform_tensor_descriptor(memory, transforms, [(0,), (1, 2)], [(0,), (1,)])


def by_columns(
    lengths: tuple[int, int], view: lang.TensorView, is_direct: bool, columns_of_a_read: int
) -> tuple[lang.TileDistribution, lang.TensorDescriptor]:
    """The copying threads' distribution, and the layout. A warp reads from `columns_of_a_read` at once."""
    rows, depth = lengths
    in_memory = contiguous_in_memory(view)
    vector = lang.vector_bytes(view, 1 + in_memory) // view.dtype.itemsize
    if in_memory == 0:
        return _raked(lengths, 0, vector, "block_raked"), _columns(lengths, 1, _BANKS // columns_of_a_read % _BANKS)

    # Elements are written one by one. The pad gives the lanes that lie along K banks of their own.
    vector = 1 if is_direct else math.gcd(vector, depth)
    if lang.target().vendor == "amd":  # a thread of a small tile may hold less than a vector
        vector = math.gcd(vector, max(1, rows * depth // (lang.num_warps() * lang.target().warp_size)))
    lanes_along_k = math.gcd(_MOST_LANES_ALONG_K, depth // vector)
    layout = _columns(lengths, vector, _BANKS // lanes_along_k)
    warps, lanes_down = lang.num_warps(), lang.target().warp_size // lanes_along_k
    if rows % (warps * lanes_down):
        return _raked(lengths, 1, vector, "block_raked"), layout
    down = [rows // (warps * lanes_down), warps, lanes_down]
    along = [depth // (lanes_along_k * vector), lanes_along_k, vector]
    return lang.make_tile_distribution([down, along], [[(1, 1)], [(1, 2), (2, 1)]], [(1, 0), (2, 0), (2, 2)]), layout
