"""What a simulation found out, and how that prints."""

import html
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs


@attrs.frozen
class Traffic:
    """What one source line did to one array or LDS buffer, over all the blocks that ran."""

    line: str
    memory: str
    space: str  # "LDS" or "global"
    writes: bool
    vector_bytes: int | None  # for each lane; None for a bulk copy
    why_no_wider: str
    instructions: int  # counted by the warp
    nbytes: int
    # Bank cycles in LDS, 32-byte sectors in global memory; and the fewest that could serve the same accesses.
    cost: int
    least_cost: int


@attrs.frozen
class Sighting:
    """Where the element that `at=` names was held, after the op `label`."""

    label: str
    block: tuple[int, ...]
    warp: int
    lane: int
    register: str
    slot: int
    value: float


@attrs.frozen
class Event:
    """One op of the first block that ran."""

    role: str
    activity: str
    memory: str
    line: str


class _Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()


def _size(nbytes: int) -> str:
    power = min(3, max(0, nbytes.bit_length() - 1) // 10)
    return f"{nbytes / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


@attrs.frozen(eq=False, repr=False, kw_only=True)
class Report:
    """Returned by `simulate`. It prints as tables, in a terminal or a notebook. Counts cover the blocks that ran."""

    name: str
    output: Any
    blocks_run: int
    blocks: int
    lds_bytes: int
    lds_buffers: Mapping[str, int]  # bytes; buffers that are used in turn share LDS
    traffic: Sequence[Traffic]
    matrix_instructions: Mapping[str, int]
    snapshots: Mapping[str, Any]
    sightings: Sequence[Sighting]
    timeline: Sequence[Event]
    _lds_limit: int
    _bank_rules: str

    @property
    def bank_conflicts(self) -> dict[str, int]:
        """The LDS cycles that each source line loses to conflicts. Lines without any are left out."""
        lost: dict[str, int] = {}
        for row in self.traffic:
            if row.space == "LDS" and row.cost > row.least_cost:
                lost[row.line] = lost.get(row.line, 0) + row.cost - row.least_cost
        return lost

    def _traffic_table(self, space: str, title: str, measure: str, notes: Sequence[str]) -> _Table:
        def rating(row: Traffic) -> str:
            if space == "global":
                return f"{row.least_cost / row.cost:.0%}" if row.cost else "-"
            return f"{row.cost / row.least_cost:.3g}-way" if row.cost > row.least_cost else "none"

        found = [row for row in self.traffic if row.space == space]
        rows = [
            (
                row.line,
                f"{'writes' if row.writes else 'reads'} {row.memory}",
                f"{row.vector_bytes} B" if row.vector_bytes else "bulk",
                f"{row.instructions:,}",
                _size(row.nbytes),
                rating(row),
            )
            for row in found
        ]
        narrow = [
            f"{r.line} moves {r.vector_bytes} bytes at a time: {r.why_no_wider}." for r in found if r.why_no_wider
        ]
        return _Table(title, ("line", "access", "vector", "instructions", "moved", measure), rows, [*narrow, *notes])

    def _tables(self) -> Iterator[_Table]:
        moved = [sum(r.nbytes for r in self.traffic if r.space == "global" and r.writes == w) for w in (False, True)]
        yield self._traffic_table(
            "global", f"Global memory: {_size(moved[0])} read, {_size(moved[1])} written", "coalesced", ()
        )
        buffers = ", ".join(f"{name} {_size(nbytes)}" for name, nbytes in self.lds_buffers.items())
        title = f"LDS: {self.lds_bytes} of {self._lds_limit} bytes ({buffers})"
        yield self._traffic_table("LDS", title, "bank conflicts", [self._bank_rules])
        counts = [(name, f"{count:,}") for name, count in self.matrix_instructions.items()]
        yield _Table("Matrix instructions", ("instruction", "count"), counts)
        seen = [
            (s.label, str(s.block), str(s.warp), str(s.lane), f"{s.register}[{s.slot}]", f"{s.value:.8g}")
            for s in self.sightings
        ]
        yield _Table("The element", ("after", "block", "warp", "lane", "register", "value"), seen)

    def _headline(self) -> str:
        return f"No bugs found in {self.blocks_run} of {self.blocks} blocks." + (
            f" Snapshots: {', '.join(self.snapshots)}." * bool(self.snapshots)
        )

    def __repr__(self) -> str:
        lines = [self.name, self._headline()]
        for table in (table for table in self._tables() if table.rows):
            rows = [table.header, *table.rows]
            widths = [max(map(len, column)) for column in zip(*rows)]
            lines += ["", table.title]
            lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
            lines += [f"  {note}" for note in table.notes]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        def tagged(tag: str, *texts: str) -> str:
            return "".join(f'<{tag} style="text-align: left">{html.escape(text)}</{tag}>' for text in texts)

        parts = [tagged("h4", self.name), tagged("p", self._headline())]
        for table in (table for table in self._tables() if table.rows):
            rows = [tagged("th", *table.header), *(tagged("td", *row) for row in table.rows)]
            parts += [tagged("h5", table.title), "<table>", *(f"<tr>{row}</tr>" for row in rows), "</table>"]
            parts.append(tagged("p", *table.notes))
        return "\n".join(parts)
