"""Main loops. Each is its own schedule of copies, barriers and matrix instructions, written in `lang`."""
