"""Where elements lie in memory (descriptors) and in registers (distributions). Exported through `pytile.lang`."""
