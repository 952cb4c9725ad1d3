"""The file of tuning results. docs/tuning.md has its format, of which every released version must stay readable."""

import json
import os
import shutil
import types
from pathlib import Path
from typing import TypeAlias, TypedDict, TypeVar, cast

import attrs
import numpy as np

import pytile
from pytile.core.errors import SpecError
from pytile.kernel.arguments import NUMBER, Arguments, Constant, described_in
from pytile.kernel.spec import KernelSpec
from pytile.kernel.wrappers import Wrapped
from pytile.runtime.arrays import ArrayLayout
from pytile.runtime.device import Device
from pytile.tuning.released_names import names_used_by

_FORMAT, _VERSION = "pytile-tuning", 1
_MEMBERS: dict[str, type | types.UnionType] = {
    "device": dict,
    "spec": dict,
    "arguments": dict,
    "fields": dict,
    "seconds": int | float,
    "budget": int | float,
}
Json: TypeAlias = "dict[str, Json] | list[Json] | int | str | None"
Spec = TypeVar("Spec", bound=KernelSpec)


class Key(TypedDict):
    device: dict[str, Json]
    spec: Json
    arguments: dict[str, Json]


class Record(Key):
    fields: dict[str, Json]
    seconds: float
    budget: float


class _File(TypedDict):
    format: str
    version: int
    records: list[Record]


def _plain(value: object) -> Json:
    """As JSON that is the same in every process and release. Code is told apart only by the names that it uses."""
    if isinstance(value, ArrayLayout):
        strides = [stride if length > 1 else 0 for length, stride in zip(value.shape, value.strides)]
        return {"dtype": value.dtype.name, "shape": [*value.shape], "strides": [*strides], "alignment": value.alignment}
    if isinstance(value, Wrapped):
        return {"form": _plain(value.form), **{f"array {part}": _plain(each) for part, each in value.layouts.items()}}
    if isinstance(value, Constant):
        return _plain(value.value)
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    if isinstance(value, types.FunctionType):
        return {"function": value.__name__, "uses": [*names_used_by(value)]}
    if attrs.has(type(value)):
        return {"type": type(value).__name__, **_plain_fields(cast(attrs.AttrsInstance, value))}
    if value is NUMBER or isinstance(value, np.dtype | np.generic | float):
        return str(value)
    return value if isinstance(value, int | str | None) else {"type": type(value).__name__}


def _plain_fields(value: attrs.AttrsInstance) -> dict[str, Json]:
    """Defaults are left out, so that a new field does not change old keys."""
    fields = [f for f in attrs.fields(type(value)) if f.init and f.repr and getattr(value, f.name) != f.default]
    return {field.alias: _plain(getattr(value, field.name)) for field in fields}


def key_of(device: Device, spec: KernelSpec | dict[str, Json], arguments: Arguments) -> Key:
    """`spec` may be a description of one."""
    return {
        "device": {"name": device.name, "target": device.target.name, "compute_units": device.compute_units},
        "spec": spec if isinstance(spec, dict) else _plain(spec),
        "arguments": {name: _plain(value) for name, value in described_in(arguments).items()},
    }


def record_of(key: Key, tuned: KernelSpec, seconds: float, budget: float) -> Record:
    fields = {name: value for name, value in _plain_fields(tuned).items() if name in tuned.tuned_fields}
    return {**key, "fields": fields, "seconds": seconds, "budget": budget}


def _filled(given: object, value: Json) -> object:
    """Only what is open is filled in. Names are looked up among pytile's parts, and nothing is evaluated."""
    if not isinstance(value, dict):
        return value if given is None else given
    name, fields = value.get("type"), {key: item for key, item in value.items() if key != "type"}
    if given is None:
        home = pytile.ops if name in pytile.ops.__all__ else pytile
        if not isinstance(name, str) or name not in home.__all__ or not attrs.has(getattr(home, name)):
            raise SpecError(f"pytile has no part called {name!r}.")
        return getattr(home, name)(**{key: _filled(None, item) for key, item in fields.items()})
    if name != type(given).__name__ or not attrs.has(type(given)):
        return given
    filled = {key: _filled(getattr(given, key, None), item) for key, item in fields.items()}
    return attrs.evolve(given, **filled)  # type: ignore[misc]  # attrs.has has said so


def applied(record: Record, spec: Spec) -> Spec:
    if others := record["fields"].keys() - set(spec.tuned_fields):
        raise SpecError(f"{min(others)!r} is no field that is tuned.")
    try:
        return spec.replace(**{name: _filled(getattr(spec, name), value) for name, value in record["fields"].items()})
    except TypeError as error:
        raise SpecError(str(error)) from None


def unusable(path: Path, reason: str) -> SpecError:
    return SpecError(
        f"the tuning records in {path} cannot be used: {reason.rstrip('.')}. The file is left as it is; mend or move "
        "it, or pass another as records=."
    )


def _read(path: Path) -> _File:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {"format": _FORMAT, "version": _VERSION, "records": []}
    except OSError as error:
        raise unusable(path, str(error.strerror)) from None
    except (ValueError, RecursionError) as error:
        raise unusable(path, f"the JSON is damaged ({error})") from None
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise unusable(path, f'it lacks "format": "{_FORMAT}"')
    if isinstance(version := content.get("version"), int) and version > _VERSION:
        raise unusable(path, f"a newer pytile wrote them in version {version}, and this one reads {_VERSION}; upgrade")
    if version != _VERSION or not isinstance(content.get("records"), list):
        raise unusable(path, f'it needs "version": {_VERSION} and a list of "records"')
    for number, record in enumerate(content["records"], 1):
        for name, kind in _MEMBERS.items():
            if not isinstance(record, dict) or not isinstance(record.get(name), kind):
                raise unusable(path, f'"{name}" of record {number} is missing or damaged')
    return cast(_File, content)


def _matches(record: Record, key: Key) -> bool:
    # A card's name settles its target, whose own name may differ by release: an sm_89 was recorded as "sm_80".
    is_the_card = all(record["device"].get(name) == key["device"][name] for name in ("name", "compute_units"))
    return is_the_card and record["spec"] == key["spec"] and record["arguments"] == key["arguments"]


def _served_before_direct_kernels(record: Record, key: Key) -> bool:
    """A convolution that names the implicit GEMM has `direct=False`, which the first release's keys could not say."""
    spec = key["spec"]
    if not isinstance(spec, dict) or spec.get("direct") is not False or record["fields"].get("direct"):
        return False
    return _matches(record, {**key, "spec": {name: value for name, value in spec.items() if name != "direct"}})


def find(path: Path, key: Key) -> Record | None:
    records = _read(path)["records"]
    found = (record for test in (_matches, _served_before_direct_kernels) for record in records if test(record, key))
    return next(found, None)


def merge(path: Path, new: Record, outdated: Record | None = None) -> None:
    """Writers take turns by a lock that dies with its process. Readers need none, as the file is replaced by rename.

    Of two records for one key the longer search stays, unless it is the `outdated` one.
    """
    import fcntl  # Windows lacks it, and only reads records, as it cannot launch

    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(f"{path}.lock", "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        content = _read(path)
        rivals = [new, *(record for record in content["records"] if _matches(record, new) and record != outdated)]
        kept = max(rivals, key=lambda record: (record["budget"], -record["seconds"]))
        content["records"] = [*(record for record in content["records"] if not _matches(record, new)), kept]
        temporary = Path(f"{path}.tmp")
        try:
            with temporary.open("w", encoding="utf-8") as file:
                print(json.dumps(content, indent=1), file=file, flush=True)
                os.fsync(file.fileno())
            if path.exists():
                shutil.copymode(path, temporary)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
