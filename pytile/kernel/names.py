"""The names of a call's arguments."""

from typing import Self

RESERVED = ("out", "mode", "stream", "workspace", "options", "blocks", "at", "budget", "records")


class ListItem(str):
    """The name of one item of an argument that is a list. It reads, and compares, as "ds[0]" does."""

    list_name: str
    position: int

    def __new__(cls, list_name: str, position: int) -> Self:
        item = super().__new__(cls, f"{list_name}[{position}]")
        item.list_name = list_name
        item.position = position
        return item

    def __reduce__(self) -> tuple[type["ListItem"], tuple[str, int]]:
        return ListItem, (self.list_name, self.position)


class Part(str):
    """The name of one of a wrapper's arrays. It reads, and compares, as "b.scales" does."""

    wrapper_name: str
    part: str

    def __new__(cls, wrapper_name: str, part: str) -> Self:
        name = super().__new__(cls, f"{wrapper_name}.{part}")
        name.wrapper_name = wrapper_name
        name.part = part
        return name

    def __reduce__(self) -> tuple[type["Part"], tuple[str, str]]:
        return Part, (self.wrapper_name, self.part)


def part_name(wrapper_name: str, part: str) -> str:
    return Part(wrapper_name, part) if part else wrapper_name


def argument_of(name: str) -> str:
    """The argument that a name is, or is an item or a part of."""
    if isinstance(name, Part):
        return argument_of(name.wrapper_name)
    return argument_of(name.list_name) if isinstance(name, ListItem) else name


def is_reserved(name: str) -> bool:
    """Whether calls use this keyword themselves, so that no function of a user's may have it as a parameter."""
    return name in RESERVED or name.endswith("_shape") or name.startswith("pt_")
