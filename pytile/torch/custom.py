"""Any spec as a PyTorch op."""

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TypeAlias, cast

import torch
from torch import Tensor

from pytile.core.bounded_dicts import remember
from pytile.core.errors import SpecError
from pytile.kernel.binding import Binding, written_by
from pytile.kernel.names import ListItem, Part, argument_of
from pytile.kernel.operator import bound_by
from pytile.kernel.passed import Outlined
from pytile.kernel.spec import KernelSpec
from pytile.kernel.wrappers import PerGroup, Wrapper
from pytile.torch.tensors import refuse_forward_mode

Returned: TypeAlias = Tensor | Sequence[Tensor] | None
Adapter: TypeAlias = Callable[..., Mapping[str, object]]


def register(
    name: str, spec: KernelSpec, schema: str, *, arguments: Adapter | None = None
) -> torch.library.CustomOpDef:
    """Makes `spec` the op `name`, as in "mylib::fused", and returns it. Give it gradients by its `register_autograd`.

    The schema is PyTorch's, with the names of the spec's arguments: "(Tensor a, Tensor b, float alpha) -> Tensor". An
    array that the kernel writes is marked as in "Tensor(a!) amax". The op returns the results that it was not given.

    `arguments` is for what a schema cannot hold. It takes the schema's arguments by name, and gives a dict of the
    spec's, as `lambda a, rows, b: dict(a=pt.Gathered(a, rows), b=b)` does. It may wrap tensors and take views of them.
    """
    if not isinstance(spec, KernelSpec):
        raise SpecError(f"register got {spec!r}; pass a spec, such as pytile.ops.Gemm(...).")
    if not isinstance(name, str) or name.count("::") != 1:
        raise SpecError(f"name={name!r}, but an op's name has a namespace, as in 'mylib::fused'.")
    registered = _Registered(name, spec, schema, arguments)

    # PyTorch wants plain functions.
    def run(*args: object, **kwargs: object) -> Returned:
        return registered.run(args, kwargs)

    def fake(*args: object, **kwargs: object) -> Returned:
        return registered.fake(args, kwargs)

    op = torch.library.custom_op(name, run, mutates_args=registered.mutated, schema=schema)
    op.register_fake(fake)
    return op


class _Registered:
    def __init__(self, name: str, spec: KernelSpec, schema: str, adapter: Adapter | None) -> None:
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
        self._adapter = adapter
        if adapter is not None:
            _check_adapter(adapter, list(self._defaults))
        self._constant_names = frozenset(spec.constant_names)
        self._return_count = len(parsed.returns)
        self._returns_list = _returns_list(name + schema, [each.type for each in parsed.returns])
        self._positions_by_form: dict[Hashable, list[int]] = {}

    def run(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Returned:
        refuse_forward_mode()
        named = self._named(args, kwargs)
        given = self._for_the_spec(named)
        form = tuple(repr(value) if name in self._constant_names else _form(value) for name, value in given.items())
        positions = self._positions_by_form.get(form)
        if positions is None:
            positions = remember(self._positions_by_form, form, self._new_positions(self._bind(given), given, named))
        results = self._call(**given)
        listed = results if isinstance(results, list | tuple) else [results]
        return self._returned([listed[position] for position in positions])

    def fake(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Returned:
        """Binding computes with symbolic sizes as with ints, so they stay symbolic."""
        named = self._named(args, kwargs)
        given = self._for_the_spec(named)
        binding = self._bind(given)
        positions = self._new_positions(binding, given, named)
        layouts = list(binding.results.values())
        like = next(_tensors_in(list(named.values())))
        results = [
            like.new_empty_strided(layout.shape, layout.strides, dtype=getattr(torch, layout.dtype.name))
            for layout in (layouts[position] for position in positions)
        ]
        return self._returned(results)

    def _named(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
        return {**self._defaults, **dict(zip(self._defaults, args)), **kwargs}

    def _for_the_spec(self, named: Mapping[str, object]) -> Mapping[str, object]:
        given = named if self._adapter is None else self._adapter(**named)
        if not isinstance(given, Mapping):
            raise SpecError(f"the `arguments` of {self._name} gave a {type(given).__name__}; return a dict, by name.")
        return given

    def _bind(self, given: Mapping[str, object]) -> Binding:
        return bound_by(self._spec, Outlined(self._spec, (), given).arguments)

    def _new_positions(self, binding: Binding, given: Mapping[str, object], named: Mapping[str, object]) -> list[int]:
        """Which of the spec's results the op returns. `given` are the spec's arguments, and `named` the schema's."""
        for name in written_by(binding):
            if self._adapter is not None:
                self._require_mutated(name, _array_named(name, given), named)
            elif given.get(argument_of(name)) is not None and argument_of(name) not in self.mutated:
                raise self._unmarked(argument_of(name))
        new = {at: str(name) for at, name in enumerate(binding.results) if given.get(argument_of(name)) is None}
        if self._return_count not in (0, len(new)) and not self._returns_list:
            fitting = "Tensor" if len(new) == 1 else f"({', '.join(['Tensor'] * len(new))})"
            raise SpecError(
                f"the schema of {self._name} returns {self._return_count}, but the results that this call makes are "
                f"{list(new.values())}; end the schema with `-> {'Tensor[]' if binding.returns_list else fitting}`."
            )
        return list(new)

    def _unmarked(self, name: str) -> SpecError:
        return SpecError(f"{self._name} writes {name}, so its schema must say `Tensor(a!) {name}`.")

    def _require_mutated(self, name: str, written: object, named: Mapping[str, object]) -> None:
        if written is None:  # a new result
            return
        owners = [
            owner
            for owner, value in named.items()
            if isinstance(written, Tensor) and any(_shares_memory(written, each) for each in _tensors_in(value))
        ]
        if not owners:
            raise SpecError(
                f"{self._name} writes {name}, so its `arguments` must give a tensor of the schema, or a view."
            )
        if not set(owners) & set(self.mutated):
            raise self._unmarked(owners[0])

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


def _check_adapter(adapter: Adapter, names: Sequence[str]) -> None:
    try:
        inspect.signature(adapter).bind(**dict.fromkeys(names))
    except (TypeError, ValueError) as error:
        raise SpecError(f"`arguments` must be a function of the schema's {', '.join(names)}: {error}.") from None


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)


def _shares_memory(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage() is other.untyped_storage()


def _array_named(name: str, given: Mapping[str, object]) -> object:
    """For a name of a binding's. None if the call does not pass it."""
    if isinstance(name, Part):
        return cast(Wrapper, _array_named(name.wrapper_name, given)).arrays[name.part]
    if isinstance(name, ListItem):
        items = _array_named(name.list_name, given)
        value = items[name.position] if isinstance(items, Sequence) else None
    else:
        value = given.get(name)
    return value.array if isinstance(value, PerGroup) else value


def _form(value: object) -> object:
    """What settles which arguments a spec writes, and which results it makes."""
    return tuple(map(_form, value)) if isinstance(value, list | tuple) else type(value)
