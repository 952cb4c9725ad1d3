"""What a user can ask of the simulator."""

from typing import Any, NamedTuple

import attrs

from pytile.core.checks import at_least, plain
from pytile.core.errors import SpecError


@attrs.frozen(kw_only=True)
class SimulationOptions:
    """For `simulate(..., options=)`. With few `compute_units`, a persistent block takes several small tiles."""

    compute_units: int | None = attrs.field(default=None, converter=plain, validator=at_least(1))


class Request(NamedTuple):
    blocks: Any
    at: Any
    options: SimulationOptions

    @staticmethod
    def of(blocks: Any, at: Any, options: Any) -> "Request":
        if not isinstance(options, SimulationOptions | None):
            raise SpecError(f"options={options!r}, but it must be a pytile.SimulationOptions(...).")
        return Request(blocks, at, options or SimulationOptions())
