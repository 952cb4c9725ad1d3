"""Shared by the tests that run a broken kernel beside its mended twin."""

import numpy as np

import pytile as pt
from pytile import lang

ROW = 128
X = np.arange(ROW, dtype="float32")[None] + 1
LINE = r"(test_\w+|twins).py:\d+"


def kernel(target, **fields):
    """Its blocks have a thread for each element of a row."""
    warps = 2 if target in ("gfx90a", "gfx942", "gfx950") else 4
    return pt.kernel(**{"grid": 1, "warps": warps, "target": target} | fields)


def row(view, top=0, length=ROW):
    """A window in which thread t has element t."""
    spread = lang.make_raked_distribution((1, length), lang.num_warps(), lang.target().warp_size, 1)
    return lang.make_tile_window(view, (1, length), (top, 0), spread)


def columns(view):
    return lang.tile_coordinates(row(view))[1]


def partner(view, flipped_bits, top=0):
    """Thread t loads element t ^ `flipped_bits`."""
    return lang.gather(view, top, columns(view) ^ flipped_bits)


def exchanged(values, flipped_bits):
    return values[:, np.arange(ROW) ^ flipped_bits]
