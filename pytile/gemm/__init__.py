"""The parts of a GEMM, and the one kernel that they make. Exported by `pytile`."""
