"""The text that kernels are made from: Mako defs, and each vendor's helpers."""

import functools
import re
from importlib import resources
from typing import Any

from pytile.core.parsing import PARSING
from pytile.targets import Target

_DEFINITION = re.compile(
    r"^(?:template <.*?> )?(?:PT_DEVICE [^(]* |struct (?:alignas\(\w+\) )?|using |#define )(pt_\w+)", re.M
)
_MAKO_FILES = ("ops.mako", "instructions.mako", "export.mako")
_USE = re.compile(r"\bpt_\w+")


def _read(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text("utf-8")


@functools.cache
def _template(name: str) -> Any:
    from mako.template import Template  # slow to import, and a warm plan never needs it

    # Mako is slow to parse too, so each def is compiled when first used.
    found = re.search(rf'<%def name="{name}\(.*?</%def>', "".join(map(_read, _MAKO_FILES)), re.S)
    assert found, name
    with PARSING:
        return Template(found[0], strict_undefined=True).get_def(name)


def fill(template: str, /, **values: Any) -> str:
    return str(_template(template).render(**values)).strip("\n")


@functools.cache
def _helpers(vendor: str) -> list[tuple[frozenset[str], frozenset[str], str]]:
    """Each paragraph of the vendor's prelude, with the names that it defines and uses."""
    first, rest = _read(f"{vendor}.hip").split("\n\n// Shared helpers go here.\n\n")
    paragraphs = "\n\n".join([first, _read("shared.hip").strip(), rest.strip()]).split("\n\n")
    return [(frozenset(_DEFINITION.findall(text)), frozenset(_USE.findall(text)), text) for text in paragraphs]


def prelude(target: Target, code: str) -> str:
    """The helpers that the code needs. A paragraph uses only those above it."""
    needed, kept = set(_USE.findall(code)), []
    for defines, uses, text in reversed(_helpers(target.vendor)):
        if not defines or defines & needed:
            needed |= uses
            kept.append(text)
    flags = "0x00020000" if target.warp_size == 64 else "0x31004000"
    return "\n\n".join(reversed(kept)).replace("PT_BUFFER_FLAGS", flags)
