"""What an operator supplies. `pytile.Operator` adds the ways to call it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Self, TypeAlias

import attrs
import numpy as np

from pytile.core.checks import one_of
from pytile.core.errors import SpecError
from pytile.core.index import Index
from pytile.core.reprs import spec_repr
from pytile.kernel.arguments import Arguments
from pytile.kernel.binding import Binding
from pytile.kernel.parts import with_parts
from pytile.kernel.symbols import Symbols
from pytile.lang.trace import ProgramTrace
from pytile.targets import ACCEPTED_NAMES, Target

Fields: TypeAlias = Mapping[str, object]  # new values for some of a spec's fields, by name
Reference: TypeAlias = np.ndarray | Sequence[np.ndarray]


def next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


@attrs.frozen(eq=False)
class Bucket:
    """Something that an operator's choices depend on: a host expression, and how its value is rounded.

    `rule` runs at every call, so it should be quick, and it may depend on nothing but its argument. By default it
    rounds up to a power of two; None keeps the value as it is.
    """

    size: Index
    rule: Callable[[int], int] | None = next_power_of_two


@attrs.frozen(eq=False)
class ChoiceContext:
    """All that open fields may be chosen by. `sizes` has a value for each of the operator's `size_buckets`."""

    symbols: Symbols
    sizes: Mapping[str, int]
    target: Target


@attrs.frozen(kw_only=True, repr=False)
class OperatorBase:
    target: str | None = attrs.field(default=None, validator=one_of(*ACCEPTED_NAMES))

    __repr__ = spec_repr

    def replace(self, **changes: object) -> Self:
        """A copy with some fields changed."""
        known = [field.alias for field in attrs.fields(type(self)) if field.init]
        if unknown := [name for name in changes if name not in known]:
            raise SpecError(f"{type(self).__name__} has no field {unknown[0]!r}; its fields are {', '.join(known)}.")
        return attrs.evolve(self, **changes)  # type: ignore[arg-type]  # a subclass has further fields

    # ---- Binding arguments ----

    @property
    def kernel_name(self) -> str:
        """A short name, for messages and for the generated source. A class attribute will do, as for the next five."""
        return type(self).__name__

    @property
    def operand_names(self) -> Sequence[str]:
        """The arguments that may be passed by position."""
        return ()

    @property
    def constant_names(self) -> Collection[str]:
        """The arguments that are hashable Python values, and not data."""
        return ()

    @property
    def integer_names(self) -> Collection[str]:
        """The arguments that are ints, or lists of them, which can be sizes. Any other number is a float32."""
        return ()

    @property
    def exact_names(self) -> Collection[str]:
        """The arguments for which an int stays one, of up to 64 bits, though they may be anything else as usual."""
        return ()

    def bind_arguments(self, given: Arguments) -> Binding:
        """Checks the arguments, and says how the kernel sees them. It may depend only on them and on the fields."""
        raise self._lacks("bind_arguments(self, given)")

    def check_values(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Refuses arrays by their contents. It is called only for host arrays, since a launch never synchronises.

        A `Quantized` or a `Gathered` comes as zeros of its shape.
        """

    # ---- Choosing open fields ----

    @property
    def tuned_fields(self) -> Sequence[str]:
        """The fields that decide the kernel's speed and not its meaning. None leaves one open."""
        return ()

    def size_buckets(self, symbols: Symbols, target: Target) -> Mapping[str, Bucket]:
        """What the choices depend on. By default that is each size, rounded up to a power of two."""
        if not self.tuned_fields:
            return {}
        return {name: Bucket(size) for name, size in symbols.sizes.items()}

    def choose_fields(self, context: ChoiceContext) -> Fields:
        """Values for the open fields, for every call in these buckets. By default it takes the first candidate."""
        first = next(fitting(self, self.list_candidates(context)), {})
        if unfilled := [name for name in self.tuned_fields if getattr(self, name) is None and name not in first]:
            raise SpecError(
                f"{type(self).__name__} leaves {unfilled[0]} open, and list_candidates gives no value for it; return "
                f"[{{{unfilled[0]!r}: ...}}] from that method, or set the field."
            )
        return first

    def list_candidates(self, context: ChoiceContext) -> Iterable[Fields]:
        """Ways to fill in the open fields, the most promising first. The tuner asks with sizes that are not rounded."""
        return ()

    def list_refinements(self, best: Self) -> Iterable[Fields]:
        """For the tuner: small changes to the fastest so far, in fields that this spec leaves open."""
        return ()

    def restrict_record(self, recorded: Self) -> Self:
        """For the tuner: a spec from its records, less the choices that may not be made for this one."""
        return recorded

    def list_alternatives(self) -> Iterable[Fields]:
        """Changes that might make a refused spec work, the smallest first. The error names the first that does."""
        return ({name: None} for name in self.tuned_fields if getattr(self, name) is not None)

    # ---- Tracing, and the reference ----

    def trace_launches(self, program: ProgramTrace, symbols: Symbols) -> None:
        """Traces the kernels, each inside `with program.launch(...)`. The open fields have been filled in."""
        raise self._lacks("trace_launches(self, program, symbols)")

    @property
    def exports_other_sizes(self) -> bool:
        """Whether an exported launcher may serve other sizes and strides than its plan's. A class attribute will do.

        C++ cannot run `bind_arguments`, so set this once `program.require_at_most` holds all that the kernel relies on.
        """
        return False

    def name_plan(self, symbols: Symbols) -> str:
        """`plan.name`. By default it has the tuned fields and the target."""
        fields = [f"{name}_{_in_a_name(getattr(self, name))}" for name in self.tuned_fields]
        return "_".join([self.kernel_name, *fields, str(self.target)])

    def compute_reference(self, values: Mapping[str, np.ndarray], given: Arguments) -> Reference:
        """The results, by NumPy. `values` has a float64 copy of each array and number, and `lang` works on them."""
        raise self._lacks("compute_reference(self, values, given)")

    def _lacks(self, method: str) -> SpecError:
        return SpecError(f"{type(self).__name__} has no {method}; write one, as docs/operators.md shows.")


def bound_by(spec: OperatorBase, given: Arguments) -> Binding:
    """Its binding, in terms of the arrays in memory."""
    return with_parts(spec.kernel_name, spec.bind_arguments(given), given)


def check_class(spec: OperatorBase) -> None:
    """Refuses class attributes that an operator's author got wrong."""
    who, known = type(spec).__name__, attrs.fields_dict(type(spec))
    for attribute in ("operand_names", "constant_names", "integer_names", "exact_names", "tuned_fields"):
        if isinstance(names := getattr(spec, attribute), str):
            raise SpecError(f"{who}.{attribute} is a string; write a tuple, with a comma, as in ({names!r},).")
    for name in spec.tuned_fields:
        if name not in known:
            raise SpecError(
                f"{who}.tuned_fields lists {name!r}, but its fields are {', '.join(known)}; declare it, under "
                "@attrs.frozen(kw_only=True, repr=False)."
            )


def checked_fields(spec: OperatorBase, fields: object) -> Fields:
    """`fields` is what the operator gave as a choice or a candidate."""
    if not isinstance(fields, Mapping):
        raise SpecError(
            f"{type(spec).__name__} chose {fields!r}; choose_fields returns a dict of values for the open fields, and "
            "list_candidates a list of such dicts."
        )
    return fields


def _overridden(spec: OperatorBase, fields: Fields) -> list[str]:
    """The fields that the spec gives and `fields` would change. A part may have open fields of its own to fill."""
    given = {name: getattr(spec, name, None) for name in fields}
    return [
        name for name, value in given.items() if isinstance(value, int | float | str | tuple) and value != fields[name]
    ]


def fitting(spec: OperatorBase, candidates: Iterable[Fields] | None) -> Iterator[Fields]:
    """Those that agree with the fields that the spec gives, and then the others, less what they would change."""
    others = []
    for candidate in candidates or ():
        if changed := _overridden(spec, checked_fields(spec, candidate)):
            others.append({name: value for name, value in candidate.items() if name not in changed})
        else:
            yield candidate
    yield from others


def _in_a_name(value: object) -> str:
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)
