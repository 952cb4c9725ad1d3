"""The part of `lang` that the random programs use, run at once on NumPy. It shares no code with pytile.

Loops are Python's, and a branch is an `if`. Indices are np.int64, whose comparisons have a logical `~`.
"""

import builtins
import itertools
import operator

import numpy as np


def _promoted(*values):
    is_float = any(np.asarray(getattr(value, "array", value)).dtype.kind == "f" for value in values)
    return [np.asarray(getattr(value, "array", value)).astype("float32" if is_float else "int32") for value in values]


def _converted(value, dtype):
    array = np.asarray(getattr(value, "array", value))
    if np.dtype(dtype).kind == "i":
        limits = np.iinfo(dtype)
        array = np.clip(np.nan_to_num(np.rint(array.astype(float))), limits.min, limits.max)
    return array.astype(dtype)


def _is_bool(value):
    return np.asarray(getattr(value, "array", value)).dtype == bool


class Tile:
    __array_ufunc__ = None

    def __init__(self, array):
        self.array = np.array(array)

    @property
    def dtype(self):
        return self.array.dtype

    @property
    def T(self):
        return self  # every tile has one axis at most, so this view is the tile

    def assign(self, value):
        self.array = np.broadcast_to(_converted(value, self.dtype), self.array.shape).copy()

    def __pos__(self):
        return Tile(self.array)

    def __neg__(self):
        return 0 - self

    def __invert__(self):
        return Tile(~self.array)


def _define(name):
    function = getattr(operator, f"__{name}__")

    def forwards(a, b):
        if name in ("and", "or", "xor") and _is_bool(a) and _is_bool(b):
            return Tile(function(*(getattr(value, "array", value) for value in (a, b))))
        return Tile(function(*_promoted(a, b)))

    def in_place(self, other):
        self.array = forwards(self, other).array
        return self

    setattr(Tile, f"__{name}__", forwards)
    setattr(Tile, f"__r{name}__", lambda a, b: forwards(b, a))
    setattr(Tile, f"__i{name}__", in_place)


for _name in ("add", "sub", "mul", "floordiv", "mod", "and", "or", "xor", "lt", "le", "gt", "ge"):
    _define(_name)


class IndexVariable:
    def __init__(self, value=0):
        self.set(value)

    def get(self):
        return self._value

    def set(self, value):
        self._value = np.int64(value)


class View:
    def __init__(self, array):
        self.array = array

    def __getitem__(self, index):
        at = np.asarray(getattr(index, "array", index))
        inside = (at >= 0) & (at < len(self.array))
        return Tile(np.where(inside, self.array[at % len(self.array)], self.array.dtype.type(0)))


class Window:
    def __init__(self, view, lengths, origin=None):
        self.array, self.length, self.origin = view.array, lengths[0], list(origin or [0] * view.array.ndim)

    def places(self):
        """The row of the array, the columns, and which of them exist."""
        *row, start = self.origin
        columns = start + np.arange(self.length)
        exists = (columns >= 0) & (columns < self.array.shape[-1])
        if row and not 0 <= row[0] < len(self.array):
            return self.array[0], columns, exists & False
        return self.array[tuple(row)], columns, exists


def load_tile(window):
    row, columns, exists = window.places()
    return Tile(np.where(exists, row[columns % len(row)], row.dtype.type(0)))


def store_tile(window, value):
    row, columns, exists = window.places()
    row[columns[exists]] = np.broadcast_to(_converted(value, row.dtype), columns.shape)[exists]


def move_tile_window(window, step):
    window.origin[-1] += step[-1]


def where(condition, a, b):
    if not any(isinstance(value, Tile) for value in (condition, a, b)):
        return np.int64(a if condition else b)
    is_alike = isinstance(a, Tile) and isinstance(b, Tile) and a.dtype == b.dtype
    return Tile(
        np.where(getattr(condition, "array", condition), *([a.array, b.array] if is_alike else _promoted(a, b)))
    )


def _extreme(function):
    def extreme(a, b):
        return Tile(function(*_promoted(a, b))) if Tile in (type(a), type(b)) else np.int64(function(a, b))

    return extreme


def range(*limits):
    return map(np.int64, builtins.range(*limits))


def _holds(condition):
    return bool(getattr(condition, "array", condition))


def while_loop(condition):
    for number in itertools.count():
        if not _holds(condition()):
            return
        yield np.int64(number)


class Exit(BaseException):
    """Ends the kernel."""


def exit_if(condition):
    if _holds(condition):
        raise Exit


def scan(tile, op, axis):
    function = {"sum": operator.add, "max": maximum}.get(op, op)
    (values,) = _promoted(tile)
    return Tile([each.array for each in itertools.accumulate(map(Tile, values), function)])


def reduce(tile, op):
    return Tile(scan(tile, op, 0).array[-1])


def argmax(tile):
    return Tile(np.int32(tile.array.argmax()))


def argmin(tile):
    return Tile(np.int32(tile.array.argmin()))


def split(tile, parts, axis):
    return [Tile(part) for part in np.split(tile.array, parts)]


def join(tiles, axis):
    return Tile(np.concatenate([tile.array for tile in tiles]))


def tile_coordinates(tile):
    return (Tile(np.arange(len(tile.array), dtype="int32")),)


def to_index(tile):
    return np.int64(tile.array)


def fetch_update(view, value, places, op):
    function = {"add": operator.add, "max": max, "min": min, "exchange": lambda old, new: new, "xor": operator.xor}[op]
    old = view[places]
    for at in places.array:
        if 0 <= at < len(view.array):
            view.array[at] = function(view.array[at], value)
    return old


def cast_tile(value, dtype):
    return Tile(_converted(value, dtype))


def make_tile(shape, dtype="float32", fill=0):
    return Tile(np.broadcast_to(_converted(fill, dtype), shape))


def allocate_lds(lengths, dtype):
    return View(np.zeros(lengths, dtype))


def let(name, value):
    return value


def block_sync_lds():
    pass


def warp_id():
    return np.int64(0)


block_id = warp_id
make_tile_window = Window
maximum, minimum = _extreme(np.maximum), _extreme(np.minimum)
