"""Executes the IR in NumPy, and checks it."""
