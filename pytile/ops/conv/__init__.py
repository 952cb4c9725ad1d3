"""Convolution in three directions, as implicit GEMM or directly."""
