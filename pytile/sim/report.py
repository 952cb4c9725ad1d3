"""What a simulation found out."""

from typing import Any

import attrs


@attrs.frozen(eq=False)
class Report:
    name: str
    output: Any
