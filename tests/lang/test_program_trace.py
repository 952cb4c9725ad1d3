"""What an operator builds its launches with."""

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.core.evaluation import evaluate
from pytile.core.index import Var
from pytile.lang.trace import ProgramTrace, program_of
from pytile.targets import get_target

N = Var("n", 0, 1000)


@pytest.fixture
def program():
    return ProgramTrace(get_target("gfx942"), frozenset({N}))


def refusals(program, n):
    values = [(limit, evaluate(limit.value, {N: n})) for limit in program_of(program).limits]
    return [limit.reason.format(value) for limit, value in values if value > limit.most]


def test_a_limit_names_its_value_and_keeps_other_braces(program):
    program.require_at_most(2 * N, 10, "{} is over {most} and {0}; {{}} }{")
    assert refusals(program, 5) == []
    assert refusals(program, 6) == ["12 is over {most} and {0}; {12} }{"]


def test_a_limit_on_what_only_the_kernel_knows_is_refused(program):
    with program.launch("kernel", [N], 1), pytest.raises(pt.SpecError, match="only the kernel knows lane"):
        program.require_at_most(N + lang.lane_id(), 10, "too far")


@pytest.mark.parametrize("dtype", ["float16", np.float16, np.dtype("float16")])
def test_a_workspace_takes_any_spelling_of_a_dtype(program, dtype):
    assert program.workspace("sums", dtype, (N, 4)).dtype == np.dtype("float16")


def test_a_call_that_makes_a_workspace_negative_is_refused(program):
    program.workspace("sums", "float32", (N - 4,))
    assert refusals(program, 4) == []
    assert refusals(program, 1) == ["the workspace sums has the length -3; give 0 or more."]


def test_a_launch_inside_another_is_refused(program):
    with program.launch("outer", [1], 1), pytest.raises(pt.SpecError, match="starts inside another"):
        program.launch("inner", [1], 1).__enter__()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda program: program.require_at_most(0.5, 1, "text"), "must be an int or a traced index"),
        (lambda program: program.require_at_most(N, N, "text"), "give a constant int"),
        (lambda program: program.require_at_most(N, 1, None), "reason=None"),
        (lambda program: program.launch(None, [1], 1), "name is None"),
        (lambda program: program.launch("kernel", N, 1), r"such as \(n,\)"),
        (lambda program: program.launch("kernel", [1], 0), "warps=0"),
        (lambda program: program.launch("kernel", [1], N), "warps=n"),
        (lambda program: program.launch("kernel", [1], 1, cluster=1.0), "cluster=1.0"),
        (lambda program: program.launch("kernel", [1], 1, auxiliary="yes"), "auxiliary='yes'"),
        (lambda program: program.workspace("sums", "float17", [1]), "not a dtype"),
        (lambda program: program.workspace("sums", "complex64", [1]), "kernels cannot hold"),
        (lambda program: program.workspace("sums", "float32", N), "give a tuple"),
        (lambda program: program.workspace("sums", "float32", [-1]), "has the length -1"),
        (lambda program: program.workspace("sums", "float32", [Var("step")]), "only the kernel knows step"),
    ],
)
def test_a_bad_argument_is_refused_at_its_line(program, mistake, message):
    with pytest.raises(pt.SpecError, match=rf"^test_program_trace.py:\d+: .*{message}"):
        mistake(program)


def test_a_workspace_goes_by_its_users_name_and_no_two_by_the_same():
    program = ProgramTrace(get_target("gfx942"), frozenset())
    for name in ("w", "w 2", "w"):
        program.workspace(name, "float32", (4,))
    names = [space.tensor.name for space in program_of(program).workspaces]
    assert names == ["workspace w", "workspace w 2", "workspace w 3"]


def test_no_two_launches_go_by_the_same_name(program):
    for _ in range(2):
        with program.launch("clear", [1], 1):
            pass
    assert [launch.name for launch in program_of(program).launches] == ["clear", "clear_2"]
