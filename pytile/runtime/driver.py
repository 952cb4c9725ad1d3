"""What a GPU offers, whichever vendor's driver is behind it."""

import abc
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, Protocol

from pytile.core.errors import DeviceError
from pytile.ir.values import TensorMap
from pytile.runtime.tensor_maps import EncodedMap
from pytile.targets import TARGET_NAMES, Target, get_target

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

SPAWN_ADVICE = (
    "A process that was forked after its parent used the GPU cannot use it; "
    'start workers with multiprocessing.get_context("spawn").'
)


Launch = Callable[[int, int, int, int], None]  # of a stream, and the grid along x, y and z


class Handle(Protocol):
    """A driver's name for a module, a kernel, an event or a piece of memory, as its bindings wrap it."""

    def __int__(self) -> int: ...


class Status(Protocol):
    """What the bindings of either vendor return first from every call. It is 0, and false, for success."""

    @property
    def name(self) -> str: ...

    def __int__(self) -> int: ...


class Device(abc.ABC):
    """One GPU. Addresses and streams are ints, and stream 0 is the default one.

    Every method works from any thread, whichever device is current, and leaves the current device as it was.
    """

    name: str
    ordinal: int
    target: Target  # for its own card
    compute_units: int
    lds_bytes: int  # the most that one block may have
    memory_bytes: int = sys.maxsize

    _started: ClassVar[bool] = False  # this process, or an ancestor, has started a driver
    is_forked: ClassVar[bool] = False  # it was an ancestor, so no GPU can be used

    def __init__(self, ordinal: int) -> None:
        self.refuse_if_forked()
        self.ordinal = ordinal
        # Never unloaded, since a captured graph may launch from one at any time.
        self._modules: dict[bytes, Handle] = {}
        self._loading = threading.Lock()

    def __repr__(self) -> str:
        return f"<Device {self.ordinal}: {self.name}, {self.target}>"

    def driver_version(self) -> str:
        """As a report of a bug should give it."""
        return "unknown"

    def load(self, binary: bytes, name: str, lds_bytes: int) -> Handle:
        """The handle of a kernel that will be launched with up to `lds_bytes` of dynamic LDS."""
        self.refuse_if_forked()  # before the lock, which the parent may have held
        if lds_bytes > self.lds_bytes:
            raise DeviceError(
                f"Kernel {name} needs {lds_bytes} bytes of LDS, but a block on {self.name} may have {self.lds_bytes}; "
                "use a smaller block tile or fewer stages."
            )
        with self._loading:
            if binary not in self._modules:
                self._modules[binary] = self._load_module(binary)
            return self._get_function(self._modules[binary], name, lds_bytes)

    @abc.abstractmethod
    def launcher(
        self, function: Handle, threads: int, lds_bytes: int, arguments: int, starts_early: bool = False
    ) -> Launch:
        """A function that queues the kernel, for one thread's use.

        `arguments` is the address of an array of pointers to values, which each launch copies before it returns.
        A kernel that `starts_early` itself waits for the one before it, and so may start before that ends.
        """

    def tensor_map(self, form: TensorMap) -> EncodedMap:
        """An argument for a kernel that copies by TMA, still to be filled."""
        raise DeviceError(f"{self.name} has no TMA.")

    @abc.abstractmethod
    def allocate(self, nbytes: int) -> int: ...

    def free(self, address: int) -> None:
        """Does nothing in a forked child, whose finalizers would otherwise fail on memory that is the parent's."""
        if not self.is_forked:
            self._free(address)

    @abc.abstractmethod
    def to_device(self, device_address: int, host_address: int, nbytes: int) -> None:
        """Returns once work on any stream would see the bytes."""

    @abc.abstractmethod
    def to_host(self, host_address: int, device_address: int, nbytes: int) -> None:
        """Returns once the bytes have arrived. Waits for the default stream only, so synchronize any other first."""

    @abc.abstractmethod
    def synchronize(self, stream: int) -> None: ...

    def time(self, call: Callable[[], object], stream: int) -> float:
        """The seconds, by the device's clock, that the work which `call` queues on the stream takes."""
        with self._event() as start, self._event() as end:
            self._record(start, stream)
            call()
            self._record(end, stream)
            return self._milliseconds(start, end) / 1000

    def order(self, first: int, then: int) -> None:
        """Makes the stream `then` wait for what is now queued on `first`."""
        with self._event() as event:
            self._record(event, first)
            self._wait(then, event)

    def keep_until_done(self, owners: object, stream: int) -> None:
        """Holds a reference until the work that is now on the stream has ended, without making the caller wait."""
        stack = contextlib.ExitStack()
        event = stack.enter_context(self._event())
        self._record(event, stream)

        def release(_owners: object) -> None:
            with stack:
                self._milliseconds(event, event)

        self._releaser.submit(release, owners)

    @functools.cached_property
    def _releaser(self) -> "ThreadPoolExecutor":
        from concurrent.futures import ThreadPoolExecutor  # slow to import, and seldom needed

        return ThreadPoolExecutor(1, "pytile-release")

    @abc.abstractmethod
    def _wait(self, stream: int, event: Handle) -> None: ...

    @abc.abstractmethod
    def _load_module(self, binary: bytes) -> Handle: ...

    @abc.abstractmethod
    def _get_function(self, module: Handle, name: str, lds_bytes: int) -> Handle: ...

    @abc.abstractmethod
    def _free(self, address: int) -> None: ...

    @abc.abstractmethod
    def _event(self) -> contextlib.AbstractContextManager[Handle]: ...

    @abc.abstractmethod
    def _record(self, event: Handle, stream: int) -> None: ...

    @abc.abstractmethod
    def _milliseconds(self, start: Handle, end: Handle) -> float:
        """Waits for `end`."""

    def refuse_if_forked(self) -> None:
        if self.is_forked:
            raise DeviceError(SPAWN_ADVICE)

    def note_driver_started(self, count: int, vendor: str) -> None:
        """Notes that forked children can no longer use a GPU, and checks the ordinal against the driver's count."""
        Device._started = True
        if not 0 <= self.ordinal < count:
            raise DeviceError(f"There is no {vendor} GPU {self.ordinal}: {count} are visible, numbered from 0.")


def unsupported_card(what_it_is: str, vendor: str) -> DeviceError:
    known = ", ".join(name for name in TARGET_NAMES if get_target(name).vendor == vendor)
    return DeviceError(f"{what_it_is}, but pytile supports {known}.")


def _after_fork() -> None:
    Device.is_forked = Device._started


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_after_fork)
