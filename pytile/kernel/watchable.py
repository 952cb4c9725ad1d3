"""The closed list: the library code that a trace may run unwatched, since its results follow from its arguments.

Whatever is written in Python needs no entry, as it can be read. What is neither readable nor listed is unwatchable.
"""

import collections
import contextlib
import dataclasses
import functools
import operator
import sys
import types
import typing
from collections.abc import Iterable

import attrs
import ml_dtypes
import numpy as np

from pytile.targets import Target

# Left out: what reads the world (open, input), the interpreter (globals, locals, vars, dir, eval, exec, id) or memory
# that nothing has written (np.empty). `print` only writes.
_BUILTINS = """
    abs all any ascii bin bool bytearray bytes callable chr classmethod complex delattr dict divmod enumerate filter
    float format frozenset getattr hasattr hash hex int isinstance issubclass iter len list map max min next object oct
    ord pow print property range repr reversed round set setattr slice sorted staticmethod str sum super tuple type zip
"""
_NUMPY = """
    all allclose amax amin any append arange argmax argmin argsort around array array_equal asarray ascontiguousarray
    atleast_1d broadcast_shapes broadcast_to can_cast clip concatenate convolve count_nonzero cumprod cumsum diag diff
    dot dtype einsum errstate expand_dims eye finfo flatnonzero flip frombuffer full full_like geomspace hstack identity
    iinfo indices interp isclose isin isscalar issubdtype linspace logspace max mean median meshgrid min moveaxis
    nan_to_num ndim ndindex nonzero ones ones_like outer pad polyval prod promote_types ravel ravel_multi_index repeat
    reshape result_type roll round searchsorted shape size sort squeeze stack std sum swapaxes take tile transpose tril
    triu unique unravel_index var vstack where zeros zeros_like
"""
_SOME_NAMES = {
    "builtins": _BUILTINS.split(),
    "numpy": _NUMPY.split(),
    "ml_dtypes": ["finfo", "iinfo"],
    "attr": ["evolve"],
    "abc": ["ABC", "ABCMeta", "abstractmethod"],
    "collections": ["ChainMap", "Counter", "OrderedDict", "UserDict", "UserList", "defaultdict", "deque", "namedtuple"],
    "contextlib": ["AbstractContextManager", "ExitStack", "closing", "contextmanager", "nullcontext", "suppress"],
    "copy": ["copy", "deepcopy"],
    "dataclasses": ["asdict", "astuple", "replace", "_dataclass_getstate", "_dataclass_setstate"],
    "fractions": ["Fraction"],
    # Wrapping a function with a cache is pure. A cache that outlives the trace is not, and is no listed kind.
    "functools": ["cache", "cached_property", "lru_cache", "partial", "partialmethod", "wraps"],
    "_functools": ["cmp_to_key", "reduce"],
    "types": ["GenericAlias", "SimpleNamespace"],
    "typing": ["Annotated", "Any", "Generic", "NamedTuple", "Protocol", "_ProtocolMeta", "cast"],
}
_WHOLE_MODULES = {
    "math",
    "cmath",
    "operator",
    "_operator",
    "itertools",
    "_bisect",
    "_heapq",
    "_struct",
    "enum",
    "numbers",
    "collections.abc",
}
# Not what times kernels, or reads files, devices or the environment. The list names what is safe, since a module that
# is forgotten then costs a trace at each call, and never a stale kernel.
_OWN_MODULES = """
    core fields layout targets ir lang quantization epilogue gemm ops torch runtime.arrays
    kernel.arguments kernel.binding kernel.constants kernel.decorator kernel.names kernel.operator kernel.spec
    kernel.symbols kernel.wrappers
"""
_OWN_PREFIXES = tuple(f"pytile.{module}." for module in _OWN_MODULES.split())

_NUMPY_SCALARS = {
    kind
    for module in (np, ml_dtypes)
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, np.generic)
}
_PYTHON_SCALARS = {bool, int, float, complex, str, bytes, range}
_SINGLETONS = {types.NoneType, types.EllipsisType, types.NotImplementedType}
# The types whose instances hold nothing that can change. A np.void may be a view of an array.
ATOMS = frozenset({object, *_PYTHON_SCALARS, *_SINGLETONS, *_NUMPY_SCALARS} - {np.void, np.record})
# The types that are written in C, but show all that an instance holds, by iteration or as its attributes.
SEQUENCES = (tuple, frozenset, list, set, collections.deque, bytearray)
MAPPINGS = (collections.OrderedDict, dict, types.MappingProxyType)
TRANSPARENT = frozenset({*ATOMS, *SEQUENCES, *MAPPINGS, collections.defaultdict, types.SimpleNamespace})
# The objects that do nothing but call, or hold, what is in some attributes.
HOLDERS: dict[type, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords", "__dict__"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}
GETTERS = (operator.attrgetter, operator.itemgetter, operator.methodcaller)
C_DESCRIPTORS = (
    types.MethodDescriptorType,
    types.ClassMethodDescriptorType,
    types.WrapperDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
)
TUPLE_FIELD = type(vars(collections.namedtuple("Sample", "field"))["field"])

# The library's functions that only call their `__wrapped__`.
_WRAPPERS = (
    contextlib.contextmanager(iter).__code__,
    vars(dataclasses.make_dataclass("Sample", []))["__repr__"].__code__,
)
_GENERIC: object = typing.Generic  # written in C from Python 3.12 on
_NUMPY_FUNCTION = type(np.concatenate)
_CACHED_FUNCTION = type(functools.cache(abs))
# Bits of a class's `__flags__`.
_IMMUTABLE_TYPE = 1 << 8
_HEAP_TYPE = 1 << 9


def _home(value: object) -> str | None:
    """The module that defined a function or a class. Its `__module__` is not enough, as `functools.wraps` copies it."""
    if type(value) is types.FunctionType:
        name = value.__globals__.get("__name__")
        return name if getattr(sys.modules.get(str(name)), "__dict__", None) is value.__globals__ else None
    if type(value) is types.BuiltinFunctionType and type(value.__self__) is types.ModuleType:
        return value.__self__.__name__
    if type(value) in (types.BuiltinFunctionType, _NUMPY_FUNCTION) or issubclass(type(value), type):
        name = str(value.__module__)
        return name if is_global_of(name, value) else None
    return None


def is_global_of(module: str, value: object) -> bool:
    namespace = getattr(sys.modules.get(module), "__dict__", {})
    return namespace.get(getattr(value, "__name__", None)) is value


def is_own(value: object) -> bool:
    """Whether it is a function or a class of pytile's own that a kernel may use."""
    return f"{_home(value)}.".startswith(_OWN_PREFIXES)


def is_own_cached_function(value: object) -> bool:
    """Whether it is a function of pytile's own, such as a pipeline's helper, under `functools.lru_cache`."""
    if type(value) is not _CACHED_FUNCTION:
        return False
    function = vars(value)["__wrapped__"]
    return is_own(function) and is_global_of(function.__module__, value)


def is_opaque(kind: type) -> bool:
    """Whether it is a class of pytile's whose instances no trace looks into, such as a spec's memo."""
    return vars(kind).get("is_opaque_to_traces") is True and str(_home(kind)).startswith("pytile.")


def is_listed(value: object) -> bool:
    """Whether it is a function or a class of a library, and reads nothing but its arguments."""
    if type(value) is np.ufunc:  # np.frompyfunc makes one of any function
        return is_global_of("numpy", value) and not value.__name__.endswith("(vectorized)")
    home = _home(value)
    if home is None:
        return False
    if isinstance(value, type) and issubclass(value, BaseException):
        return home in ("builtins", "dataclasses", "attr.exceptions")
    if home in _WHOLE_MODULES or (type(value) is type and value in _NUMPY_SCALARS):
        return value is not np.datetime64  # which can be made of "now"
    package = home.partition(".")[0]
    return getattr(value, "__name__", None) in _SOME_NAMES.get(package, ()) and is_global_of(package, value)


def is_wrapper(function: types.FunctionType) -> bool:
    return any(function.__code__ is code for code in _WRAPPERS)


def is_generated(function: types.FunctionType) -> bool:
    """Whether dataclasses, attrs or namedtuple wrote this method, to do nothing but read or set the fields."""
    code = function.__code__
    if function in (Target.__setattr__, Target.__delattr__):  # those of every frozen class of attrs
        return True
    if code.co_name == "__init__":  # it calls factories, converters and validators
        return False
    if code.co_qualname.startswith("__create_fn__.") or code.co_filename.startswith("<attrs generated"):
        return code.co_name in vars(object)
    return _home(function) == "collections" and code.co_qualname.startswith("namedtuple.")


def is_readable(kind: type) -> bool:
    """Whether a class was made by a class statement, so that all its behaviour is in its dict."""
    if not kind.__flags__ & _HEAP_TYPE or kind.__flags__ & _IMMUTABLE_TYPE:
        return False
    has_c_code = any(
        type(member) in C_DESCRIPTORS
        and member.__objclass__ is kind
        and type(member) is not types.MemberDescriptorType
        and name not in ("__dict__", "__weakref__")
        for name, member in vars(kind).items()
    )
    return not has_c_code


def is_own_record(kind: type) -> bool:
    """Whether it is one of pytile's frozen classes. attrs gives all such the same `__setattr__`."""
    return is_own(kind) and attrs.has(kind) and kind.__setattr__ is Target.__setattr__


def shows_its_state(kind: type) -> bool:
    """Whether this class adds nothing to an instance but items, slots and attributes."""
    return kind in TRANSPARENT or kind is _GENERIC or is_readable(kind)


def fixed_parts(value: object) -> Iterable[object] | None:
    """All that is in a value which cannot change; None for any other value."""
    kind = type(value)
    if kind is Target or (issubclass(kind, np.dtype) and typing.cast(np.dtype, value).names is None):
        return []
    if _home(kind) == "torch" and kind.__name__ in ("dtype", "device"):
        return []
    if kind in (types.BuiltinMethodType, types.MethodWrapperType):
        owner = typing.cast(types.BuiltinMethodType, value).__self__
        return None if owner is None or isinstance(owner, types.ModuleType) else [owner]
    if kind in C_DESCRIPTORS:
        return [typing.cast(types.MethodDescriptorType, value).__objclass__]
    if kind in GETTERS:
        return value.__reduce__()
    if kind in (types.GenericAlias, types.UnionType) or _home(kind) == "typing":  # an annotation
        return [typing.get_origin(value) if kind is not types.UnionType else None, *typing.get_args(value)]
    return None


def needs_reading(function: types.FunctionType) -> bool:
    """Whether its code has to be searched."""
    return not (is_own(function) or is_listed(function) or is_wrapper(function) or is_generated(function))
