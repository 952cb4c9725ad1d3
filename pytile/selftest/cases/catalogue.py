"""All the cases."""

import pytile as pt
from pytile.selftest.case import Case
from pytile.selftest.cases import arrays, attention, convolutions, experts, kernels, products, quantized, rows


def all_cases(target: pt.Target) -> list[Case]:
    """The plainest come first, since a fault in those explains failures of the rest."""
    modules = (kernels, arrays, rows, products, quantized, convolutions, attention, experts)
    return [case for module in modules for case in module.cases(target)]
