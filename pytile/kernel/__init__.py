"""Specs and plans: from a call's arguments to a traced program, and on to the simulator or the GPU."""
