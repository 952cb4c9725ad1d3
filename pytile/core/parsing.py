"""Python 3.11's `ast.parse` can fail if two threads are in it. Mako calls it too."""

import os
import threading

PARSING = threading.Lock()
if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(before=PARSING.acquire, after_in_parent=PARSING.release, after_in_child=PARSING.release)
