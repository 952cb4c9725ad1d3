"""Any spec as a PyTorch op."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from pytile.core.bounded_dicts import remember
from pytile.core.errors import SpecError
from pytile.kernel.binding import Binding, written_by
from pytile.kernel.names import argument_of
from pytile.kernel.operator import bound_by
from pytile.kernel.passed import Outlined
from pytile.kernel.spec import KernelSpec
from pytile.torch.tensors import refuse_forward_mode

Returned: TypeAlias = Tensor | Sequence[Tensor] | None


def register(name: str, spec: KernelSpec, schema: str) -> torch.library.CustomOpDef:
    """Makes `spec` the op `name`, as in "mylib::fused", and returns it. Give it gradients by its `register_autograd`.

    The schema is PyTorch's, with the names of the spec's arguments: "(Tensor a, Tensor b, float alpha) -> Tensor". An
    array that the kernel writes is marked as in "Tensor(a!) amax". The op returns the results that it was not given.
    """
    if not isinstance(spec, KernelSpec):
        raise SpecError(f"register got {spec!r}; pass a spec, such as pytile.ops.Gemm(...).")
    if not isinstance(name, str) or name.count("::") != 1:
        raise SpecError(f"name={name!r}, but an op's name has a namespace, as in 'mylib::fused'.")
    registered = _Registered(name, spec, schema)

    # PyTorch wants plain functions.
    def run(*args: object, **kwargs: object) -> Returned:
        return registered.run(args, kwargs)

    def fake(*args: object, **kwargs: object) -> Returned:
        return registered.fake(args, kwargs)

    op = torch.library.custom_op(name, run, mutates_args=registered.mutated, schema=schema)
    op.register_fake(fake)
    return op


class _Registered:
    def __init__(self, name: str, spec: KernelSpec, schema: str) -> None:
        try:
            parsed = torch._C.parse_schema(name + schema)
        except (RuntimeError, TypeError) as error:
            raise SpecError(
                f"{name}{schema} is no schema of PyTorch's, such as 'lib::op(Tensor a) -> Tensor': {error}"
            ) from None
        self.mutated = [each.name for each in parsed.arguments if each.alias_info and each.alias_info.is_write]
        self._name = name
        self._spec = spec
        self._call: Callable[..., Returned] = spec
        self._defaults = {argument.name: argument.default_value for argument in parsed.arguments}
        self._constant_names = frozenset(spec.constant_names)
        self._return_count = len(parsed.returns)
        self._returns_list = _returns_list(name + schema, [each.type for each in parsed.returns])
        self._positions_by_form: dict[Hashable, list[int]] = {}

    def run(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Returned:
        refuse_forward_mode()
        given = self._named(args, kwargs)
        form = tuple(repr(value) if name in self._constant_names else _form(value) for name, value in given.items())
        positions = self._positions_by_form.get(form)
        if positions is None:
            positions = remember(self._positions_by_form, form, self._new_positions(self._bind(given), given))
        results = self._call(**given)
        listed = results if isinstance(results, list | tuple) else [results]
        return self._returned([listed[position] for position in positions])

    def fake(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Returned:
        """Binding computes with symbolic sizes as with ints, so they stay symbolic."""
        given = self._named(args, kwargs)
        binding = self._bind(given)
        positions = self._new_positions(binding, given)
        layouts = list(binding.results.values())
        items = [item for value in given.values() for item in (value if isinstance(value, list | tuple) else [value])]
        like: Tensor = next(item for item in items if isinstance(item, Tensor))
        results = [
            like.new_empty_strided(layout.shape, layout.strides, dtype=getattr(torch, layout.dtype.name))
            for layout in (layouts[position] for position in positions)
        ]
        return self._returned(results)

    def _named(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
        return {**self._defaults, **dict(zip(self._defaults, args)), **kwargs}

    def _bind(self, given: Mapping[str, object]) -> Binding:
        return bound_by(self._spec, Outlined(self._spec, (), given).arguments)

    def _new_positions(self, binding: Binding, given: Mapping[str, object]) -> list[int]:
        """Which of the spec's results the op returns."""
        for name in map(argument_of, written_by(binding)):
            if given.get(name) is not None and name not in self.mutated:
                raise SpecError(f"{self._name} writes {name}, so its schema must say `Tensor(a!) {name}`.")
        new = {at: str(name) for at, name in enumerate(binding.results) if given.get(argument_of(name)) is None}
        if self._return_count not in (0, len(new)) and not self._returns_list:
            fitting = "Tensor" if len(new) == 1 else f"({', '.join(['Tensor'] * len(new))})"
            raise SpecError(
                f"the schema of {self._name} returns {self._return_count}, but the results that this call makes are "
                f"{list(new.values())}; end the schema with `-> {'Tensor[]' if binding.returns_list else fitting}`."
            )
        return list(new)

    def _returned(self, results: list[Tensor]) -> Returned:
        if self._return_count == 0:
            return None
        if self._returns_list:
            return results
        return results[0] if len(results) == 1 else tuple(results)


def _returns_list(schema: str, returns: Sequence[torch.Type]) -> bool:
    """Refuses whatever is neither tensors nor one list of them."""
    is_list = len(returns) == 1 and isinstance(returns[0], torch.ListType)
    items = [returns[0].getElementType()] if is_list else returns
    if not all(item.isSubtypeOf(torch.OptionalType.ofTensor()) for item in items):
        raise SpecError(f"{schema} must return a Tensor for each result, as in `(Tensor, Tensor)`, or one `Tensor[]`.")
    return is_list


def _form(value: object) -> object:
    """What settles which arguments a spec writes, and which results it makes."""
    return tuple(map(_form, value)) if isinstance(value, list | tuple) else type(value)
