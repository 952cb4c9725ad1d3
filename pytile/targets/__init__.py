"""The GPUs that pytile generates code for: finds a target by its name, or for a device."""

import attrs

from pytile.core.errors import SpecError
from pytile.targets import families
from pytile.targets.cards import NAMED_CARDS, USUAL_CARDS, card_like, nearest_card
from pytile.targets.target import FAMILY_OF, Target, bank_rules, instructions, interned, precision_on

__all__ = [
    "ACCEPTED_NAMES",
    "DEFAULT_TARGET",
    "TARGETS",
    "TARGET_NAMES",
    "Target",
    "bank_rules",
    "can_run",
    "compiler_architecture",
    "get_target",
    "instructions",
    "precision_on",
    "target_of_device",
    "target_on",
]

TARGET_NAMES = tuple(FAMILY_OF)  # the architectures
ACCEPTED_NAMES = (*TARGET_NAMES, *NAMED_CARDS)  # by `target=`


def get_target(name: str) -> Target:
    """The target for a card's name, or for an architecture on its usual card."""
    if not isinstance(name, str) or name not in ACCEPTED_NAMES:
        raise SpecError(f"target={name!r} is not one that pytile knows; choose from {', '.join(ACCEPTED_NAMES)}.")
    card = NAMED_CARDS.get(name) or USUAL_CARDS[name]
    return interned(card.architecture, card)


class _MainTargets(dict[str, Target]):
    def __missing__(self, name: str) -> Target:
        return get_target(name)


# Between them these have every feature and every matrix instruction, so they are what tests go through.
# Any other of TARGET_NAMES can be looked up here too.
TARGETS = _MainTargets(
    {name: get_target(name) for name in ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "sm_80", "sm_90")}
)
DEFAULT_TARGET = get_target("gfx942")


def target_of_device(
    architecture: str, compute_units: int, lds_bytes: int | None = None, memory_bytes: int = 0
) -> Target | None:
    """The target for a device's own card, or None if pytile cannot serve it. LDS is by default the architecture's."""
    if architecture in TARGET_NAMES:
        name = architecture
    elif architecture.startswith("sm_8"):  # such as Jetson's sm_87: sm_80's binaries run on every 8.x
        name = "sm_80"
    else:
        return None
    nearest = nearest_card(name, compute_units, memory_bytes)
    return interned(name, card_like(nearest, architecture, compute_units, lds_bytes or nearest.lds_bytes))


def can_run(device_target: Target, kernel_target: Target) -> bool:
    """Whether a device runs source that was traced for `kernel_target`: its family has all that the source may use.

    The source is then compiled for the device's architecture, never the kernel's: `compile_source(source,
    device_target)`. Whether a kernel's LDS fits is a question about that kernel, which `Device.load` asks.
    """
    return families.includes(device_target.family, kernel_target.family)


def target_on(device_target: Target, name: str) -> Target:
    """What to trace for when a spec names its target and the arrays are on a device.

    It has the named family and the device's card, with no more LDS than either has. If the device cannot run that
    family, it is the named target on its usual card.
    """
    named = get_target(name)
    if not can_run(device_target, named):
        return named
    lds_bytes = min(device_target.lds_bytes, named.lds_bytes)
    return interned(named.name, attrs.evolve(device_target.card, lds_bytes=lds_bytes))


def compiler_architecture(target: Target) -> str:
    """The architecture as compilers want it. wgmma, and moving registers between roles, need NVIDIA's suffix "a"."""
    return f"{target.name}a" if target.has("tma") else target.name
