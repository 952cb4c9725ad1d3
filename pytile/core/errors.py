"""Every exception that pytile raises on purpose."""


class PytileError(Exception):
    """The base of all of pytile's errors."""


class SpecError(PytileError, ValueError):
    """A spec, a kernel or its arguments break a rule. Nothing has been written."""

    @property
    def reasons(self) -> list[str]:
        """One entry for each broken rule."""
        return [str(reason) for reason in self.args]

    def __str__(self) -> str:
        return "\n".join(self.reasons)


class CompileError(PytileError):
    """No compiler was found, or it rejected the source."""


class DeviceError(PytileError):
    """No GPU was found, or its driver reported a failure."""


class SimulationError(PytileError):
    """The simulator found a bug in the kernel."""


class RaceError(SimulationError):
    """Two accesses touch the same memory, one writes, and nothing orders them."""


class OutOfBoundsError(SimulationError):
    """An access lies outside its buffer, or is misaligned."""


class UninitializedError(SimulationError):
    """A value is read, or returned, that nothing wrote."""


class DeadlockError(SimulationError):
    """Some threads would wait for ever."""
