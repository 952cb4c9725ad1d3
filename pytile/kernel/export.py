"""A plan as C: the host work that kernel/launcher.py prints as Python, with the checks of the arrays."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from pytile.codegen.kernel import symbol
from pytile.codegen.names import Names, comment, identifier
from pytile.codegen.templates import fill
from pytile.core.errors import SpecError
from pytile.core.evaluation import LARGE, parts_of
from pytile.core.index import INT32_MAX, Call, Expr, Index, Var, terms_of
from pytile.ir.program import Parameter
from pytile.ir.values import Scalar, Tensor, TensorMap
from pytile.kernel.binding import Binding
from pytile.kernel.kind import NARROW_BYTES
from pytile.kernel.traced import TracedKernel
from pytile.layout.descriptor import strided_axes
from pytile.runtime.tensor_maps import MAP_SWIZZLES, map_type
from pytile.runtime.toolchains import amdgpu
from pytile.targets import compiler_architecture

_CALLS = {
    **{name: f"(int64_t({{}}) {name} {{}})" for name in ("*", "^", "&", "|", "<<", ">>")},
    **{"//": "floor_div({}, {})", "%": "floor_mod({}, {})", "negative": "({} < 0)", "zero": "({} == 0)"},
    **{"min": "std::min<int64_t>({}, {})", "max": "std::max<int64_t>({}, {})", "select": "({} ? {} : {})"},
    "group": "{}",
}


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class _Launcher:
    """Works out every piece of text; the templates `export_*.mako` arrange them."""

    def __init__(self, kernel: TracedKernel, binding: Binding, compute_units: int) -> None:
        self.work = kernel.work
        self._serves_other_sizes = kernel.spec.exports_other_sizes
        self._host = host = kernel.variables
        self._views = host.stored
        self._in_place = sorted(set(binding.in_place) - kernel.program.read_late)
        self._variables = [variable for variable in host.in_order if variable is not host.compute_units]

        names, sizes = Names(), set(host.sizes.values())
        self._fields: dict[str | Var, str] = {name: names.fresh(name, "ptr") for name in self._views}
        self._fields |= {name: names.fresh(name, "value") for name in host.kind.scalars}
        self._fields |= {v: names.fresh(v.name, "size" if v in sizes else "elements") for v in self._variables}
        self._fields[host.compute_units] = "compute_units"
        values = host.values(binding, compute_units)
        self.planned = {self._fields[variable]: value for variable, value in values.items()}

    def expression(self, x: Index, owner: str = "x.") -> str:
        if not isinstance(x, Expr) or x.size <= LARGE:
            return self._node(x, owner, lambda part: self.expression(part, owner))
        # Shared parts are computed once.
        names = {part: f"part{at}" for at, part in enumerate(parts_of(x))}

        def named(part: Index) -> str:
            return names[part] if isinstance(part, Expr) else str(part)

        steps = "".join(f"const int64_t {name} = {self._node(part, owner, named)}; " for part, name in names.items())
        return f"[&] {{ {steps}return {names[x]}; }}()"

    def _node(self, x: Index, owner: str, operand: Callable[[Index], str]) -> str:
        if isinstance(x, Var):
            return owner + self._fields[x]
        if isinstance(x, Call):
            return _CALLS[x.name].format(*map(operand, x.args))
        terms, constant = terms_of(x)
        parts = [operand(term) if k == 1 else f"{k} * {operand(term)}" for term, k in terms]
        return f"({' + '.join([*parts, str(constant)] if constant else parts)})" if terms else str(constant)

    def _axes(self, name: str, owner: str = "x.") -> list[tuple[str, str]]:
        axes = strided_axes(self._views[name].descriptor) or []
        return [(self.expression(length, owner), self.expression(stride, owner)) for [(length, stride)] in axes]

    def members(self) -> Iterator[tuple[str, str]]:
        """Each field of the arguments' struct, and what to know of it."""
        for name, tensor in self._host.tensors.items():
            lengths, strides = (", ".join(axis[at] for axis in self._axes(name, "")) for at in (0, 1))
            about = f"{tensor.dtype.name} [{lengths}], strides ({strides}), aligned to {tensor.alignment} bytes"
            pointer = "const void*" if tensor.role == "input" else "void*"
            yield f"{pointer} {self._fields[name]}", about
        yield from ((f"float {self._fields[name]}", "") for name in self._host.kind.scalars)
        for variable in self._variables:
            field = self._fields[variable]
            about = f"a multiple of {variable.multiple}" if variable.multiple > 1 else ""
            yield f"int64_t {field}", about if self._serves_other_sizes else f"always {self.planned[field]}"
        yield "int64_t compute_units", "of the GPU; persistent grids are sized by it"

    def size_checks(self) -> Iterator[tuple[str, str]]:
        """A condition that is true of bad arguments, and the message."""
        for v in (*self._variables, self._host.compute_units):
            field = self.expression(v)
            rule = f", but it must be a multiple of {v.multiple} from {v.lo} to {v.hi}."
            bad = f"{field} < {v.lo} || {field} > {v.hi}"
            if v.multiple > 1:
                bad += f" || {field} % {v.multiple}"
            yield bad, f"{_string(self._fields[v] + ' is ')} + std::to_string({field}) + {_string(rule)}"
        for variable in () if self._serves_other_sizes else self._variables:
            field = self._fields[variable]
            message = (
                f"{field} must stay {self.planned[field]}; export another plan, or give the operator "
                "exports_other_sizes = True."
            )
            yield f"x.{field} != {self.planned[field]}", _string(message)
        for limit in self.work.limits:
            value = self.expression(limit.value)
            yield (
                f"{value} > {limit.most}",
                f" + std::to_string({value}) + ".join(map(_string, limit.reason.format("\0").split("\0"))),
            )

    def arrays(self) -> Iterator[str]:
        for name, tensor in self._host.tensors.items():
            axes = ", ".join(f"{{{length}, {stride}}}" for length, stride in self._axes(name))
            rules = [
                tensor.dtype.itemsize,
                tensor.alignment,
                0 if tensor.wide else NARROW_BYTES,
                int(tensor.role != "input"),
            ]
            field = self._fields[name]
            yield f"{{{_string(field)}, (const char*)x.{field}, {', '.join(map(str, rules))}, {{{axes}}}}}"

    def in_place(self) -> list[tuple[int, int]]:
        order = list(self._views)
        return [(order.index(one), order.index(other)) for one, other in self._in_place]

    def _address(self, tensor: Tensor) -> str:
        if tensor.role == "workspace":
            return f"(char*)workspace + {self.expression(self.work.workspace_starts[tensor])}"
        return f"(char*)x.{self._fields[tensor.name]}"

    def parameter(self, parameter: Parameter) -> str:
        """Its value, with the type that the kernel declares."""
        if isinstance(parameter, Tensor):
            return self._address(parameter)
        if isinstance(parameter, Scalar):
            return f"x.{self._fields[parameter.name]}"
        if not isinstance(parameter, TensorMap):
            return f"{'int64_t' if parameter.hi > INT32_MAX else 'int32_t'}({self.expression(parameter)})"
        itemsize = parameter.tensor.dtype.itemsize
        lists = [parameter.lengths, [stride * itemsize for stride in parameter.strides[1:]], parameter.box]
        lists += [[sweep[at] for sweep in parameter.sweeps] for at in range(3)]
        listed = ", ".join(f"{{{', '.join(map(self.expression, values))}}}" for values in lists)
        start = f"{self._address(parameter.tensor)} + {parameter.start * itemsize}"
        return f"tensor_map({start}, {map_type(parameter)}, {MAP_SWIZZLES[parameter.swizzle]}, {listed})"


def export(kernel: TracedKernel, binding: Binding, compute_units: int, directory: Path, name: str | None) -> list[Path]:
    name = identifier(kernel.spec.kernel_name) if name is None else name
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise SpecError(f"name={name!r} has to begin C identifiers; use letters, digits and underscores.")
    target = kernel.program.target
    values = {
        "name": name,
        "title": comment(kernel.name),
        "launcher": _Launcher(kernel, binding, compute_units),
        "symbol": symbol,
        "target": target,
        "architecture": compiler_architecture(target),
        "amd": target.vendor == "amd",
        "amd_flags": " ".join(amdgpu.flags(target)),
    }
    files = {f"{name}.hip": kernel.source}
    for path, template in ((f"{name}.h", "header"), (f"{name}.cpp", "launcher"), (f"{name}.mk", "makefile")):
        files[path] = fill(f"export_{template}", **values) + "\n"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            (directory / path).write_text(text, "utf-8")
    except OSError as error:
        raise SpecError(f"cannot export to {directory}: {error}; pass a directory that can be written.") from None
    return [directory / path for path in files]
