"""Ops as C++ statements. Each module registers those of one family with `statements_of`."""

from pytile.codegen.statements import atomics, control, matrix, memory, registers, sync  # noqa: F401
from pytile.codegen.statements.printer import Printer, statements_of

__all__ = ["Printer", "statements_of"]
