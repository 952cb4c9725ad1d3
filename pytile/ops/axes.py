"""Joins the axes that every array steps through as if they were one."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

Label = TypeVar("Label")


def runs(labels: Iterable[Label], sizes: Any, arrays: Sequence[Mapping[Label, int | None]]) -> list[list[Label]]:
    """Parts `labels`, slowest first, into runs. Each array gives strides by label, None where any would do."""
    found: list[list[Label]] = []
    for label in (label for label in labels if sizes[label] != 1):
        pairs = [(array.get(found[-1][-1]), array.get(label)) for array in arrays] if found else [(0, 1)]
        if found and all(outer is None or inner is None or outer == inner * sizes[label] for outer, inner in pairs):
            found[-1].append(label)
        else:
            found.append([label])
    return found
