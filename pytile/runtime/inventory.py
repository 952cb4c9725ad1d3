"""Says which GPU `find_device` would open, without starting its driver: that is slow, and no forked child could use it.

The kernel's topology lists AMD's cards, and NVML lists NVIDIA's. Where all are alike, their order does not matter. Any
other case (mixed cards, MIG, cards that are picked by UUID) is left to the driver itself, in a process of its own.
"""

import ctypes
import functools
import importlib.util
import os
import sys
from pathlib import Path

from pytile.runtime.device import find_device
from pytile.runtime.hip import find_runtime
from pytile.runtime.libraries import package_dir
from pytile.targets import Target, target_of_device

_DEVICES = Path("/dev")
_TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")
# With these, a driver shows something other than the hardware.
_AMD_OVERRIDES = ("HSA_OVERRIDE_GFX_VERSION", "HSA_CU_MASK", "ROC_GLOBAL_CU_MASK", "GPU_ENABLE_WGP_MODE")
_NVIDIA_OVERRIDES = ("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",)
_FIRST_RDNA = 10  # as the major version of an architecture
# The cores of a multiprocessor, since NVML counts only cores.
_CORES = {"sm_80": 64} | dict.fromkeys(("sm_86", "sm_89", "sm_90", "sm_100", "sm_103", "sm_120", "sm_121"), 128)
_ASK_THE_DRIVER = """
import sys
sys.path[:] = sys.argv[1:]
from pytile.runtime.device import find_device
device = find_device()
print("card:")
if device:
    print(device.target.card.architecture, device.compute_units, device.lds_bytes, device.memory_bytes)
"""


class _Undecided(Exception):
    """Only the driver can tell."""


@functools.cache
def first_target() -> Target | None:
    """The same object as `find_device().target`, or None if there is no such device."""
    try:
        return _amd_card() or _nvidia_card()
    except _Undecided:
        return _card_by_the_driver()


def _output_of(*arguments: str) -> str:
    """Of another Python. Raises OSError if it fails."""
    import subprocess  # slow to import, and needed only beside a GPU

    result = subprocess.run([sys.executable, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode:
        raise ChildProcessError(result.stderr)
    return result.stdout


def _card_by_the_driver() -> Target | None:
    try:
        output = _output_of("-c", _ASK_THE_DRIVER, *map(str, sys.path))
    except OSError:  # the right target matters more than a later fork
        device = find_device()
        return device.target if device else None
    answer = output.rpartition("card:")[2].split()
    if not answer:
        return None
    architecture, *sizes = answer
    return target_of_device(architecture, *map(int, sizes))


def _only_kind(cards: list[Target], overrides: tuple[str, ...], filters: tuple[str, ...]) -> Target:
    """`filters` are the variables that list the visible cards, each among those that the one before has left."""
    count = len(cards)
    if len(set(cards)) != 1 or any(name in os.environ for name in overrides):
        raise _Undecided
    for listed in (os.environ[name].split(",") for name in filters if name in os.environ):
        if len(set(listed)) < len(listed) or not set(listed) <= set(map(str, range(count))):
            raise _Undecided
        count = len(listed)
    return cards[0]


def _amd_card() -> Target | None:
    has_interface = (_DEVICES / "kfd").exists() or (_DEVICES / "dxg").exists()  # the latter under WSL
    if not (has_interface and package_dir("hip") and find_runtime()):
        return None
    if not os.access(_DEVICES / "kfd", os.R_OK | os.W_OK):
        raise _Undecided
    cards = [card for node in _TOPOLOGY.glob("*") if (card := _amd_node(node))]
    filters = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
    return _only_kind(cards, _AMD_OVERRIDES, filters)


def _properties(folder: Path) -> dict[str, int]:
    """Empty where they cannot be read."""
    try:
        words = (folder / "properties").read_text().split()
    except OSError:
        return {}
    return dict(zip(words[::2], map(int, words[1::2])))


def _amd_node(node: Path) -> Target | None:
    """None for a CPU, and for a GPU that a container has not been given."""
    properties = _properties(node)
    if not properties.get("simd_count"):
        return None
    if not os.access(_DEVICES / "dri" / f"renderD{properties.get('drm_render_minor')}", os.R_OK | os.W_OK):
        return None
    version = properties.get("gfx_target_version", 0)  # gfx90a is 90010
    major, minor, step = version // 10000, version // 100 % 100, version % 100
    units = properties["simd_count"] // properties["simd_per_cu"]
    if major >= _FIRST_RDNA:
        units //= 2  # HIP counts pairs
    banks = [_properties(bank).get("size_in_bytes", 0) for bank in node.glob("mem_banks/*")]
    return _known(f"gfx{major}{minor:x}{step:x}", units, max(banks, default=0))


def _known(architecture: str, compute_units: int, memory_bytes: int = 0) -> Target:
    target = target_of_device(architecture, compute_units, memory_bytes=memory_bytes)
    if target is None:
        raise _Undecided
    return target


def _nvidia_card() -> Target | None:
    try:
        ctypes.CDLL("libcuda.so.1")  # loading it starts nothing
        has_bindings = importlib.util.find_spec("cuda.bindings") is not None
    except (OSError, ImportError):
        return None
    if not has_bindings or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    try:
        listing = _output_of("-I", "-S", str(Path(__file__).with_name("nvml_worker.py")))
    except OSError:  # there is no NVML, or an old one
        raise _Undecided from None
    cards = [_nvml_card(*map(int, line.split())) for line in listing.splitlines()]
    return _only_kind(cards, _NVIDIA_OVERRIDES, ("CUDA_VISIBLE_DEVICES",))


def _nvml_card(major: int, minor: int, cores: int, mig: int) -> Target:
    architecture = f"sm_{major}{minor}"
    if mig or architecture not in _CORES:
        raise _Undecided
    units, left_over = divmod(cores, _CORES[architecture])
    if left_over or not units:
        raise _Undecided
    return _known(architecture, units)
