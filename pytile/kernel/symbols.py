"""A kind's arguments as a trace sees them, with a variable for each run-time size and stride."""

from collections.abc import Hashable, Mapping, Sequence

import attrs

from pytile.core.dtypes import F32, DTypeLike, element_type
from pytile.core.index import INT32_MAX, Index, Var
from pytile.core.origin import refuse
from pytile.ir.values import Scalar, Tensor
from pytile.kernel.binding import MAX_SIZE, Binding
from pytile.kernel.kind import Kind
from pytile.kernel.names import Part
from pytile.kernel.parts import limits_of, view_of
from pytile.lang.tile import Tile, scalar_tile
from pytile.lang.trace import workspace_view
from pytile.lang.view import TensorView
from pytile.layout.descriptor import make_naive_tensor_descriptor

_IS_MACHINERY = True


@attrs.frozen(eq=False)
class Symbols:
    """A `Binding` as a trace sees it: a `lang.TensorView` for each of its views, and an index for each of its sizes.

    `scalars` and `constants` are the binding's, and `compute_units` is the GPU's count, known at run time.
    """

    views: Mapping[str, TensorView]
    sizes: Mapping[str, Index]
    scalars: Sequence[str]
    constants: Hashable
    compute_units: Index

    def number(self, name: str) -> Tile:
        """Inside a launch: the float32 that the call passes for one of `scalars`."""
        if name not in self.scalars:
            refuse(f"the kernel reads the number {name!r}, but the binding's scalars are {list(self.scalars)}; add it.")
        return scalar_tile(Scalar(name, F32))

    @staticmethod
    def workspace_stand_in(name: str, dtype: DTypeLike, lengths: Sequence[Index]) -> TensorView:
        """What `program.workspace` will give, with no memory, for asking another operator to choose its fields."""
        return workspace_view(f"workspace {name}", element_type(dtype), lengths)


class HostVariables:
    """The variables that the host sets for each call of a kind."""

    def __init__(self, kind: Kind) -> None:
        self.kind = kind
        self.compute_units = Var("compute_units", 1, 1 << 16)
        self.sizes = {
            name: Var(name, -MAX_SIZE if name in kind.signed else 0, MAX_SIZE, multiple)
            for name, multiple in kind.multiples
        }
        self.tensors: dict[str, Tensor] = {}
        self.strides: dict[str, list[Index]] = {}
        self.stored: dict[str, TensorView] = {}  # of the arrays in memory, where the symbols have their wrappers
        for view in kind.views:
            name = view.name
            most = 2**62 if view.wide else INT32_MAX
            least = -most if view.reversed else 1
            self.strides[name] = [
                Var(f"{name}_stride{axis}", least, most, stride.multiple) if stride.fixed is None else stride.fixed
                for axis, stride in enumerate(view.strides)
            ]
            self.tensors[name] = Tensor(name, view.dtype, view.role, view.alignment, view.wide, view.reversed)
            descriptor = make_naive_tensor_descriptor(self._lengths(view.axes), self.strides[name])
            self.stored[name] = TensorView(self.tensors[name], descriptor)
        wrapped = {each.name: view_of(each, self._lengths(each.axes), self.stored) for each in kind.wrapped}
        self.limits = [limit for each in kind.wrapped for limit in limits_of(each, wrapped[each.name], self.stored)]
        # The arrays of a `Paged` keep their own names, since the operator has bound them itself.
        names = dict.fromkeys(
            name.wrapper_name if isinstance(name, Part) and name.wrapper_name in wrapped else name
            for name in self.stored
        )
        views = {name: wrapped.get(name) or self.stored[name] for name in names}
        self.symbols = Symbols(views, self.sizes, kind.scalars, kind.constants.value, self.compute_units)
        strides = [stride for own in self.strides.values() for stride in own if isinstance(stride, Var)]
        self.in_order = (*self.sizes.values(), *strides, self.compute_units)

    def _lengths(self, axes: Sequence[str | int]) -> list[Index]:
        return [self.sizes[axis] if isinstance(axis, str) else axis for axis in axes]

    def values(self, binding: Binding, compute_units: int) -> dict[Var, int]:
        """For one call, in order."""
        values = {variable: binding.sizes[name] for name, variable in self.sizes.items()}
        for view in self.kind.views:
            for variable, wanted, stride in zip(
                self.strides[view.name], view.strides, binding.views[view.name].strides
            ):
                if isinstance(variable, Var):
                    values[variable] = wanted.example if stride is None else stride
        return values | {self.compute_units: compute_units}
