"""The calls on which `plan.explain()` is checked. Each has a name, from which it is made again."""

import functools
import itertools
import math
import random
import runpy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import everyday_suites
import language_suite
import problems
import random_problems
import suites
import torch
from explain_model import held_out, kernels
from explain_model.faults import FAULTS, Launch

import pytile as pt

Call = functools.partial  # a spec with its arguments
MOST_ELEMENTS = 2**27
BINS = 64  # of the example's histogram
# The attention whose times are stored. It has roles and rings that are written by hand, which no other example has.
ATTENTION_BY_ROLES = Path(__file__).parents[2] / "tests/released/c5180ad/examples/12_attention.py"
# Those whose cases are each one call of a spec on plain arrays, and can be made with no GPU.
SUITES = suites.SUITES | everyday_suites.SUITES | language_suite.SUITES
FITTED_GROUPS = ("examples", "plain kernels", "random problems")


class Case(NamedTuple):
    group: str
    name: str
    make: Callable[[], Call]  # on `problems.DEVICE`


def _filled(array: pt.TensorSpec) -> torch.Tensor:
    if array.dtype.kind in "iu":
        return torch.randint(BINS, array.shape, dtype=getattr(torch, array.dtype.name), device=problems.DEVICE)
    return problems.random_array(array.shape, array.dtype.name)


def _of_launch(launch: Launch) -> Call:
    return Call(launch.spec, *map(_filled, launch.arrays), **launch.options)


def _of_problem(problem: problems.Problem) -> Call:
    operands, keywords = problem.arguments()
    return Call(problem.spec(), *operands, **keywords)


def _of_suite(suite: str, number: int) -> Call:
    return next(itertools.islice(SUITES[suite](), number, None)).ours


def of_suites() -> Iterator[Case]:
    for suite, cases in SUITES.items():
        for number, case in enumerate(cases()):
            yield Case("suites", f"{suite}: {case.name}", functools.partial(_of_suite, suite, number))


def of_faults() -> Iterator[Case]:
    for kind, fault in FAULTS.items():
        yield Case("faults", f"{kind}: planted", functools.partial(_of_launch, fault.planted))
        yield Case("faults", f"{kind}: mended", functools.partial(_of_launch, fault.mended))


def of_problems(group: str, seed: int, count: int) -> Iterator[Case]:
    rng = random.Random(seed)
    for _ in range(count):
        problem = random_problems.draw(rng)
        yield Case(group, repr(problem), functools.partial(_of_problem, problem))


def of_launches(group: str, draws: list[Callable[[random.Random], Launch]], seed: int, count: int) -> Iterator[Case]:
    rng = random.Random(seed)
    for draw in itertools.islice(itertools.cycle(draws), count):
        launch = draw(rng)
        shapes = " ".join("x".join(map(str, array.shape)) for array in launch.arrays)
        options = "".join(f" {name}={value}" for name, value in launch.options.items())
        warps = f" warps={launch.spec.warps}" if isinstance(launch.spec.warps, int) else ""
        name = f"{launch.spec.kernel_name} {launch.arrays[0].dtype} {shapes}{warps}{options}"
        yield Case(group, name, functools.partial(_of_launch, launch))


# ---- Sizes and options for the plain kernels ----


def size(rng: random.Random, least: int, most: int, grain: int = 64) -> int:
    """Evenly by its logarithm."""
    return max(grain, round(math.exp(rng.uniform(math.log(least), math.log(most))) / grain) * grain)


def matrix(rng: random.Random) -> tuple[int, int]:
    """One in six has rows of an odd length, which no vector divides."""
    while True:
        shape = size(rng, 128, 65536), size(rng, 256, 32768) + rng.choice([0, 0, 0, 0, 0, 1])
        if 2**21 <= math.prod(shape) <= MOST_ELEMENTS:
            return shape


def launch_of(rng: random.Random, spec: pt.KernelSpec, shapes: list[tuple[int, ...]], **options: object) -> Launch:
    dtype = rng.choice(["float16", "bfloat16", "float32"])
    return Launch(spec.replace(warps=rng.choice([2, 4, 4, 8])), [pt.TensorSpec(s, dtype) for s in shapes], options)


def elementwise_tile(rng: random.Random) -> tuple[int, int]:
    return rng.choice([(1, 256), (1, 1024), (4, 256), (8, 128), (16, 16), (32, 32), (32, 64), (64, 64), (128, 16)])


def _scale(rng: random.Random) -> Launch:
    options = {"vector": rng.choice([1, 2, 8, 8]), "idle_lds": rng.choice([0, 0, 0, 30_000, 100_000])}
    return launch_of(rng, kernels.scale, [matrix(rng)] * 2, tile=elementwise_tile(rng), **options)


def _activate(rng: random.Random) -> Launch:
    options = {"times": rng.choice([1, 1, 3, 8]), "function": rng.choice(["gelu", "silu", "tanh", "sqrt", "log1p"])}
    return launch_of(rng, kernels.activate, [matrix(rng)] * 3, tile=elementwise_tile(rng), **options)


def _add(rng: random.Random) -> Launch:
    options = {"count": rng.choice([16, 64, 132, 264, 1024, 4096]), "width": rng.choice([256, 1024, 4096])}
    return launch_of(rng, kernels.add_by_strides, [(size(rng, 2**20, 2**26),)] * 3, **options)


def _row_sums(rng: random.Random) -> Launch:
    shape, tile = matrix(rng), rng.choice([(1, 256), (1, 2048), (4, 256), (16, 128), (32, 32), (64, 64), (128, 8)])
    return launch_of(rng, kernels.row_sums, [shape, (shape[0], 1)], tile=tile, reduces_each_step=rng.random() < 0.4)


def _column_sums(rng: random.Random) -> Launch:
    shape, tile = matrix(rng), rng.choice([(1, 1024), (4, 256), (32, 128), (64, 64)])
    arrays = [pt.TensorSpec(shape, "float16"), pt.TensorSpec(shape[1:], "float32")]
    return Launch(kernels.column_sums_by_atomics, arrays, {"tile": tile})


def _transpose(rng: random.Random) -> Launch:
    shape, tile = matrix(rng), rng.choice([(16, 16), (32, 32), (64, 64), (32, 128), (128, 64)])
    options = {"pad": rng.choice([None, None, 0, 0, 1, 2, 8]), "vector": rng.choice([1, 8, 8])}
    return launch_of(rng, kernels.transpose, [shape, shape[::-1]], tile=tile, **options)


def _matmul(rng: random.Random) -> Launch:
    m, n, k = (size(rng, 256, 6144) for _ in range(3))
    dtype = rng.choice(["float16", "bfloat16", "bfloat16", "float32"])
    rows, columns = rng.choice([(64, 32), (64, 64), (64, 64), (128, 64), (128, 128), (128, 128), (256, 128)])
    tile = rows, columns, rng.choice([32, 64]) * 2 // pt.TensorSpec((), dtype).dtype.itemsize
    options = {"staging": rng.choice(["none", "lds", "lds", "prefetch", "prefetch", 2, 3]), "pad": rng.choice([0, 8])}
    arrays = [pt.TensorSpec(shape, dtype) for shape in [(m, k), (n, k), (m, n)]]
    return Launch(kernels.matmul.replace(warps=rng.choice([4, 8])), arrays, {"tile": tile, **options})


def _softmax(rng: random.Random) -> Launch:
    return launch_of(rng, suites.example("softmax"), [matrix(rng)], width=rng.choice([1024, 4096, 8192]))


def _rmsnorm(rng: random.Random) -> Launch:
    shape = matrix(rng)
    return launch_of(rng, suites.example("rmsnorm"), [shape, shape, shape[1:]], width=rng.choice([1024, 4096]))


def _attention(rng: random.Random) -> Launch:
    shape = rng.choice([1, 2, 4]), rng.choice([4, 8, 32]), size(rng, 256, 8192), rng.choice([64, 128])
    spec = runpy.run_path(str(ATTENTION_BY_ROLES))["attention"].replace(target=rng.choice(["sm_80", "sm_90"]))
    return Launch(spec, [pt.TensorSpec(shape, "bfloat16")] * 3, {"causal": rng.random() < 0.5})


def _pipelined_row_sums(rng: random.Random) -> Launch:
    rows, length = matrix(rng)
    options = {"tile": rng.choice([(8, 256), (32, 64), (64, 64)]), "stages": rng.choice([1, 2, 3, None])}
    return launch_of(rng, kernels.pipelined_row_sums, [(rows, length), (rows,)], **options)


def _add_bias(rng: random.Random) -> Launch:
    shape = matrix(rng)
    return launch_of(rng, held_out.add_bias, [shape, (1, shape[1]), shape], tile=elementwise_tile(rng))


def _blur(rng: random.Random) -> Launch:
    return launch_of(rng, held_out.blur, [matrix(rng)] * 2, tile=elementwise_tile(rng))


def _layer_norm(rng: random.Random) -> Launch:
    return launch_of(rng, held_out.layer_norm, [matrix(rng)] * 2, width=rng.choice([256, 1024, 2048]))


def _matrix_by_vector(rng: random.Random) -> Launch:
    (rows, length), tile = matrix(rng), rng.choice([(1, 1024), (4, 256), (8, 512), (32, 64)])
    return launch_of(rng, held_out.matrix_by_vector, [(rows, length), (1, length), (rows,)], tile=tile)


def _column_maxima(rng: random.Random) -> Launch:
    shape, tile = matrix(rng), rng.choice([(8, 128), (32, 64), (64, 32), (128, 16)])
    return launch_of(rng, held_out.column_maxima, [shape, shape[1:]], tile=tile)


def _transpose_by_exchange(rng: random.Random) -> Launch:
    shape, tile = matrix(rng), rng.choice([(32, 32), (64, 64), (128, 32)])
    return launch_of(rng, held_out.transpose_by_exchange, [shape, shape[::-1]], tile=tile)


def _product_sizes(rng: random.Random) -> list[int]:
    return [size(rng, 512, 8192) for _ in range(3)]


def _matmul_of_rows(rng: random.Random) -> Launch:
    (m, n, k), tile = _product_sizes(rng), rng.choice([(64, 64, 32), (128, 64, 32), (128, 128, 32), (64, 64, 64)])
    arrays = [pt.TensorSpec(shape, "float16") for shape in [(m, k), (k, n), (m, n)]]
    return Launch(held_out.matmul_of_rows, arrays, {"tile": tile})


def _pipelined_matmul(rng: random.Random) -> Launch:
    (m, n, k), tile = _product_sizes(rng), rng.choice([(128, 128, 64), (128, 256, 64), (128, 64, 64)])
    spec = suites.example("matmul").replace(target=rng.choice(["sm_90", "sm_90", "sm_80"]))
    return Launch(spec, [pt.TensorSpec(shape, "bfloat16") for shape in [(m, k), (n, k), (m, n)]], {"tile": tile})


def _swiglu(rng: random.Random) -> Launch:
    (m, n, k), tile = _product_sizes(rng), rng.choice([(128, 128, 64), (128, 64, 64)])
    arrays = [pt.TensorSpec(shape, "bfloat16") for shape in [(m, k), (n, k), (n, k)]]
    return Launch(suites.example("swiglu"), arrays, {"tile": tile})


def _copy(rng: random.Random) -> Launch:
    return launch_of(rng, suites.example("copy"), [matrix(rng)])


def _int4_linear(rng: random.Random) -> Launch:
    m, n, k = _product_sizes(rng)
    arrays = [((m, k), "float16"), ((n, k // 2), "uint8"), ((n, k // 64), "float32"), ((m, n), "float16")]
    return Launch(suites.example("int4_linear", "int4_unpack"), [pt.TensorSpec(*array) for array in arrays], {})


def _dropout(rng: random.Random) -> Launch:
    return launch_of(rng, suites.example("dropout"), [(size(rng, 2**21, 2**27),)], p=0.1, seed=1)


def _histogram(rng: random.Random) -> Launch:
    lengths = size(rng, 2**20, 2**26), BINS, 1, 1
    return Launch(suites.example("histogram"), [pt.TensorSpec((length,), "int32") for length in lengths], {})


def _prefix_sum(rng: random.Random) -> Launch:
    return launch_of(rng, suites.example("prefix_sum"), [matrix(rng)])


OTHER_EXAMPLES = [_copy, _int4_linear, _dropout, _histogram, _prefix_sum]
HELD_OUT = [_add_bias, _blur, _layer_norm, _matrix_by_vector, _column_maxima, _transpose_by_exchange, _matmul_of_rows]
HELD_OUT += [_pipelined_matmul, _swiglu]
PLAIN = [
    _scale,
    _scale,
    _activate,
    _add,
    _row_sums,
    _pipelined_row_sums,
    _row_sums,
    _column_sums,
    *[_transpose] * 2,
    *[_matmul] * 4,
]
EXAMPLES = [_softmax, _rmsnorm, _attention]


@functools.cache
def all_cases() -> list[Case]:
    """Making the list allocates nothing."""
    device, problems.DEVICE = problems.DEVICE, "meta"
    try:
        return [
            *of_faults(),
            *of_suites(),
            *of_launches("examples", EXAMPLES, seed=0, count=36),
            *of_launches("plain kernels", PLAIN, seed=0, count=252),
            *of_problems("random problems", seed=100, count=240),
            *of_launches("other examples", OTHER_EXAMPLES, seed=2, count=30),
            *of_launches("held-out kernels", HELD_OUT, seed=1, count=90),
            *of_problems("held-out problems", seed=101, count=90),
        ]
    finally:
        problems.DEVICE = device


def plan_of(call: Call) -> pt.Plan:
    """For the H100, wherever the arrays are."""

    def described(value: object) -> object:
        if not isinstance(value, torch.Tensor) or value.is_cuda:
            return value
        return pt.TensorSpec(tuple(value.shape), str(value.dtype).removeprefix("torch."), strides=value.stride())

    spec = call.func if call.func.target else call.func.replace(target="sm_90")
    return spec.plan(*map(described, call.args), **{name: described(value) for name, value in call.keywords.items()})
