"""`pytile selftest`: checks and times every operator on the GPU, and writes a report."""
