"""Checks what a compiler made of an AMD kernel, since compilers have been seen to get it wrong."""

from collections.abc import Mapping

from pytile.ir.outline import Outline
from pytile.runtime.inspection.assembly import read_functions
from pytile.runtime.inspection.barriers import misplaced_accesses
from pytile.runtime.inspection.hazards import overwritten_stores, unfinished_accesses
from pytile.targets import Target


def find_faults(assembly: str, source: str, target: Target, outlines: Mapping[str, Outline]) -> list[str]:
    """One sentence for each fault. `outlines` goes by kernel name; a kernel with none is checked for hazards alone."""
    functions = read_functions(assembly)
    faults = [f"The assembly lacks the kernel {name}." for name in outlines if name not in functions]
    comments = {number: line.rpartition("// ")[2] for number, line in enumerate(source.split("\n"), 1)}
    for name, function in functions.items():
        found = list(overwritten_stores(function, target))
        if name in outlines:
            by_label = {landmark.label: landmark for landmark in outlines[name].landmarks}
            by_line = {number: by_label[comment] for number, comment in comments.items() if comment in by_label}
            found += misplaced_accesses(function, outlines[name], by_line)
            found += unfinished_accesses(function, by_line)
        faults += [f"In {name}, {fault}." for fault in found]
    return list(dict.fromkeys(faults))
