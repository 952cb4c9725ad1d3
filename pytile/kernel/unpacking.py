"""Writes the start of an entry, which takes the arguments apart if they have the form of those it was recorded on."""

import os
from collections.abc import Sequence

from pytile.kernel.arguments import NUMBER, Constant, Described, described_in
from pytile.kernel.names import ListItem, part_name
from pytile.kernel.passed import Passed, as_constant, kernel_number
from pytile.kernel.recorded import RecordedArguments
from pytile.kernel.script import Script, tuple_text
from pytile.kernel.wrappers import Wrapped

# The dict behind os.environ, whose own `get` takes a microsecond to miss.
_ENVIRONMENT = os.environ._data  # type: ignore[attr-defined]
_MODE = os.environ.encodekey("PYTILE_MODE")


class Unpacker:
    """It gives each variable of the recording its value. What it writes may raise where the form is another."""

    def __init__(self, script: Script, recorded: RecordedArguments, decline: str, tests_constants: bool) -> None:
        self._script = script
        self._recorded = recorded
        self._decline = decline
        self._tests_constants = tests_constants
        self._conditions: list[str] = []  # on the form
        self._reads: list[str] = []  # which are valid once those hold

    def write(self, passed: Passed, positional: int, has_stream: bool) -> None:
        script, variables = self._script, self._recorded.variables
        names, described = list(passed.values), described_in(passed.arguments)
        mode_is_unset = f"not {script.refer('environment', _ENVIRONMENT)}.get({script.refer('MODE', _MODE)})"
        options = [
            f"len(args) == {positional}",
            f"len(kwargs) == {len(names) - positional}",
            f"({mode_is_unset} if mode is None else mode == 'gpu')",
            "stream is not None" if has_stream else "stream is None",
        ]
        script.require(options if "workspace" in variables else [*options, "workspace is None"], self._decline)
        for position, name in enumerate(names):
            value = f"args[{position}]" if position < positional else f"kwargs[{script.refer('keyword', name)}]"
            if name in described:
                script.add(f"{self._recorded.variable_of(name)} = {value}")
                self._take(name, passed.values[name], described[name])
            else:
                self._conditions.append(f"{value} is None")
        if "workspace" in variables:
            script.add(f"{variables['workspace']} = workspace")
            self._take_array("workspace")
        script.require(self._conditions, self._decline)
        script.add(*self._reads)

    def _take(self, name: str, value: object, described: Described) -> None:
        variable = self._recorded.variable_of(name)
        if isinstance(described, Wrapped):
            self._take_wrapper(name, variable, described)
        elif name in self._recorded.arrays:
            self._take_array(name)
        elif isinstance(described, list):
            assert isinstance(value, Sequence)
            items = [ListItem(name, position) for position in range(len(value))]
            self._script.require([f"isinstance({variable}, (list, tuple))"], self._decline)
            self._script.add(f"{tuple_text(map(self._recorded.variable_of, items))} = {variable}")
            for item in items:
                self._take(item, value[item.position], described[item.position])
        elif isinstance(described, Constant):
            if self._tests_constants:
                self._take_constant(variable, value, described)
        else:
            self._conditions.append(f"{variable}.__class__ is {self._script.refer('kind', value.__class__)}")
            convert = self._script.refer("kernel_number", kernel_number) if described is NUMBER else "int"
            self._reads.append(f"{variable} = {convert}({variable})")

    def _take_wrapper(self, name: str, variable: str, wrapped: Wrapped) -> None:
        parts = [part_name(name, part) for part in wrapped.layouts]
        self._script.require([f"{variable}.form == {self._script.refer('form', wrapped.form)}"], self._decline)
        self._script.add(f"{tuple_text(self._recorded.variables[part] for part in parts)} = {variable}.arrays.values()")
        for part in parts:
            self._take_array(part)

    def _take_constant(self, variable: str, value: object, constant: Constant) -> None:
        refer = self._script.refer
        self._conditions.append(f"{variable}.__class__ is {refer('kind', value.__class__)}")
        if type(value) in (int, bool, str, type(None)):  # equal ones are spelt alike
            self._conditions.append(f"{variable} == {refer('value', value)}")
        else:
            self._conditions.append(f"{refer('as_constant', as_constant)}({variable}) == {refer('value', constant)}")

    def _take_array(self, name: str) -> None:
        array = self._recorded.arrays[name]
        reading = array.passed.library.reading(array.passed.array, array.variable, self._script.refer)
        self._conditions += reading.conditions
        self._reads += [
            f"{array.address} = {reading.address}",
            f"{tuple_text(array.lengths)} = {reading.shape}",
            f"{tuple_text(array.strides)} = {reading.strides}",
        ]
