"""How much of everything a GPU has, and the usual card of each architecture."""

import attrs

_KIB = 1024
_MIB = 1024 * _KIB
# The compute units that a chiplet may have. Whole cards and their partitions differ only in the number of chiplets.
_CHIPLET_SIZES = {"gfx942": (38, 20), "gfx950": (32,)}  # the MI308X has 20


@attrs.frozen
class Card:
    """One GPU's sizes and rates. The rates are peaks from the vendor's figures, and are not measured."""

    architecture: str
    compute_units: int  # as the driver counts them: on RDNA, in pairs
    lds_bytes: int  # the most that one block may have
    register_file: int  # 32-bit registers of a compute unit
    l2_bytes: int  # of all chiplets together
    clock: float  # cycles a second
    memory_bandwidth: float  # bytes a second
    matrix_rate: float  # operations a second on dense fp16; a multiply-add is two
    chiplets: int = 1  # each has an L2 of its own, and blocks are dealt to them in turn


USUAL_CARDS = {
    card.architecture: card
    for card in (
        Card("gfx90a", 104, 64 * _KIB, 131072, 8 * _MIB, 1.7e9, 1638e9, 181e12),  # MI210
        Card("gfx942", 304, 64 * _KIB, 131072, 32 * _MIB, 2.1e9, 5300e9, 1307e12, chiplets=8),  # MI300X
        Card("gfx950", 256, 160 * _KIB, 131072, 32 * _MIB, 2.4e9, 8000e9, 2517e12, chiplets=8),  # MI355X
        Card("gfx1100", 48, 64 * _KIB, 196608, 6 * _MIB, 2.5e9, 960e9, 123e12),  # RX 7900 XTX
        Card("gfx1101", 30, 64 * _KIB, 196608, 4 * _MIB, 2.43e9, 624e9, 75e12),  # RX 7800 XT
        Card("gfx1102", 16, 64 * _KIB, 131072, 2 * _MIB, 2.655e9, 288e9, 43e12),  # RX 7600
        Card("gfx1151", 20, 64 * _KIB, 196608, 2 * _MIB, 2.9e9, 256e9, 59e12),  # Radeon 8060S
        Card("gfx1200", 16, 64 * _KIB, 196608, 4 * _MIB, 3.13e9, 320e9, 103e12),  # RX 9060 XT
        Card("gfx1201", 32, 64 * _KIB, 196608, 8 * _MIB, 2.97e9, 640e9, 195e12),  # RX 9070 XT
        Card("sm_80", 108, 163 * _KIB, 65536, 40 * _MIB, 1.41e9, 2039e9, 312e12),  # A100 SXM, 80 GB
        Card("sm_86", 84, 99 * _KIB, 65536, 6 * _MIB, 1.74e9, 696e9, 150e12),  # A40
        Card("sm_89", 142, 99 * _KIB, 65536, 96 * _MIB, 2.52e9, 864e9, 362e12),  # L40S
        Card("sm_90", 132, 227 * _KIB, 65536, 50 * _MIB, 1.98e9, 3350e9, 989e12),  # H100 SXM
        Card("sm_100", 148, 227 * _KIB, 65536, 126 * _MIB, 1.965e9, 7700e9, 2250e12),  # B200
        Card("sm_103", 148, 227 * _KIB, 65536, 126 * _MIB, 2.032e9, 7700e9, 2250e12),  # B300
        Card("sm_120", 170, 99 * _KIB, 65536, 96 * _MIB, 2.407e9, 1792e9, 209e12),  # RTX 5090
        Card("sm_121", 48, 99 * _KIB, 65536, 24 * _MIB, 2.42e9, 273e9, 125e12),  # GB10
    )
}
# AMD's cards by their own names. The MI250X is two devices, and this is one of them.
NAMED_CARDS = {
    "MI210": USUAL_CARDS["gfx90a"],
    "MI250X": attrs.evolve(USUAL_CARDS["gfx90a"], compute_units=110, matrix_rate=191.5e12),
    "MI300A": attrs.evolve(
        USUAL_CARDS["gfx942"], compute_units=228, chiplets=6, l2_bytes=24 * _MIB, matrix_rate=981e12
    ),
    "MI300X": USUAL_CARDS["gfx942"],
    "MI325X": attrs.evolve(USUAL_CARDS["gfx942"], memory_bandwidth=6000e9),
    "MI355X": USUAL_CARDS["gfx950"],
}
_LEAST_MEMORY_OF_AN_MI325X = 224 * 1024 * _MIB  # it has 256 GiB, and the MI300X, which is otherwise alike, has 192


def nearest_card(architecture: str, compute_units: int, memory_bytes: int) -> Card:
    """The named card that a whole device is, or else the usual one of its architecture."""
    usual = USUAL_CARDS[architecture]
    if architecture == "gfx942" and compute_units == usual.compute_units:
        return NAMED_CARDS["MI325X" if memory_bytes >= _LEAST_MEMORY_OF_AN_MI325X else "MI300X"]
    same_size = (card for card in NAMED_CARDS.values() if card.compute_units == compute_units)
    return next((card for card in same_size if card.architecture == architecture), usual)


def _chiplets(architecture: str, compute_units: int) -> int:
    """1 where the count fits no known chiplet: that only orders the tiles less well."""
    for size in _CHIPLET_SIZES.get(architecture, ()):
        if compute_units % size == 0:
            return compute_units // size
    return 1


def card_like(usual: Card, architecture: str, compute_units: int, lds_bytes: int) -> Card:
    """The card of a device that reports these three. Its rates are estimated from the usual card's, by proportion."""
    share = compute_units / usual.compute_units
    chiplets = _chiplets(architecture, compute_units)
    return attrs.evolve(
        usual,
        architecture=architecture,
        compute_units=compute_units,
        lds_bytes=min(lds_bytes, usual.lds_bytes),  # the compiler allows no more
        chiplets=chiplets,
        l2_bytes=usual.l2_bytes // usual.chiplets * chiplets,
        memory_bandwidth=usual.memory_bandwidth * share,
        matrix_rate=usual.matrix_rate * share,
    )
