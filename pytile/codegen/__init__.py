"""Prints a program as header-free HIP, which NVRTC takes too. Private."""

from pytile.codegen.kernel import render

__all__ = ["render"]
