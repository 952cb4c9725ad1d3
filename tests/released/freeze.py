"""Freezes a release: `python -m tests.released.freeze CHECKOUT NAME`, with PyTorch and matplotlib installed.

CHECKOUT is a clean checkout of the release, which may be this one. The new folder NAME, beside this file, is tested
from then on; commit it, and never change it. First add the release's new operators to `NAMERS` in surface.py.
"""

import hashlib
import json
import shutil
import sys
from pathlib import Path


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def freeze(checkout, folder):
    sys.path.insert(0, str(checkout))
    from tests.released import surface  # only here, so that it describes the checkout's pytile

    assert Path(surface.pt.__file__).is_relative_to(checkout), surface.pt.__file__
    shutil.copytree(checkout / "examples", folder / "examples", ignore=shutil.ignore_patterns("__pycache__"))
    parts = {module: surface.names(module) for module in surface.MODULES} | {
        "commands": surface.commands(),
        "reserved": surface.reserved(),
        "examples": {path.name: digest(path) for path in sorted(folder.glob("examples/*"))},
        "records": {path.name: digest(path) for path in sorted(checkout.glob("tests/tuning/records-*.json"))},
    }
    blocks = []
    for name, entries in parts.items():  # an entry to a line, for grep
        lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(entry)}" for key, entry in entries.items())
        blocks.append(f'"{name}": {{\n{lines}\n}}')
    (folder / "surface.json").write_text("{\n" + ",\n".join(blocks) + "\n}\n")


if __name__ == "__main__":
    freeze(Path(sys.argv[1]).resolve(), Path(__file__).with_name(sys.argv[2]))
