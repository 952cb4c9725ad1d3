"""Dtypes, errors and index expressions. Private: the public names are exported by `pytile`."""
