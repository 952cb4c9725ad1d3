"""A trace's result. The simulator and the runtime evaluate the same one."""

import attrs

from pytile.core.index import Index, Var
from pytile.ir.ops import Op
from pytile.ir.values import Scalar, Tensor, TensorMap
from pytile.targets import Target

Parameter = Tensor | TensorMap | Scalar | Var


@attrs.frozen(eq=False)
class Launch:
    name: str
    grid: tuple[Index, Index, Index]  # host expressions
    block_ids: tuple[Var, ...]
    warps: int
    cluster: int  # blocks, along `cluster_axis`
    blocks_per_cu: int
    lds_bytes: int
    body: tuple[Op, ...]
    auxiliary: bool = False  # it only prepares for, or finishes, another launch's work
    parameters: tuple[Parameter, ...] = ()
    # Launches run in order. To hide the gap, one may be started early, and then waits for the last before all else.
    starts_early: bool = False
    lets_next_start: bool = False
    # One that needs nothing of the last may run beside it. It waits at its end instead, so that they end in order.
    overlaps: bool = False
    cluster_axis: int = 0

    @property
    def cluster_shape(self) -> tuple[int, ...]:
        return tuple(self.cluster if axis == self.cluster_axis else 1 for axis in range(3))


@attrs.frozen(eq=False)
class Workspace:
    tensor: Tensor
    elements: Index


@attrs.frozen(eq=False)
class Limit:
    """A host expression that may not pass `most`; `reason` has a {} for its value."""

    value: Index
    most: int
    reason: str

    @staticmethod
    def of_excess(excess: Index, reason: str) -> "Limit":
        """Refuses a call where `excess` is positive. Braces in `reason` stay text."""
        return Limit(excess, 0, reason.replace("{", "{{").replace("}", "}}"))


@attrs.frozen(eq=False)
class Program:
    target: Target
    host_variables: frozenset[Var]  # sizes and strides
    workspaces: tuple[Workspace, ...]
    launches: tuple[Launch, ...]
    limits: tuple[Limit, ...]
    read_late: frozenset[tuple[str, str]]  # an input that is read after an output is written

    @property
    def main(self) -> Launch:
        return next(launch for launch in self.launches if not launch.auxiliary)
