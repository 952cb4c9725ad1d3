"""The value after each epilogue op, kept as the threads held it, and put together only when it is asked for."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from pytile.core.dtypes import arithmetic_type, convert, is_float
from pytile.core.errors import SpecError
from pytile.sim.memory import GlobalMemory
from pytile.sim.tally import Pattern

MOST_BYTES = 96 << 20


class Piece(NamedTuple):
    memory: GlobalMemory
    pattern: Pattern
    base: int
    values: np.ndarray


def _assembled(pieces: list[Piece]) -> np.ndarray:
    memory, dtype = pieces[0].memory, arithmetic_type(pieces[0].values.dtype)
    ranked = np.full(memory.count, np.nan if is_float(dtype) else 0, dtype)
    for _, pattern, base, values in pieces:
        ranked[memory.numbers(base + pattern.offsets[pattern.used])] = convert(values[pattern.used], dtype)
    return memory.by_coordinates(ranked)


class Snapshots(Mapping[str, Any]):
    """Arrays of the result's shape, in fp32 or int32, with NaN or 0 where no block ran. For a list, dicts of them."""

    def __init__(self) -> None:
        self._pieces: dict[str, list[Piece]] = {}
        self._bytes = 0
        self._last: np.ndarray | None = None

    def _add(self, label: str, piece: Piece) -> None:
        pieces = self._pieces.setdefault(label, [])
        if self._bytes > MOST_BYTES:
            return
        pieces.append(piece)
        self._bytes += piece.values.nbytes * (piece.values is not self._last)  # an op that changes nothing costs none
        self._last = piece.values
        if self._bytes > MOST_BYTES:
            self._pieces = {label: [] for label in self._pieces}

    def __getitem__(self, label: str) -> Any:
        if label not in self._pieces:
            raise KeyError(f"there is no snapshot {label!r}; the report has {list(self)}")
        if self._bytes > MOST_BYTES:
            raise SpecError(
                f"the snapshots passed {MOST_BYTES >> 20} MiB and were dropped; simulate fewer blocks, with blocks= or "
                "at=."
            )
        by_array: dict[str, list[Piece]] = {}
        for piece in self._pieces[label]:
            by_array.setdefault(piece.memory.name, []).append(piece)
        arrays = {name: _assembled(pieces) for name, pieces in by_array.items()}
        return arrays.get("out", arrays)

    def __contains__(self, label: object) -> bool:
        return label in self._pieces

    def __iter__(self) -> Iterator[str]:
        return iter(self._pieces)

    def __len__(self) -> int:
        return len(self._pieces)

    def __repr__(self) -> str:
        return f"<Snapshots of {', '.join(self)}>"
