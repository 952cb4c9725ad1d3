"""The constants of the cost of Hopper's pipeline. They follow times on an H100."""

import attrs

from pytile.gemm.case import GemmCase
from pytile.gemm.pipelines.warp_specialized_tiles import has_promise


@attrs.frozen(kw_only=True)
class Constants:
    """The defaults make the first release's model. It lacked the terms that they switch off, and never met some."""

    # One step. A row is one of A's or B's tile.
    results_a_cycle: float = 29  # that wgmma adds a step to
    lds_read_cycles: float = 0.73  # for each row
    lds_write_cycles: float = 1.13
    l2_rows_a_cycle: float = 83  # for all blocks together
    straddling_factor: float = 2.5  # on L2's time for rows that start within a cache line
    tma_row_cycles: float = 2.07
    step_overlap: float = 6  # the higher, the better the units overlap
    unhidden_l2_share: float = 0
    unhidden_copy_share: float = 0  # of the copies or of the rest, whichever is shorter
    step_cycles: float = 18
    cluster_step_cycles: float = 30
    odd_width_factor: float = 1  # for a large tile whose N is no multiple of 32
    three_stages_factor: float = 1  # for a tile so large that LDS holds no fourth
    narrow_boxes_factor: float = 1  # where B's boxes are part of a line wide, and rows start within lines
    flat_tile_factor: float = 1  # for a single wave of wide tiles of 64 rows, which all wait for the same lines of B

    # Copies that the first release did not tell from the others, or did not choose.
    im2col_row_cycles: float = 2.2  # at the least
    im2col_bytes_a_cycle: float = 33
    im2col_cluster_factor: float = 1.05  # all the blocks read the same weights, so multicast saves little
    filled_bytes_a_cycle: float = 20  # of a row that TMA ends with zeros, beyond the row's own cycles
    whole_sectors_share: float = 0.4  # of that, where the zeros begin at the end of a sector
    gathered_row_cycles: float = 6.5
    gathered_step_cycles: float = 450
    turned_row_cycles: float = 2  # of LDS

    # A step whose box lies partly outside its matrix is seen to be slow, if many blocks have such a box at once.
    outside_cycles: float = 0  # with 64 rows outside
    outside_power: float = 0.6  # of the rows outside
    outside_crowd: float = 16  # blocks; fewer are slowed in proportion
    outside_cached_share: float = 0.6  # of that, where the other operand stays in L2
    outside_pixel_cycles: float = 0  # for each row of an im2col box past the last pixel, even in a single block

    # The epilogue: a warp's cycles for each result.
    fused_cycles: float = 1.6
    gate_cycles: float = 0.6  # for each sum, where the epilogue is a gate that reads no matrix
    narrow_gate_factor: float = 3  # where its results are stored in boxes of under 32 columns
    bulk_store_cycles: float = 0.18
    plain_store_cycles: float = 0.6
    narrow_panel_cycles: float = 0  # for each further store that a panel needs, where N is no multiple of its width
    split_lines_factor: float = 3  # where neighbouring tiles store parts of one cache line

    # Waves.
    idle_units_share: float = 0  # of the last wave's idle time that is won back, as the busy units run faster
    one_group_factor: float = 1  # with 4 consumer warps and 128 rows or more
    three_groups_factor: float = 1.04  # with 12 consumer warps
    last_epilogue_share: float = 0.62  # of a pingpong's, which nothing hides
    thin_team_factor: float = 1.09  # a team with one wgmma for each slice of K leaves gaps
    fused_multicast_factor: float = 0.93  # multicast leaves L2 to the epilogue's inputs
    lone_promotion_factor: float = 1.5  # nothing multiplies while the only team adds
    past_l2_factor: float = 1.05  # without multicast, which there saves memory's power too
    large_group_factor: float = 1.1  # for groups along K that outgrow L2, without both multicast and two teams
    lost_taps_factor: float = 1.15  # a wave's pixels have left L2 before the next tap wants them

    # Memory, and the launch.
    memory_bytes_a_cycle: float = 1770
    memory_overlap: float = 4
    eviction_cycles: float = 0  # to write back all that L2 held, which operands that are not streamed push out
    needless_stream_factor: float = 1  # for streaming an operand that is read again later
    cluster_launch_cycles: float = 1400
    later_launch_cycles: float = 2000  # for each phase of a stride after the first
    split_phase_cycles: float = 4000  # for each phase, where K is split
    search_cycles: float = 60  # for each group
    tile_cycles: float = 0  # to place a tile, and to drain its last wgmma
    split_saved_cycles: float = 0  # of those that gemm/cost.py counts for the second launch, which here starts early


FIRST_RELEASE = Constants()  # fitted to 341 tilings of 59 problems on an H100; those times are lost
# Fitted by benchmarks/cost_model/fit.py, whose README says what was measured, and which of these are set by hand.
REFITTED = Constants(
    results_a_cycle=31.7,
    lds_read_cycles=0.842,
    lds_write_cycles=0.826,
    l2_rows_a_cycle=202,
    straddling_factor=5.5,
    tma_row_cycles=1.71,
    step_overlap=12.7,
    unhidden_l2_share=0.164,
    unhidden_copy_share=0.104,
    step_cycles=37.1,
    cluster_step_cycles=52.2,
    odd_width_factor=1.03,
    three_stages_factor=1.04,
    narrow_boxes_factor=1.07,
    flat_tile_factor=1.02,
    im2col_row_cycles=2.03,
    im2col_bytes_a_cycle=42.8,
    im2col_cluster_factor=0.975,
    filled_bytes_a_cycle=21.9,
    whole_sectors_share=0.469,
    gathered_row_cycles=5.03,
    gathered_step_cycles=373,
    outside_cycles=413,
    outside_power=1.01,
    outside_crowd=14.8,
    outside_cached_share=0.696,
    outside_pixel_cycles=3.83,
    fused_cycles=2.91,
    bulk_store_cycles=0.292,
    plain_store_cycles=1.1,
    narrow_panel_cycles=0.0902,
    split_lines_factor=1.28,
    idle_units_share=0.16,
    one_group_factor=0.967,
    three_groups_factor=0.988,
    last_epilogue_share=0.786,
    fused_multicast_factor=0.951,
    past_l2_factor=1.02,
    lost_taps_factor=1.19,
    memory_bytes_a_cycle=1440,
    memory_overlap=3.22,
    eviction_cycles=7390,
    needless_stream_factor=1.02,
    cluster_launch_cycles=1690,
    later_launch_cycles=2170,
    search_cycles=139,
    tile_cycles=93.3,
    split_saved_cycles=1980,
)


def constants_for(case: GemmCase) -> Constants:
    return FIRST_RELEASE if has_promise(case.traits) else REFITTED
