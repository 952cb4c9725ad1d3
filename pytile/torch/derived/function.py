"""`function`. torch.compile traces this module."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from pytile import ops
from pytile.core.errors import SpecError
from pytile.kernel.spec import KernelSpec
from pytile.kernel.wrappers import Gathered
from pytile.torch.derived.forms import Flat, take_apart
from pytile.torch.derived.op import function_op, order_results
from pytile.torch.derived.passes import Request, passes_named, passes_of
from pytile.torch.derived.recording import record
from pytile.torch.experts import moe
from pytile.torch.functions import fixed_number
from pytile.torch.tensors import are_plain, autocast

_CALL_OPTIONS = ("mode", "stream", "workspace")


class _Description(NamedTuple):
    name: str
    who: str
    operand_names: tuple[str, ...]
    result_names: tuple[str, ...]
    output_names: tuple[str, ...]
    cast_names: tuple[str, ...]


_Names = tuple[str, ...]
_Described = tuple[str, str, _Names, _Names, _Names, _Names]  # a plain tuple, which torch.compile takes for a constant


def _describe(spec: KernelSpec, is_for_a_graph: bool) -> _Described:
    """torch.compile runs this once and does not trace it."""
    name = passes_of(spec).name
    rule = passes_named(name, is_for_a_graph).rule
    return (
        name,
        spec.kernel_name,
        (*spec.operand_names,),
        (*rule.result_names,),
        (*rule.output_names,),
        (*rule.cast_names,),
    )


# As `torch.compiler.assume_constant_result` does, which would import the compiler, and take a second or two.
vars(_describe)["_dynamo_marked_constant"] = True


def _by_name(description: _Description, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
    who, names = description.who, description.operand_names
    if len(args) > len(names):
        raise SpecError(f"{who} takes {', '.join(names)} by position, and got {len(args)}; name the others.")
    named = dict(zip(names, args))
    for name, value in kwargs.items():
        if name in named:
            raise SpecError(f"{who} got {name} twice; pass it once.")
        if name in _CALL_OPTIONS:
            raise SpecError(f"a function for PyTorch runs where its tensors are, and takes no {name}=; leave it out.")
        named[name] = value
    given = {}
    for name, value in named.items():
        if value is None or (value is False and name in description.output_names):
            continue
        may_be_true = value is True and name in description.output_names
        if name in description.result_names + description.output_names and not (
            isinstance(value, Tensor) or may_be_true
        ):
            further = ", or True to have it returned" if name in description.output_names else ""
            raise SpecError(f"{name} is a {type(value).__name__}; pass a plain tensor to be written{further}.")
        given[name] = _autocast(value) if name in description.cast_names else value
    return given


def _autocast(value: object) -> object:
    if isinstance(value, (list, tuple)):
        return [_autocast(item) for item in value]
    if isinstance(value, Gathered):
        array = _autocast(value.array)
        return value if array is value.array else Gathered(array, value.rows)
    return autocast(value)[0] if isinstance(value, Tensor) else value


def _call(description: _Description, args: Sequence[object], kwargs: Mapping[str, object]) -> Tensor:
    # 1. The outputs that the caller brings. Under autograd each is made anew, and then copied, which PyTorch records.
    arguments = _by_name(description, args, kwargs)
    outputs = description.result_names + description.output_names
    brought: dict[str, Tensor] = {
        name: value for name, value in arguments.items() if name in outputs and isinstance(value, Tensor)
    }
    forms, flat = take_apart(
        {name: brought[name].detach() if name in brought else each for name, each in arguments.items()}
    )
    if not flat.tensors:
        raise SpecError(f"{description.who} got no tensor; pass its {', '.join(description.operand_names)}.")
    is_enabled = torch.is_grad_enabled()
    requires_grad = tuple([is_enabled and tensor.requires_grad for tensor in flat.tensors])
    request = Request(description.name, forms, requires_grad)

    # 2. The quickest way that PyTorch allows.
    if brought or not are_plain(flat.tensors):
        results = function_op(flat.tensors, flat.floats, flat.integers, repr((request.name, forms, requires_grad)))[0]
    elif any(requires_grad):
        results = record(request, Flat([], flat.floats, flat.integers), *flat.tensors)[:-1]
    else:
        passes = passes_named(request.name)
        results = order_results(passes, request, passes.forward(request, flat))

    # 3. The spec's own results, and then the further outputs that were asked for by True.
    further = [name for name in arguments if name in description.output_names]
    count = len(results) - len(further)
    own, asked = list(results[:count]), []
    for position, name in enumerate(description.result_names):
        if name in brought:
            own[position] = brought[name].copy_(own[position])
    for name, result in zip(further, results[count:]):
        if name in brought:
            brought[name].copy_(result)
        else:
            asked.append(result)
    if isinstance(arguments.get(description.operand_names[0]), (list, tuple)):
        return own
    return own[0] if count == 1 and not asked else (*own, *asked)


class _Function:
    def __init__(self, description: _Description, spec: KernelSpec | None) -> None:
        self._description = description
        self.spec = spec

    def __call__(self, /, *args: object, **kwargs: object) -> Tensor:
        return _call(self._description, args, kwargs)

    def __reduce__(self) -> tuple[object, tuple[KernelSpec | None]]:
        """A deep copy of a module gets a copy of the spec, whose functions may be that module's methods."""
        return function, (self.spec,)

    def __repr__(self) -> str:
        return f"function({self.spec!r})"


def function(spec: KernelSpec) -> Callable[..., Tensor]:
    """A differentiable function with the spec's arguments, for any built-in operator. See docs/gradients.md.

    The gradients of the spec's functions, and of every array that they read, are derived from their trace. Pass True
    for a further output, as in `total=True`, to have it returned after the result.
    """
    if isinstance(spec, ops.FusedMoe):
        return functools.partial(
            moe, activation=spec.activation, pairing=spec.pairing, up=spec.up, down=spec.down, copy_rows=spec.copy_rows
        )
    return _Function(_Description(*_describe(spec, torch.compiler.is_dynamo_compiling())), spec)


@functools.lru_cache(maxsize=1024)
def _function_made_by(make: Callable[..., KernelSpec], *fields: object) -> _Function:
    spec = make(*fields)
    return _Function(_Description(*_describe(spec, is_for_a_graph=False)), spec)


def spec_made_by(make: Callable[..., KernelSpec], *fields: object) -> KernelSpec:
    """That of `function_made_by`."""
    return cast(KernelSpec, _function_made_by(make, *fields).spec)


def _describe_made(make: Callable[..., KernelSpec], *fields: object) -> _Described:
    """torch.compile runs this once and does not trace it."""
    return _describe(spec_made_by(make, *fields), is_for_a_graph=True)


vars(_describe_made)["_dynamo_marked_constant"] = True


def function_made_by(make: Callable[..., KernelSpec], *fields: object) -> Callable[..., Tensor]:
    """`function(make(*fields))`, made once for each value of the fields. torch.compile cannot trace a spec's making."""
    if not torch.compiler.is_dynamo_compiling():
        return _function_made_by(make, *fields)
    return _Function(_Description(*_describe_made(make, *[fixed_number(each) for each in fields])), None)
