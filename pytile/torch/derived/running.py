"""The ways for a rule to call specs: for real, for the results' shapes alone, and to compile ahead."""

from torch import Tensor

from pytile.kernel.call import as_returned
from pytile.kernel.entry import NO_ENTRY
from pytile.kernel.operator import bound_by
from pytile.kernel.passed import Outlined
from pytile.kernel.spec import KernelSpec, run_if_warm
from pytile.torch.derived.forms import by_item
from pytile.torch.derived.rule import torch_type
from pytile.torch.first_calls import SpecCall, run_first_call, start_compiling


class NotWarm(Exception):
    """The call would be a first call."""


def launch_if_warm(spec: KernelSpec, /, *args: object, **kwargs: object) -> Tensor:
    result = run_if_warm(spec, args, kwargs)
    if result is NO_ENTRY:
        raise NotWarm
    return result


def launch(spec: KernelSpec, /, *args: object, **kwargs: object) -> Tensor:
    result = run_if_warm(spec, args, kwargs)
    return run_first_call(SpecCall(spec, args, kwargs), []) if result is NO_ENTRY else result


class Outlining:
    """It gives uninitialised results, on the device of `like`."""

    def __init__(self, like: Tensor) -> None:
        self._like = like

    def __call__(self, spec: KernelSpec, /, *args: object, **kwargs: object) -> Tensor:
        binding = bound_by(spec, Outlined(spec, args, kwargs).arguments)
        given = by_item({**dict(zip(spec.operand_names, args)), **kwargs})
        results: list[object] = []
        for name, layout in binding.results.items():
            result = given.get(name)
            if result is None:
                result = self._like.new_empty_strided(layout.shape, layout.strides, dtype=torch_type(layout.dtype))
            results.append(result)
        return as_returned(binding, results)


class Foreseeing(Outlining):
    def __call__(self, spec: KernelSpec, /, *args: object, **kwargs: object) -> Tensor:
        start_compiling(SpecCall(spec, args, kwargs))
        return super().__call__(spec, *args, **kwargs)
