"""The `pytile` command."""

import argparse
import contextlib
import itertools
import logging
import math
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import pytile as pt
from pytile import cli_arguments, cli_files
from pytile.kernel.decorator import Kernel
from pytile.runtime import cache
from pytile.runtime.compilers import find_compiler
from pytile.runtime.device import describe, get_device
from pytile.targets import ACCEPTED_NAMES, TARGET_NAMES, get_target
from pytile.tuning.search import check_tunable

_Command = Callable[[argparse.Namespace], int | None]  # it may return the exit status
_LONGEST_WAIT_SECONDS = 10**6  # the system counts a wait in milliseconds, with 32 bits


def _print_devices(vendor: str) -> None:
    for ordinal in itertools.count():
        try:
            device = get_device(vendor, ordinal)
        except pt.DeviceError as error:
            if ordinal == 0:
                print(f"  {vendor}: {error}")
            return
        print(f"  {vendor} {ordinal}: {describe(device)}")


def _print_compilers() -> None:
    by_answer: dict[str, list[str]] = {}
    for name in TARGET_NAMES:
        try:
            answer = find_compiler(get_target(name)).name
        except pt.CompileError as error:
            reasons = str(error).splitlines()[1:] or [str(error)]  # the first of several lines names the target
            answer = "\n  ".join(["none", *reasons])
        by_answer.setdefault(answer, []).append(name)
    for answer, names in by_answer.items():
        print(f"  {', '.join(names)}: {answer}")


def _cache_usage() -> str:
    count, nbytes = cache.usage()
    return f"{cache.cache_dir()}: {count} entries, {nbytes / 2**20:.1f} of {cache.limit_bytes() / 2**20:.0f} MiB"


def _info(options: argparse.Namespace) -> None:
    print(f"pytile {pt.__version__}, on Python {sys.version.split()[0]}\n\nDevices")
    _print_devices("amd")
    _print_devices("nvidia")
    print("\nCompilers")
    _print_compilers()
    print(f"\nCache\n  {_cache_usage()}")


def _cache(options: argparse.Namespace) -> None:
    if options.action == "clear":
        cache.clear()
    print(_cache_usage())


def _plan(options: argparse.Namespace) -> pt.Plan[pt.KernelSpec]:
    spec = cli_files.load(options.spec, options.target)
    return spec.plan(**cli_arguments.for_a_plan(spec, options.arguments))


def _show(options: argparse.Namespace) -> None:
    plan = _plan(options)
    if options.what != "resources":
        print(plan.compile().assembly if options.what == "assembly" else getattr(plan, options.what))
        return
    compiled = plan.compile()
    print(f"{plan.name}\ngrid {plan.grid}, block {plan.block}, {plan.workspace_bytes} bytes of workspace")
    used = compiled.resources
    print(
        f"{compiled.compiler}: {used.registers} registers, {used.spills} bytes spilled, {used.lds_bytes} bytes of LDS"
    )


def _explain(options: argparse.Namespace) -> None:
    print(_plan(options).explain())


def _on_arrays(spec: pt.KernelSpec, options: argparse.Namespace) -> dict[str, object]:
    keywords = cli_arguments.parsed(spec, options.arguments)
    get_device()  # so that a missing GPU is told before any array is made
    return cli_arguments.filled(spec, keywords)


def _bench(options: argparse.Namespace) -> None:
    spec = cli_files.load(options.spec, None)
    keywords = _on_arrays(spec, options)
    print(f"{spec.plan(**keywords).name}\n{pt.benchmark(spec, **keywords)}")


def _tune(options: argparse.Namespace) -> None:
    spec = cli_files.load(options.spec, None)
    check_tunable(spec)
    keywords = _on_arrays(spec, options)
    tuned = pt.tune(spec, budget=options.budget, records=options.records, **keywords)
    try:
        default = str(pt.benchmark(spec, **keywords))
    except Exception as error:  # a kernel's default may be among the candidates that were left out
        default = f"it cannot run ({type(error).__name__})"
    print(f"# default: {default}")
    print(f"# tuned: {pt.benchmark(tuned, **keywords)}")
    name = options.spec.rpartition(":")[2]
    print(f"{name}.replace(constants={tuned.constants})" if isinstance(tuned, Kernel) else tuned)


def _selftest(options: argparse.Namespace) -> int:
    from pytile.selftest import command  # it imports every operator

    if not 0 < options.limit < math.inf or options.jobs < 1:
        raise pt.SpecError(
            f"--limit is {options.limit:g} and --jobs is {options.jobs}; both must be positive and finite."
        )
    chosen = command.Options(
        patterns=options.arguments,
        report=options.report,
        has_timing=options.timing,
        limit_seconds=min(options.limit, _LONGEST_WAIT_SECONDS),
        jobs=options.jobs,
    )
    if options.list:
        print("\n".join(command.list_cases(chosen)))
        return 0
    return 1 if command.selftest(chosen).failures() else 0


def _add_selftest_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("arguments", nargs="*", metavar="CASE", help="such as gemm, softmax/backward or '*float8*'; by default all")
    add("--list", action="store_true", help="print the names of the cases, and run none")
    add("--no-timing", dest="timing", action="store_false", help="only check, as on an emulator")
    add("--report", type=Path, default="pytile-selftest.md", metavar="FILE", help="%(default)s by default")
    add("--limit", type=float, default=180, metavar="SECONDS", help="for each case; %(default)s by default")
    jobs = max(1, min(4, (os.cpu_count() or 1) // 2))
    add("--jobs", type=int, default=jobs, metavar="N", help="processes that check at once; %(default)s here")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pytile", description="Looks at kernels, and at what they need.")
    parser.add_argument("--version", action="version", version=pt.__version__)
    parser.add_argument("-v", "--verbose", action="count", default=0, help="log compiles; twice, launches too")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: _Command, about: str, takes_spec: bool = False) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=about, description=about)
        own.set_defaults(run=run)
        if takes_spec:
            own.add_argument(
                "spec", metavar="FILE:SPEC", help="a Python file, which is run, and a spec or kernel in it"
            )
            own.add_argument("arguments", nargs="*", metavar="ARGUMENT", help=cli_arguments.HELP)
        return own

    command("info", _info, "list the devices, the compilers and the cache, and say what to install")
    show = command("show", _show, "print a kernel; needs no GPU", takes_spec=True)
    show.add_argument("--what", choices=("source", "ir", "assembly", "resources"), default="source")
    explain = command("explain", _explain, "say why a kernel is as fast as it is; needs no GPU", takes_spec=True)
    for own in (show, explain):
        own.add_argument("--target", choices=ACCEPTED_NAMES, help="by default the spec's, the GPU's, or gfx942")
    command("bench", _bench, "time a kernel on random arrays", takes_spec=True)
    tune = command(
        "tune", _tune, "choose open fields or constants by timing candidates on random arrays", takes_spec=True
    )
    tune.add_argument("--budget", type=float, default=30, metavar="SECONDS", help="30 by default")
    tune.add_argument("--records", default=True, metavar="FILE", help="by default tuning.json in the cache directory")
    _add_selftest_options(
        command("selftest", _selftest, "check and time every operator on the GPU, and write a report")
    )
    cached = command("cache", _cache, "show the cache of compiled kernels, or clear it")
    cached.add_argument("action", nargs="?", choices=["clear"])
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, rest = parser.parse_known_args(argv)  # arguments may follow options too
    if rest and (not hasattr(options, "arguments") or any(text.startswith("-") for text in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.arguments = [*getattr(options, "arguments", ()), *rest]
    if options.verbose:
        logging.basicConfig(format="%(name)s: %(message)s")
        logging.getLogger("pytile").setLevel(logging.INFO if options.verbose == 1 else logging.DEBUG)
    try:
        path = options.spec.rpartition(":")[0] if hasattr(options, "spec") else None
        with contextlib.nullcontext() if path is None else cli_files.running(path):
            return options.run(options) or 0
    except pt.PytileError as error:
        logging.getLogger("pytile").debug("the whole traceback:", exc_info=True)
        print(f"pytile: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        sys.stdout = None
    return 0
