"""Gives `pytile.explain` what it needs of a traced kernel and a call."""

from pytile.core.errors import CompileError
from pytile.core.origin import definition_of
from pytile.explain.explanation import Explanation, explain
from pytile.explain.survey import Survey, survey_program
from pytile.explain.traffic import Extent
from pytile.kernel.binding import Binding, writes_nothing
from pytile.kernel.traced import TracedKernel
from pytile.runtime.compilers import find_compiler, resources_of_each


def _compiler_name(kernel: TracedKernel) -> str | None:
    try:
        return find_compiler(kernel.program.target).name
    except CompileError:
        return None


def surveys_of(kernel: TracedKernel, binding: Binding, compute_units: int) -> list[Survey]:
    program, target = kernel.program, kernel.program.target
    used = (
        resources_of_each(kernel.compiled(target), kernel.stored_source(), target) if _compiler_name(kernel) else None
    )
    extents = {
        kernel.variables.tensors[name]: Extent.of(view.layout.shape, view.layout.strides, view.layout.dtype.itemsize)
        for name, view in binding.views.items()
    }
    sizes = kernel.variables.values(binding, compute_units)
    return survey_program(program, sizes, extents, used, is_launched=not writes_nothing(binding))


def explanation_of(kernel: TracedKernel, binding: Binding, compute_units: int) -> Explanation:
    spec = kernel.spec
    definition = definition_of(getattr(spec, "function", type(spec).trace_launches))
    surveys = surveys_of(kernel, binding, compute_units)
    return explain(kernel.name, surveys, kernel.program.target, definition, _compiler_name(kernel))
