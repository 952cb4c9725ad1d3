"""The records of a `@pytile.kernel`.

A name says little, since users edit their kernels, and a kernel may read any helper or variable. So a record holds a
digest of the very GPU code that was checked, and serves only while its constants still give that code.
"""

import hashlib
import inspect
import types

from pytile.core.errors import SpecError
from pytile.ir.values import TensorMap
from pytile.kernel.call import Call
from pytile.kernel.decorator import reference_of
from pytile.tuning.candidates import Candidates, kernel_in, spelt
from pytile.tuning.race import Timed
from pytile.tuning.records import Json, Key, Record, key_of

_DIGITS = 32


def _digest(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:_DIGITS]


def _outline(value: object) -> object:
    """A function's bytecode, names and literals, without its file and its lines."""
    if isinstance(value, types.FunctionType):
        return _outline(value.__code__)
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, [*map(_outline, value.co_consts)]
    return sorted(map(spelt, value)) if isinstance(value, frozenset) else spelt(value)


def _trace_digest(call: Call) -> str:
    """Of the source, and of what the host works out for a launch, which the source does not show."""
    launch = call.kernel.program.main
    tensor_maps = [each for each in launch.parameters if isinstance(each, TensorMap)]
    maps = [(each.tensor.name, each.start, each.lengths, each.strides, each.box, each.swizzle) for each in tensor_maps]
    return _digest([call.kernel.stored_source(), launch.grid, maps])


def key_for(candidates: Candidates, first: Call) -> Key:
    """`first` is the first candidate that is not refused. Its trace tells apart kernels that capture other values."""
    spec = candidates.spec
    reference = reference_of(spec)
    assert reference
    described: dict[str, Json] = {
        "type": "Kernel",
        "function": spec.kernel_name,
        "code": _digest([_outline(spec.function), _outline(inspect.unwrap(reference)), spec.tolerance]),
        "trace": _trace_digest(first),
        "tune": {name: [*map(spelt, values)] for name, values in candidates.open.items()},
        "constants": {name: spelt(value) for name, value in candidates.given.items()},
    }
    return key_of(first.device, described, candidates.passed.arguments)


def record_of(key: Key, candidates: Candidates, winner: Timed, budget: float) -> Record:
    constants = kernel_in(winner.call).constants or {}
    chosen: Json = {name: spelt(constants[name]) for name in candidates.open}
    fields: dict[str, Json] = {"constants": chosen, "trace": _trace_digest(winner.call)}
    return {**key, "fields": fields, "seconds": winner.seconds, "budget": budget}


def recorded_call(record: Record, candidates: Candidates) -> Call | None:
    """None if the winner's code has changed. Values are looked up among the candidates, and nothing is evaluated."""
    constants = record["fields"].get("constants")
    choices = [each for each in candidates.choices() if {name: spelt(each[name]) for name in each} == constants]
    if not choices:
        raise SpecError(f"{constants!r} is none of the candidates.")
    calls = filter(None, map(candidates.traced, choices))  # several, if they are spelt alike, as lambdas are
    return next((call for call in calls if _trace_digest(call) == record["fields"].get("trace")), None)
