"""Array adapters, compilers, the disk cache and GPU drivers. Vendor packages are imported on first use."""
