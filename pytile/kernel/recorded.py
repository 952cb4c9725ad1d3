"""Binds a call once more, on stand-ins for its sizes, to learn which other calls would be bound alike."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple, cast

import attrs

from pytile.kernel.arguments import Described, described_in
from pytile.kernel.binding import MAX_SIZE, Binding
from pytile.kernel.call import Call
from pytile.kernel.checks import check_sizes
from pytile.kernel.names import ListItem, Part, part_name
from pytile.kernel.operator import OperatorBase, bound_by
from pytile.kernel.passed import EXACT_INTEGERS, PassedArray
from pytile.kernel.reading import USERS_CODE
from pytile.kernel.sizes import Recording, value_of
from pytile.kernel.wrappers import Wrapped
from pytile.runtime.arrays import WIDEST_ALIGNMENT, ArrayLayout


class RecordedArray(NamedTuple):
    """The properties name the variables that hold its parts."""

    variable: str
    passed: PassedArray
    layout: ArrayLayout  # of stand-ins

    @property
    def address(self) -> str:
        return f"{self.variable}_address"

    @property
    def lengths(self) -> list[str]:
        return [f"{self.variable}_length{axis}" for axis in range(len(self.layout.shape))]

    @property
    def strides(self) -> list[str]:
        return [f"{self.variable}_stride{axis}" for axis in range(len(self.layout.shape))]


class RecordedArguments:
    """A variable for each part of a call's arguments, and the arguments in terms of those variables."""

    def __init__(self, call: Call, workspace: PassedArray | None, keeps_sizes: bool) -> None:
        """With `keeps_sizes`, all sizes are constants."""
        self.recording = Recording()
        self.variables: dict[str, str] = {}  # by the name of each argument, and of each item of a list
        self.wrappers: dict[str, str] = {}  # the variables of wrappers, whose names one of their arrays may have
        self.arrays: dict[str, RecordedArray] = {}
        self._keeps_sizes = keeps_sizes
        self._exact_names = call.kernel.spec.exact_names
        self._passed = call.passed.arrays | ({"workspace": workspace} if workspace else {})
        originals = described_in(call.passed.arguments)
        described = {name: self._take(name, original) for name, original in originals.items()}
        self.arguments = attrs.evolve(call.passed.arguments, described=described)
        if workspace:
            self._take("workspace", workspace.layout)

    def variable_of(self, name: str) -> str:
        """Of an argument or an item, as it was passed."""
        return self.wrappers.get(name) or self.variables[name]

    def _take_wrapper(self, name: str, wrapped: Wrapped) -> Wrapped:
        variable = self.wrappers[name] = f"wrapper{len(self.wrappers)}"
        self.variables[Part(name, USERS_CODE)] = f"{variable}.form.users_code"
        layouts = {part: self._take(part_name(name, part), layout) for part, layout in wrapped.layouts.items()}
        return Wrapped(wrapped.form, cast("dict[str, ArrayLayout]", layouts))

    def _take(self, name: str, described: Described) -> Described:
        if isinstance(described, Wrapped):
            return self._take_wrapper(name, described)
        variable = self.variables[name] = f"argument{len(self.variables)}"
        if isinstance(described, list):
            return [self._take(ListItem(name, position), item) for position, item in enumerate(described)]
        if isinstance(described, ArrayLayout):
            return self._take_array(name, variable)
        if not isinstance(described, int):
            return described
        if self._keeps_sizes:
            return self.recording.constant(variable, described)
        if name in self._exact_names:
            self.recording.note(f"{EXACT_INTEGERS.start} <= {variable} < {EXACT_INTEGERS.stop}")
        else:
            self.recording.note(f"abs({variable}) <= {MAX_SIZE}")
        return self.recording.integer(variable, described)

    def _take_array(self, name: str, variable: str) -> ArrayLayout:
        passed = self._passed[name]
        array = RecordedArray(variable, passed, passed.layout)
        stand_in = self.recording.constant if self._keeps_sizes else self.recording.length
        layout = passed.layout._replace(
            shape=tuple(map(stand_in, array.lengths, passed.layout.shape)),
            strides=tuple(map(stand_in, array.strides, passed.layout.strides)),
        )
        self.arrays[name] = array._replace(layout=layout)
        if not passed.layout.is_empty:
            self.recording.note(array.address)  # which is not 0
        # The address's lowest set bit is its alignment.
        modulus = min(WIDEST_ALIGNMENT, 2 * layout.alignment)
        self.recording.note(f"{array.address} % {modulus} == {passed.location.address % modulus}")
        return layout


def record(
    operator: OperatorBase, call: Call, workspace: PassedArray | None, is_served: Callable[[Binding], bool]
) -> tuple[RecordedArguments, Binding]:
    """The recording's conditions make a call pass the checks of `bind` and `is_served`, and give it this binding."""
    # The call has been bound, so an error here can only be that of Python which needs real ints.
    with contextlib.suppress(Exception):
        recorded = RecordedArguments(call, workspace, keeps_sizes=False)
        binding = bound_by(operator, recorded.arguments)
        check_sizes(binding, {name: array.layout for name, array in recorded.arrays.items()})
        if _outline(binding) == _outline(call.binding) and is_served(binding):
            return recorded, binding
    return RecordedArguments(call, workspace, keeps_sizes=True), call.binding


def _outline(binding: Binding) -> object:
    """The values in a binding, but for what its kind holds."""

    def values(sizes: tuple[int | None, ...]) -> list[int | None]:
        return [None if size is None else value_of(size) for size in sizes]

    layouts = [*(view.layout for view in binding.views.values()), *binding.results.values()]
    return (
        {name: value_of(size) for name, size in binding.sizes.items()},
        {name: values(view.strides) for name, view in binding.views.items()},
        [(values(layout.shape), values(layout.strides), layout.dtype) for layout in layouts],
        list(binding.results),
        list(binding.in_place),
        binding.returns_list,
    )
