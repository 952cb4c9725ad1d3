"""A spec's two passes, on the lists that an op takes. An op can be passed no function, so each has a name."""

import contextlib
import functools
import secrets
import weakref
from collections.abc import Collection, Mapping
from typing import NamedTuple, NoReturn

from torch import Tensor

from pytile import ops
from pytile.core.errors import SpecError
from pytile.kernel.captures import Captures
from pytile.kernel.names import Part
from pytile.kernel.spec import KernelSpec, attached_to
from pytile.kernel.wrappers import Gathered
from pytile.ops.reductions.sum_gathered import SumGathered
from pytile.torch.derived.forms import Flat, Forms, by_item, name_tensors, put_together
from pytile.torch.derived.rule import Made, Rule, Run, Wanted
from pytile.torch.derived.rules import RULES
from pytile.torch.derived.running import Foreseeing, NotWarm, launch, launch_if_warm

_CHANGED = (
    "something that the spec's functions read has changed since the forward pass, so its gradients would be wrong; "
    "pass a number that changes as a keyword, or change it after the backward pass and compile the model again."
)
_sum_gathered = SumGathered()


class Request(NamedTuple):
    """All of a call but its tensors and numbers."""

    name: str  # of the passes
    forms: Forms
    requires_grad: tuple[bool, ...]  # for each tensor

    @property
    def wanted(self) -> Wanted:
        return _name_wanted(self.forms, self.requires_grad)


@functools.lru_cache(maxsize=1024)
def _name_wanted(forms: Forms, requires_grad: tuple[bool, ...]) -> Wanted:
    return tuple(name for name, is_wanted in zip(name_tensors(forms), requires_grad) if is_wanted)


class _Kept(dict[str, Tensor]):
    def __missing__(self, name: str) -> NoReturn:
        raise SpecError(_CHANGED)  # a compiled graph has kept what the functions needed when it was traced


class Passes:
    def __init__(self, spec: KernelSpec) -> None:
        self.spec = spec
        # A name that another process could give to another spec would let a saved program run that one.
        self.name = f"{spec.kernel_name} {secrets.token_hex(8)}"
        self.rule: Rule[KernelSpec] = RULES[type(spec)](spec)
        self._retargeted: dict[int, tuple[KernelSpec, KernelSpec]] = {}  # by the first's address
        # Made at the first call, since a module that a function reads may be only half copied now.
        self._captures: Captures | None = None
        self._version = self.latest_forward_version = 0
        # For the calls that graphs have: what those take for granted, and the latest version for which that held.
        self.assumptions: dict[Request, set[tuple[object, ...]]] = {}
        self.checked_versions: dict[Request, int] = {}

    def _find_version(self) -> int:
        """What a rule has learnt of the functions holds until something that they read changes."""
        if self._captures is None:
            self._captures = Captures(self.spec, "the spec")
        elif self._captures.changed():
            self._captures = self._captures.anew()
            self.rule = RULES[type(self.spec)](self.spec)
            self._version += 1
        return self._version

    def _on_target(self, run: Run) -> Run:
        """A spec that names its target has it for every kernel of both passes."""
        target = self.spec.target

        def run_on_target(spec: KernelSpec, /, *args: object, **kwargs: object) -> Tensor:
            if spec.target != target:
                if id(spec) not in self._retargeted:
                    self._retargeted[id(spec)] = spec, spec.replace(target=target)
                spec = self._retargeted[id(spec)][1]
            return run(spec, *args, **kwargs)

        return run if target is None else run_on_target

    def forward(self, request: Request, flat: Flat, run: Run | None = None) -> Made:
        """Without `run` it launches the kernels."""
        self.latest_forward_version = self._find_version()
        for name in request.wanted:
            if isinstance(name, Part):
                raise SpecError(f"{name} requires a gradient, and no array of its kind has one; detach it.")
        made = self._run_forward(request, flat, run)
        # Only now, since the trace has more to say of a function that cannot run at all, as one that calls PyTorch.
        if request.wanted and self._captures and (unwatchable := self._captures.unwatchable):
            raise SpecError(
                f"{unwatchable.site} leads to {unwatchable.what}, which could change unseen before the backward "
                "pass; read it into a plain variable outside the spec's functions, or pass it in the call."
            )
        return made

    def _run_forward(self, request: Request, flat: Flat, run: Run | None) -> Made:
        arguments, wanted = put_together(request.forms, flat), request.wanted
        if run is None and wanted and flat.tensors[0].is_cuda:
            # A pass writes only new tensors, so it can be given up, and its memory freed, and be started again.
            with contextlib.suppress(NotWarm):
                return self.rule.forward(self._on_target(launch_if_warm), arguments, wanted)
            self._foresee(request, flat)
        return self.rule.forward(self._on_target(run or launch), arguments, wanted)

    def _foresee(self, request: Request, flat: Flat) -> None:
        """Starts to compile both passes' kernels, for a gradient that lies as the first result does."""
        run = Foreseeing(flat.tensors[0])
        with contextlib.suppress(SpecError):  # the pass itself raises it again
            results, kept = self.forward(request, flat, run)
            grads = {name: result for name, result in results.items() if result.is_floating_point()}
            self.backward(request, flat, kept, grads, self._version, run)

    def list_unread(self, request: Request, flat: Flat) -> Collection[str]:
        unread = self.rule.list_unread(put_together(request.forms, flat), request.wanted)
        return {*unread, *self.rule.result_names, *self.rule.output_names}

    def backward(
        self,
        request: Request,
        flat: Flat,
        kept: Mapping[str, Tensor],
        grads: Mapping[str, Tensor],
        version: int,
        run: Run | None = None,
    ) -> list[Tensor | None]:
        """For each of the call's tensors."""
        if self._find_version() != version:
            raise SpecError(_CHANGED)
        run, wanted = self._on_target(run or launch), request.wanted
        outputs = (*self.rule.result_names, *self.rule.output_names)
        arguments = {name: value for name, value in put_together(request.forms, flat).items() if name not in outputs}
        gradients = dict(self.rule.backward(run, arguments, _Kept(kept), grads, wanted))
        for name, argument in by_item(arguments).items():
            if isinstance(argument, Gathered) and name in wanted and name in gradients:
                gradients[name] = _sum_into_rows(run, gradients[name], argument)
        return [gradients.get(name) if name in wanted else None for name in name_tensors(request.forms)]


def _sum_into_rows(run: Run, gradient: Tensor, gathered: Gathered) -> Tensor:
    array: Tensor = gathered.array
    out = array.new_empty(array.shape)
    run(_sum_gathered, gradient.unsqueeze(-1).flatten(1), gathered.rows, out=out.unsqueeze(-1).flatten(1))
    return out


_in_graphs: dict[str, Passes] = {}  # a graph holds only the name, and may run at any time
_by_name: weakref.WeakValueDictionary[str, Passes] = weakref.WeakValueDictionary()


def passes_of(spec: KernelSpec) -> Passes:
    if not isinstance(spec, KernelSpec) or type(spec) not in RULES:
        kinds = ", ".join(sorted(kind.__name__ for kind in RULES if kind.__name__ in ops.__all__))
        raise SpecError(
            f"pytile.torch.function got {spec!r}, but it derives the gradients of a spec of {kinds} or FusedMoe; "
            "make any other an op by pytile.torch.register."
        )
    passes = attached_to(spec).get("passes")
    if not isinstance(passes, Passes):
        passes = attached_to(spec)["passes"] = Passes(spec)
        _by_name[passes.name] = passes
    return passes


def passes_named(name: str, is_for_a_graph: bool = False) -> Passes:
    passes = _by_name.get(name)
    if passes is None:
        raise SpecError(f"this graph calls {name!r}, a function of another process; trace the model again here.")
    if is_for_a_graph:
        _in_graphs[name] = passes
    return passes
