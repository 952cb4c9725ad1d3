"""Finds GPUs."""

import functools

from pytile.core.errors import DeviceError
from pytile.runtime.cuda import CudaDevice
from pytile.runtime.driver import Device
from pytile.runtime.hip import HipDevice

__all__ = ["Device", "describe", "find_device", "get_device", "is_driver_started"]

_VENDORS = {"amd": HipDevice, "nvidia": CudaDevice}
_devices: dict[tuple[str | None, int], Device] = {}


def get_device(vendor: str | None = None, ordinal: int = 0) -> Device:
    """One of "amd"'s or "nvidia"'s GPUs, or with no vendor, of whichever is present. Always the same object."""
    key = vendor, ordinal
    return _devices.get(key) or _devices.setdefault(key, _open(vendor, ordinal))


@functools.cache
def find_device() -> Device | None:
    """The first GPU, or None if there is none that pytile can use. `get_device` says why."""
    try:
        return get_device()
    except DeviceError:
        return None


def is_driver_started() -> bool:
    """Whether pytile has opened a GPU in this process, or in one that it was forked from."""
    return bool(_devices)


def describe(device: Device) -> str:
    target = device.target
    units = f"{target.compute_units} compute units"
    if target.card.chiplets > 1:
        units += f" on {target.card.chiplets} chiplets"
    return f"{device.name}, {target} ({target.family}), {units}, {target.lds_bytes // 1024} KiB of LDS for a block"


def _open(vendor: str | None, ordinal: int) -> Device:
    if vendor in _VENDORS:
        return _VENDORS[vendor](ordinal)
    if vendor is not None:
        raise DeviceError(f"vendor={vendor!r}, but it must be 'amd', 'nvidia' or None.")
    reasons = ""
    for name in _VENDORS:
        try:
            return get_device(name, ordinal)
        except DeviceError as error:
            reasons += f"\n  {name}: {error}"
    raise DeviceError(f'No usable GPU was found; mode="sim" needs none.{reasons}')
