"""The simulator and the code generator take the same ops, so that what is checked is what runs."""

from pytile.codegen.expressions import _CONVERSIONS, _SPELLINGS
from pytile.codegen.statements import statements_of
from pytile.ir import ops, steps
from pytile.sim.execute import EXECUTORS
from pytile.sim.execute.registers import CONVERSIONS, FUNCTIONS


def test_every_op_is_printed():
    assert set(statements_of.registry) - {object} == set(ops.OPS)


def test_every_op_with_an_effect_is_simulated():
    assert set(ops.OPS) - set(EXECUTORS) == {ops.Comment, ops.Role}  # `Roles` runs its own


def test_every_function_is_printed_and_simulated():
    printed, simulated = {*_SPELLINGS, *_CONVERSIONS}, {*FUNCTIONS, *CONVERSIONS}
    assert printed == simulated == set(steps.FUNCTIONS) - {"inline_asm"}  # which brings its own text and meaning
