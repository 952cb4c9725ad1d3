"""Quantized matrices: their formats, how kernels read them, and how they are made and repacked."""
