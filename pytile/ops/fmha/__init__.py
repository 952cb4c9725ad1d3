"""Fused attention, forward and backward. ck_tile calls it fmha."""
