"""Prints a program's host work as two Python functions. Export prints the same two as C++."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pytile.core.index import Var
from pytile.ir.host import HostWork
from pytile.ir.values import Scalar, Tensor, TensorMap
from pytile.kernel.script import Script, tuple_text
from pytile.kernel.symbols import HostVariables
from pytile.runtime.launch import LoadedLaunch, is_logging

REFUSED = -1


class Launcher(NamedTuple):
    """A kernel that is loaded on one GPU. Sizes are the values of the kind's host variables, in order."""

    # (*sizes): the bytes of workspace; or REFUSED, if the sizes pass a limit.
    workspace_bytes: Callable[..., int]
    # (stream, the workspace's address, *each view's address, *sizes, *numbers)
    launch: Callable[..., None]
    read_late: frozenset[tuple[str, str]]  # the inputs and outputs that this kernel cannot take as one array


def make_launcher(
    work: HostWork, variables: HostVariables, kernels: Sequence[LoadedLaunch], read_late: frozenset[tuple[str, str]]
) -> Launcher:
    return Launcher(
        sizing_script(work, variables).function(), launch_script(work, variables, kernels).function(), read_late
    )


def _size_names(variables: HostVariables) -> list[str]:
    return [f"size{position}" for position in range(len(variables.in_order))]


def _define_sizes(script: Script, variables: HostVariables) -> None:
    for variable, name in zip(variables.in_order, _size_names(variables)):
        script.define(variable, name)


def sizing_script(work: HostWork, variables: HostVariables) -> Script:
    """Its function may also raise ZeroDivisionError or OverflowError, which refuse the call too."""
    script = Script("workspace_bytes", _size_names(variables))
    _define_sizes(script, variables)
    for _, size in work.fallible:
        script.index(size)
    for condition in dict.fromkeys(f"{script.index(limit.value)} > {limit.most}" for limit in work.limits):
        script.add(f"if {condition}:", f"    return {REFUSED}")
    script.add(f"return {script.index(work.workspace_bytes)}")
    return script


def launch_script(work: HostWork, variables: HostVariables, kernels: Sequence[LoadedLaunch]) -> Script:
    addresses = {tensor: f"address{position}" for position, tensor in enumerate(variables.tensors.values())}
    numbers = {name: f"number{position}" for position, name in enumerate(variables.kind.scalars)}
    script = Script("launch", ["stream", "workspace", *addresses.values(), *_size_names(variables), *numbers.values()])
    _define_sizes(script, variables)
    addresses |= {tensor: f"workspace + {script.index(start)}" for tensor, start in work.workspace_starts.items()}

    def value_text(parameter: Tensor | Scalar | Var) -> str:
        if isinstance(parameter, Tensor):
            return addresses[parameter]
        return numbers[parameter.name] if isinstance(parameter, Scalar) else script.index(parameter)

    def map_text(tensor_map: TensorMap) -> str:
        itemsize = tensor_map.tensor.dtype.itemsize
        sizes = [*tensor_map.lengths, *(stride * itemsize for stride in tensor_map.strides[1:])]
        start = f" + {tensor_map.start * itemsize}" if tensor_map.start else ""
        return f"{addresses[tensor_map.tensor]}{start}, {tuple_text(map(script.index, sizes))}"

    for launch, loaded in zip(work.launches, kernels):
        # These add the lines that they need, which a later launch may use too.
        grid = [script.index(size) for size in launch.grid]
        values = [value_text(each) for each in launch.parameters if not isinstance(each, TensorMap)]
        maps = [map_text(each) for each in launch.parameters if isinstance(each, TensorMap)]
        fills = [f"fill_map{position}" for position in range(len(maps))]
        kernel, where = script.refer("kernel", loaded), ", ".join(["stream", *grid])
        with script.block(f"if {' and '.join(grid)}:"):
            script.add(f"{', '.join(['set_values', *fills, 'start'])} = {kernel}.steps")
            script.add(f"set_values({', '.join(values)})")
            script.add(*(f"{fill}({arguments})" for fill, arguments in zip(fills, maps)))
            script.add(f"if {script.refer('is_logging', is_logging)}():", f"    {kernel}.log({where})")
            script.add(f"start({where})")
    return script
