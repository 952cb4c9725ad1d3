"""What each op does. Importing the modules fills `EXECUTORS`."""

from pytile.sim.execute import bulk, control, matrix, memory, registers, sync

__all__ = ["bulk", "control", "matrix", "memory", "registers", "sync"]
