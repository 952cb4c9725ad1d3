"""Random distributions, and random operations across their tiles, each beside its meaning in NumPy."""

import functools
import itertools
import math
import random

import numpy as np

from pytile import lang

_MOST_ELEMENTS = 1024  # so that the exchanges of a case fit in LDS


def _factors(rng, number):
    """A random way to write it as a product."""
    while number > 1:
        factor = rng.choice([factor for factor in range(2, number + 1) if number % factor == 0][:3])
        number //= factor
        yield factor


def encoding(rng, warps, lanes):
    """The arguments of `make_tile_distribution`. Any factor may lie on any axis, in any order, or replicate."""
    rank = rng.randint(1, 3)
    slots = rng.choice([1, 2, 3, 4, 6, 8, 12])
    factors = [(owner, size) for owner, count in enumerate((warps, lanes, slots)) for size in _factors(rng, count)]
    rng.shuffle(factors)
    majors, owners = [[] for _ in range(rank + 1)], [[], [], []]
    for owner, size in factors:
        major = 0 if owner < 2 and rng.random() < 0.3 else rng.randint(1, rank)
        owners[owner].append((major, len(majors[major])))
        majors[major].append(size)
    for names in owners:
        rng.shuffle(names)
    return majors[1:], owners[:2], owners[2], majors[0]


def then(first, second):
    """Composes the maps `x -> a x + b`, which do not commute. Integers wrap, so it is exact."""
    return first[0] * second[0], first[1] * second[0] + second[1]


def _recurrence(x, axis):
    steps = zip(*(np.split(part, x.shape[axis], axis) for part in (2 * x + 1, x)))
    return np.concatenate([offset for _, offset in itertools.accumulate(steps, then)], axis)


def _read(table, *indices):
    inside = functools.reduce(np.logical_and, [(at >= 0) & (at < n) for at, n in zip(indices, table.shape)])
    return np.where(inside, table[tuple(at % n for at, n in zip(indices, table.shape))], 0)


def operation(rng, shape):
    """Its name, and functions of the values and a table: one in `lang`, and one in NumPy."""
    axis = rng.randrange(-len(shape), len(shape))
    length, size = shape[axis], math.prod(shape)
    op, keep = rng.choice(["sum", "max", "min"]), rng.random() < 0.5
    ufunc = {"sum": np.add, "max": np.maximum, "min": np.minimum}[op]
    position, along = rng.choice(["argmax", "argmin"]), rng.choice([axis, axis, None])
    divisors = [count for count in range(1, min(length, 8) + 1) if length % count == 0]
    parts = rng.choice([*divisors, sorted(rng.sample(range(1, length), min(2, length - 1)))])
    factors = list(_factors(rng, size)) or [1]
    rng.shuffle(factors)
    cut = rng.randint(0, len(factors))
    lengths = (math.prod(factors[:cut]), *factors[cut : cut + 1], -1)
    scale, shift = rng.randint(-2, 2), rng.randint(-3, 9)
    choices = {
        "scan": (lambda x, _: lang.scan(x, op, axis), lambda x, _: ufunc.accumulate(x, axis, x.dtype)),
        "scan by a function": (
            lambda x, _: lang.scan((2 * x + 1, x), then, axis)[1],
            lambda x, _: _recurrence(x, axis),
        ),
        "reduce": (
            lambda x, _: lang.reduce(x, op, along, keep),
            lambda x, _: ufunc.reduce(x, along, x.dtype, keepdims=keep),
        ),
        "reduce by a function": (
            lambda x, _: lang.reduce((2 * x + 1, x), then, axis, keepdims=True)[1],
            lambda x, _: _recurrence(x, axis).take([-1], axis),
        ),
        position: (
            lambda x, _: getattr(lang, position)(x, along, keep),
            lambda x, _: getattr(np, position)(x, along, keepdims=keep),
        ),
        "split and join": (
            lambda x, _: lang.join(lang.split(x, parts, axis)[::-1], axis),
            lambda x, _: np.concatenate(np.split(x, parts, axis)[::-1], axis),
        ),
        "reshape": (lambda x, _: lang.reshape(x, lengths), lambda x, _: x.reshape(lengths)),
        "index": (
            lambda x, table: table[x, lang.tile_coordinates(x)[axis] * scale + shift],
            lambda x, table: _read(table, x, np.indices(x.shape)[axis] * scale + shift),
        ),
        "index by tiles in other threads": (
            lambda x, table: (
                table[x, lang.tile_coordinates(lang.make_tile(shape[-1:]))[0] * scale + shift]
                + table[lang.tile_coordinates(x)[0], lang.tile_coordinates(lang.make_tile(shape[-1:]))[0] // 2]
            ),
            lambda x, table: (
                _read(table, x, np.arange(shape[-1]) * scale + shift)
                + _read(table, np.indices(x.shape)[0], np.arange(shape[-1]) // 2)
            ),
        ),
        "fetch_update": (_swapped_with_coordinates, lambda x, _: x + np.indices(x.shape)[-1].astype(x.dtype)),
    }
    name = rng.choice(list(choices))
    return f"{name} on {shape}", *choices[name]


def _swapped_with_coordinates(x, table):
    """Every copy of an element has to get what the first update left, or a later reduction goes wrong."""
    cells, coordinates = lang.allocate_lds(x.shape, x.dtype), lang.tile_coordinates(x)
    lang.store_tile(lang.make_tile_window(cells, x.shape), x)
    lang.block_sync_lds()
    lang.fetch_update(cells, coordinates[-1], *coordinates)
    return lang.fetch_update(cells, 5, *coordinates)


def case(seed, lanes):
    """The warps, an encoding, the values, a table, and two operations of which the second takes the first's result."""
    rng = random.Random(seed)
    warps = rng.choice([1, 2, 3, 4, 6])
    while math.prod(map(math.prod, (layout := encoding(rng, warps, lanes))[0])) > _MOST_ELEMENTS:
        pass
    dtype = rng.choice(["int32", "int32", "uint32", "int64"])
    numbers = np.random.default_rng(seed)
    x = numbers.integers(-3, 12, [math.prod(sizes) for sizes in layout[0]]).astype(dtype)
    table = numbers.integers(1, 99, (9, 16)).astype(dtype)
    operations, expected = [], x
    while len(operations) < 2 and expected.ndim:
        name, traced, meaning = operation(rng, expected.shape)
        operations.append((name, traced))
        expected = np.asarray(meaning(expected, table))
        if name.startswith("arg"):
            expected = expected.astype("int32")
        if name.startswith("index"):
            expected = expected.astype(dtype)
    return warps, layout, x, table, operations, expected
