"""GEMMs of different sizes in one launch."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import attrs
import numpy as np

import pytile as pt
from pytile import lang
from pytile.ops.gemm import Matmul, matmul_geometry

T = TypeVar("T")


def _share(given: pt.Arguments, name: str, group: int, count: int) -> str:
    """The name of a group's part of an argument."""
    if given.is_number(name):
        return name
    if not given.is_list(name) or len(given.items_of(name)) != count or any(map(given.is_number, given.items_of(name))):
        raise pt.SpecError(
            f"a lists {count} groups, so {name} must be a list of {count} arrays, as in [{name}] * {count}; an "
            "epilogue also takes one number for all."
        )
    return pt.ListItem(name, group)


def _of_group(named: Mapping[str, T], group: int) -> dict[str, T]:
    """The group's item of each list, by the list's name."""
    return {
        name.list_name: value
        for name, value in named.items()
        if isinstance(name, pt.ListItem) and name.position == group
    }


def _unaligned_along(axis: str, view: pt.View) -> pt.View:
    """A group may start anywhere along it."""
    if (axis, 1) not in zip(view.axes, view.strides):
        return view
    return attrs.evolve(view, layout=view.layout._replace(alignment=view.layout.dtype.itemsize))


def _strides_like_others(view: pt.View, others: Sequence[pt.View]) -> list[int | None]:
    """A stride that does not matter follows the other groups', so that they keep their wide loads."""
    strides = list(view.strides)
    for axis, stride in enumerate(strides):
        if stride is None:
            strides[axis] = next((other.strides[axis] for other in others if other.strides[axis] in (0, 1)), None)
    return strides


def _joined(parts: Sequence[pt.Binding]) -> pt.Binding:
    """One binding for all the groups, in which each one's names are items of lists."""
    sizes: dict[str, int] = {}
    views: dict[str, pt.View] = {}
    results: dict[str, pt.ArrayLayout] = {}
    in_place: list[tuple[str, str]] = []
    for group, part in enumerate(parts):
        for name, size in part.sizes.items():
            sizes[pt.ListItem(name, group)] = size
        for name, view in part.views.items():
            item = pt.ListItem(name, group)
            dtype, wanted = view.layout.dtype, parts[0].views[name].layout.dtype
            if dtype != wanted:
                raise pt.SpecError(f"{item} is {dtype} and {pt.ListItem(name, 0)} is {wanted}; make them agree.")
            axes = [pt.ListItem(axis, group) if isinstance(axis, str) else axis for axis in view.axes]
            strides = _strides_like_others(view, [other.views[name] for other in parts])
            views[item] = pt.View(view.layout, axes, strides, view.role)
        results[pt.ListItem("out", group)] = part.results["out"]
        in_place += [(pt.ListItem(one, group), pt.ListItem(other, group)) for one, other in part.in_place]
    scalars = parts[0].scalars if parts else ()
    return pt.Binding(sizes, views, results, scalars, constants=len(parts), in_place=in_place, returns_list=True)


@attrs.frozen(kw_only=True, repr=False)
class GroupedGemm(Matmul):
    """`grouped(a_list, b_list)` returns a list of products; `out` and the epilogue's arrays are lists too.

    `grouped(a, b, offsets=)` takes `a[T, K]`, `b[E, K, N]` and the end row of each of the E groups, as int32. These
    are read on the device. Rows after the last group get the epilogue of zeros. With `a[M, T]` and `b[T, N]`, the
    groups lie along K, and the result is `[E, M, N]`. Either way, the epilogue takes `pt.PerGroup` arrays.
    """

    kernel_name = "grouped_gemm"
    own_keyword_names = ("offsets",)

    # ---- Binding arguments ----

    def describe_geometry(self, first: pt.ArrayLayout, second: pt.ArrayLayout, given: pt.Arguments) -> pt.GemmGeometry:
        """Of all the groups if there are offsets, and otherwise of one."""
        ranks = len(first.shape), len(second.shape)
        if "offsets" not in given:
            if ranks != (2, 2):
                raise pt.SpecError(f"a has the shape {first.shape} and b has {second.shape}; each must be a matrix.")
            return matmul_geometry(first, second)
        ends = given.array("offsets")
        if ranks[0] != 2 or len(ends.shape) != 1 or second.shape[:-2] not in ((), ends.shape) or ranks[1] < 2:
            raise pt.SpecError(
                f"a has the shape {first.shape} and b has {second.shape}, with offsets of {ends.shape}; they must be "
                "[T, K], [E, K, N] and [E]; or for groups along K, [M, T], [T, N] and [E]."
            )
        if ends.dtype != np.int32:
            raise pt.SpecError(f"offsets has the dtype {ends.dtype}; convert it to int32.")
        one = matmul_geometry(first, second._replace(shape=second.shape[-2:], strides=second.strides[-2:]))
        operands = {**one.operands, "offsets": pt.View(ends, ("groups",))}
        geometry = attrs.evolve(one, sizes={**one.sizes, "groups": ends.shape[0]}, group_ends="offsets")
        if ranks[1] == 3:
            operands["b"] = pt.View(second, ("groups", "n", "k"), (second.used_strides[0], *one.operands["b"].strides))
            return attrs.evolve(geometry, operands=operands)
        return attrs.evolve(
            geometry,
            operands=operands,
            result_shape=(*ends.shape, *one.result_shape),
            result_axes=("groups", *one.result_axes),
            row_axes=(1,),
            column_axes=(2,),
        )

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        if "offsets" in given:
            binding = super().bind_arguments(given)
            axis = "m" if len(binding.views["b"].axes) == 3 else "k"
            views = {name: _unaligned_along(axis, view) for name, view in binding.views.items()}
            return attrs.evolve(binding, views=views)
        if "a" not in given or not given.is_list("a"):
            raise pt.SpecError("GroupedGemm takes two lists of matrices, or a[T, K] and b[E, K, N] with offsets=.")
        count = len(given.items_of("a"))
        if count == 0:
            _share(given, "b", 0, 0)  # which must be empty too
        parts = []
        for group in range(count):
            own = self._arguments_of_group(given, group, count)
            try:
                parts.append(super().bind_arguments(own))
            except pt.SpecError as error:
                raise pt.SpecError(*(f"group {group}: {reason}" for reason in error.reasons)) from None
        return _joined(parts)

    def _arguments_of_group(self, given: pt.Arguments, group: int, count: int) -> pt.Arguments:
        keywords = self.make_epilogue_chain().keywords()
        names: dict[str, str | list[str]] = {}
        for name in given:
            if name in keywords and keywords[name].use == "inputs" and given.is_list(name):
                names[name] = [_share(given, item, group, count) for item in given.items_of(name)]
            else:
                names[name] = _share(given, name, group, count)
        return given.renamed(names)

    def check_values(self, arrays: Mapping[str, np.ndarray]) -> None:
        if "offsets" not in arrays:
            return
        ends, rows = arrays["offsets"], arrays["a"].shape[0 if arrays["b"].ndim == 3 else 1]
        falls = np.flatnonzero(np.diff(ends.astype(np.int64), prepend=0, append=rows) < 0)
        if len(falls):
            at, unit = min(int(falls[0]), len(ends) - 1), "rows" if arrays["b"].ndim == 3 else "columns"
            raise pt.SpecError(
                f"offsets[{at}] is {ends[at]}, but end rows must rise from 0 to at most a's {rows} {unit}."
            )

    # ---- The kernel. A list of no groups has no views, and no GEMM. ----

    def view_matrices(self, views: Mapping[str, lang.TensorView], constants: Hashable) -> Iterable[pt.GemmMatrices]:
        if "offsets" in views:
            [matrices] = super().view_matrices(views, constants)
            if len(views["b"].shape) == 3:
                yield attrs.evolve(matrices, row_ends=views["offsets"])
            else:
                yield attrs.evolve(matrices, k_ends=views["offsets"])
            return
        assert isinstance(constants, int)
        for group in range(constants):
            [matrices] = super().view_matrices(_of_group(views, group), constants)
            yield attrs.evolve(matrices, item=group)

    def size_buckets(self, symbols: pt.Symbols, target: pt.Target) -> Mapping[str, pt.Bucket]:
        return super().size_buckets(symbols, target) if symbols.views else {}

    def choose_fields(self, context: pt.ChoiceContext) -> Mapping[str, object]:
        return super().choose_fields(context) if context.symbols.views else {}

    def trace_launches(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> None:
        if symbols.views:
            super().trace_launches(program, symbols)
        else:
            with program.launch(self.kernel_name, [0], 1):
                pass

    def name_plan(self, symbols: pt.Symbols) -> str:
        return super().name_plan(symbols) if symbols.views else f"{self.kernel_name}_{self.target}"

    # ---- The reference ----

    def compute_product(self, values: Mapping[str, np.ndarray], geometry: pt.GemmGeometry) -> np.ndarray:
        a, b = values["a"], values["b"]
        if "offsets" not in values:
            return np.asarray(a @ b)
        result = np.zeros(geometry.result_shape)
        start = 0
        for group, offset in enumerate(values["offsets"]):
            end = max(start, int(offset))
            if b.ndim == 3:
                result[start:end] = a[start:end] @ b[group]
            else:
                result[group] = a[:, start:end] @ b[start:end]
            start = end
        return result

    def compute_reference(
        self, values: Mapping[str, np.ndarray], given: pt.Arguments
    ) -> np.ndarray | Sequence[np.ndarray]:
        if "offsets" in given:
            return super().compute_reference(values, given)
        count = len(given.items_of("a"))
        results = []
        for group in range(count):
            of_out = f"out[{group}]."  # how the names of a gathered result's arrays start
            parts = {name.replace(of_out, "out."): array for name, array in values.items() if name.startswith(of_out)}
            own_values = {**values, **_of_group(values, group), **parts}
            own = self._arguments_of_group(given, group, count)
            results.append(np.asarray(super().compute_reference(own_values, own)))
        return results
