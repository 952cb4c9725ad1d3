"""Compiles many plans at once."""

import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, as_completed

from pytile.core.checks import is_int
from pytile.core.errors import SpecError
from pytile.core.status import StatusLine, progress_bar
from pytile.kernel.plan import Plan, kernel_of
from pytile.kernel.spec import KernelSpec


def precompile(plans: Iterable[Plan[KernelSpec]], jobs: int | None = None) -> None:
    """Compiles the distinct plans in parallel, so that their first calls, and those of their specs, need no compiler.

    `jobs` is by default the number of CPUs. A generator may go on tracing while the earlier plans compile. A terminal
    shows a progress bar. Needs no GPU; the binaries go to the disk cache, for other processes too.
    """
    if jobs is not None and not (is_int(jobs) and jobs > 0):
        raise SpecError(f"precompile got jobs={jobs!r}; pass a positive int, or leave it out for one to each CPU.")
    if not isinstance(plans, Iterable):
        raise SpecError(f"precompile got {plans!r}; pass a list of plans, as in [spec.plan(a, b)].")
    pool = ThreadPoolExecutor(jobs or os.cpu_count(), "pytile-compile")
    compiling: dict[tuple[str, str], Future[object]] = {}
    with StatusLine() as status:

        def show(done: int) -> None:
            status.show(f"compiling {progress_bar(done / len(compiling))} {done} of {len(compiling)}")

        try:
            for plan in plans:
                if not isinstance(plan, Plan):
                    raise SpecError(f"precompile got {plan!r} among its plans; make each by spec.plan(...).")
                kernel = kernel_of(plan)
                key = kernel.program.target.name, kernel.stored_source()
                if key not in compiling:
                    compiling[key] = pool.submit(kernel.compiled, kernel.program.target)
                    show(sum(future.done() for future in compiling.values()))
            for done, future in enumerate(as_completed(compiling.values()), 1):
                future.result()
                show(done)
        finally:
            pool.shutdown(cancel_futures=True)
