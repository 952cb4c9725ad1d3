"""A record for each operator's problems. It makes the arrays and pytile's spec, and does the same work by PyTorch."""

import abc
import dataclasses
import functools
import math
import random
from collections.abc import Sequence

import torch
from measure import Case, within_tolerance
from torch import Tensor

import pytile as pt
from pytile import ops

DEVICE = "cuda"
Shape = tuple[int, ...]
DIRECTIONS = ("forward", "backward data", "backward weight")


def random_array(shape: Sequence[int], dtype: str, order: Sequence[int] | None = None, slack: int = 0) -> Tensor:
    """Its axes lie in memory in `order`, slowest first. With `slack` it is a slice, of rows that are so much longer."""
    order = list(order or range(len(shape)))
    stored = [shape[axis] for axis in order]
    values = torch.randn(*stored[:-1], stored[-1] + slack, device=DEVICE)
    if dtype == "int8":
        values = (32 * values).clamp(-128, 127)
    array = values.to(getattr(torch, dtype))[..., : stored[-1]]
    return array.permute([order.index(axis) for axis in range(len(shape))])


def _matrices(shape: Shape, dtype: str, layout: str, slack: int) -> Tensor:
    order = list(range(len(shape)))
    if layout == "c":
        order[-2:] = reversed(order[-2:])
    return random_array(shape, dtype, order, slack)


@dataclasses.dataclass(frozen=True, repr=False)
class Problem(abc.ABC):
    dtype: str = dataclasses.field(default="bfloat16", kw_only=True)
    precision: str = dataclasses.field(default="exact", kw_only=True)
    slack: int = dataclasses.field(default=0, kw_only=True)  # of the first operand, as in `random_array`

    @abc.abstractmethod
    def spec(self, **fields: object) -> pt.Operator: ...

    @abc.abstractmethod
    def arguments(self) -> tuple[tuple[Tensor, Tensor] | tuple[Tensor], dict[str, object]]:
        """The operands, and the keywords of the spec's call."""

    @abc.abstractmethod
    def peer(self, *operands: Tensor) -> Tensor: ...

    @property
    @abc.abstractmethod
    def elements(self) -> int:
        """Of the operands and the result together."""

    @property
    @abc.abstractmethod
    def products(self) -> int: ...

    def in_float64(self, *operands: Tensor) -> Tensor:
        return self.peer(*operands)

    def expected(self, *operands: Tensor) -> tuple[Tensor, Tensor]:
        """The result, and the sum of its products' sizes."""
        wide = [operand.double() for operand in operands]
        return self.in_float64(*wide), self.in_float64(*map(torch.abs, wide))

    def agrees(self, result: Tensor, expected: Tensor, magnitude: Tensor) -> bool:
        if self.dtype == "int8":
            return torch.equal(result.double(), expected)
        if self.precision == "tf32":
            return within_tolerance(result, expected, magnitude, slack=2.0**-9)  # each factor keeps 11 bits
        if self.dtype.startswith("float8"):
            return within_tolerance(result, expected, magnitude, slack=2.0**-12)  # wgmma keeps fewer bits of their sums
        return within_tolerance(result, expected, magnitude)

    def case(self, name: str, peer_name: str, group: str = "") -> Case:
        spec = self.spec()
        operands, keywords = self.arguments()
        return Case(
            name,
            functools.partial(spec, *operands, **keywords),
            {peer_name: lambda: self.peer(*operands)},
            lambda result: self.agrees(result, *self.expected(*operands)),
            group,
        )

    def _with_precision(self, fields: dict[str, object]) -> dict[str, object]:
        return fields if self.precision == "exact" else {"precision": self.precision, **fields}

    def _set_peers_precision(self) -> None:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = self.precision == "tf32"

    def __repr__(self) -> str:
        """Python that makes the record again."""
        fields = sorted(dataclasses.fields(self), key=lambda field: field.kw_only)
        given = [field.name for field in fields if getattr(self, field.name) != field.default]
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in given)})"


@dataclasses.dataclass(frozen=True, repr=False)
class Matmul(Problem):
    """`layout` says whether the matrices of A and of B are row- or column-major. The peer is cuBLAS."""

    a: Shape
    b: Shape
    layout: str = "rc"

    def spec(self, **fields: object) -> pt.Operator:
        return ops.Gemm(**self._with_precision(fields))

    def arguments(self) -> tuple[tuple[Tensor, Tensor], dict[str, object]]:
        self._set_peers_precision()
        a = _matrices(self.a, self.dtype, self.layout[0], self.slack)
        return (a, _matrices(self.b, self.dtype, self.layout[1], 0)), {}

    def peer(self, *operands: Tensor) -> Tensor:
        a, b = operands
        if a.dtype == torch.int8:
            return torch._int_mm(a, b)
        if a.dtype == torch.float8_e4m3fn:
            return torch._scaled_mm(a, b, _unit_scale(), _unit_scale(), out_dtype=torch.bfloat16)
        return a @ b

    @property
    def _results(self) -> int:
        return math.prod(torch.broadcast_shapes(self.a[:-2], self.b[:-2])) * self.a[-2] * self.b[-1]

    @property
    def elements(self) -> int:
        return math.prod(self.a) + math.prod(self.b) + self._results

    @property
    def products(self) -> int:
        return self._results * self.a[-1]


@functools.cache
def _unit_scale() -> Tensor:
    return torch.ones((), device=DEVICE)


@dataclasses.dataclass(frozen=True, repr=False)
class Grouped(Problem):
    """Rows are dealt to the groups at random, group g with a chance of (g + 1) ** -skew. `layout` is B's."""

    groups: int
    rows: int
    n: int
    k: int
    skew: float = 0
    layout: str = "c"

    def spec(self, **fields: object) -> pt.Operator:
        return ops.GroupedGemm(**self._with_precision(fields))

    @functools.cached_property
    def _ends(self) -> Tensor:
        chances = [(group + 1) ** -self.skew for group in range(self.groups)]
        owners = torch.tensor(random.Random(0).choices(range(self.groups), chances, k=self.rows))
        return owners.bincount(minlength=self.groups).cumsum(0).to(DEVICE, torch.int32)

    def arguments(self) -> tuple[tuple[Tensor, Tensor], dict[str, object]]:
        a = _matrices((self.rows, self.k), self.dtype, "r", self.slack)
        return (a, _matrices((self.groups, self.k, self.n), self.dtype, self.layout, 0)), {"offsets": self._ends}

    def peer(self, *operands: Tensor) -> Tensor:
        return torch._grouped_mm(*operands, offs=self._ends)

    def in_float64(self, *operands: Tensor) -> Tensor:
        a, b = operands
        return torch.cat([rows @ weight for rows, weight in zip(a.tensor_split(self._ends[:-1].tolist()), b)])

    @property
    def elements(self) -> int:
        return self.rows * (self.n + self.k) + self.groups * self.n * self.k

    @property
    def products(self) -> int:
        return self.rows * self.n * self.k


@dataclasses.dataclass(frozen=True, repr=False)
class Contraction(Problem):
    """Every array is contiguous in the order of its subscripts, the peer's result too."""

    subscripts: str
    sizes: dict[str, int]

    def spec(self, **fields: object) -> pt.Operator:
        return ops.BatchedContraction(self.subscripts, **self._with_precision(fields))

    @property
    def _shapes(self) -> list[Shape]:
        return [tuple(self.sizes[label] for label in term) for term in self.subscripts.replace("->", ",").split(",")]

    def arguments(self) -> tuple[tuple[Tensor, Tensor], dict[str, object]]:
        self._set_peers_precision()
        a, b, _ = self._shapes
        return (random_array(a, self.dtype, slack=self.slack), random_array(b, self.dtype)), {}

    def peer(self, *operands: Tensor) -> Tensor:
        return torch.einsum(self.subscripts, *operands).contiguous()

    def as_matmul(self) -> Matmul:
        """The plain GEMM of as much work."""
        a, b, result = map(set, self.subscripts.replace("->", ",").split(","))
        groups = (a & b & result, a - b, b - a, (a & b) - result)
        batch, m, n, k = (math.prod(self.sizes[label] for label in labels) for labels in groups)
        return Matmul((batch, m, k), (batch, k, n), dtype=self.dtype, precision=self.precision)

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self._shapes))

    @property
    def products(self) -> int:
        return math.prod(self.sizes.values())


@dataclasses.dataclass(frozen=True, repr=False)
class Conv(Problem):
    """`c` and `k` count the channels and filters of all groups. The channels lie "first" or "last" in memory.

    The peer is PyTorch's: cuDNN, or its own depthwise kernels.
    """

    direction: str
    n: int
    c: int
    k: int
    size: Shape
    filter: Shape
    stride: int | Shape = 1
    padding: int | Shape = 0
    dilation: int | Shape = 1
    groups: int = 1
    order: str = "last"

    def spec(self, **fields: object) -> pt.Operator:
        kind = dict(zip(DIRECTIONS, (ops.ConvForward, ops.ConvBackwardData, ops.ConvBackwardWeight)))[self.direction]
        geometry = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation, "groups": self.groups}
        return kind(**geometry, **self._with_precision(fields))

    def _each(self, value: int | Shape) -> Shape:
        return (value,) * len(self.size) if isinstance(value, int) else value

    @property
    def outputs(self) -> Shape:
        axes = zip(self.size, self.filter, *map(self._each, (self.stride, self.padding, self.dilation)))
        return tuple((size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, taps, step, pad, gap in axes)

    @property
    def _shapes(self) -> tuple[Shape, Shape, Shape]:
        """Of x, w and y."""
        w = (self.k, self.c // self.groups, *self.filter)
        return (self.n, self.c, *self.size), w, (self.n, self.k, *self.outputs)

    @property
    def _order(self) -> list[int]:
        space = range(2, 2 + len(self.size))
        return [0, *space, 1] if self.order == "last" else [0, 1, *space]

    def arguments(self) -> tuple[tuple[Tensor, Tensor], dict[str, object]]:
        self._set_peers_precision()
        x, w, y = self._shapes
        first, second, keywords = {
            "forward": (x, w, {}),
            "backward data": (y, w, {"input_shape": x}),
            "backward weight": (x, y, {"weight_shape": w}),
        }[self.direction]
        operands = (
            random_array(first, self.dtype, self._order, self.slack),
            random_array(second, self.dtype, self._order),
        )
        return operands, keywords

    def peer(self, *operands: Tensor) -> Tensor:
        first, second = operands
        zeros = self._each(0)
        geometry = (*map(self._each, (self.stride, self.padding, self.dilation)), False, zeros, self.groups)
        if self.direction == "forward":
            return torch.convolution(first, second, None, *geometry)
        # PyTorch takes the shape and the order of a gradient from an array like it, which it does not read.
        backward = torch.ops.aten.convolution_backward
        x, w, _ = self._shapes
        if self.direction == "backward data":
            like = torch.empty_permuted(x, self._order, dtype=first.dtype, device=DEVICE)
            return backward(first, like, second, None, *geometry, [True, False, False])[0]
        like = torch.empty_permuted(w, self._order, dtype=first.dtype, device=DEVICE)
        return backward(second, first, like, None, *geometry, [False, True, False])[1]

    def in_float64(self, *operands: Tensor) -> Tensor:
        with torch.backends.cudnn.flags(enabled=True, benchmark=False):
            return self.peer(*operands)

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self._shapes))

    @property
    def products(self) -> int:
        return self.n * math.prod(self.outputs) * math.prod(self._shapes[1])


@dataclasses.dataclass(frozen=True, repr=False)
class Permutation(Problem):
    """The peer is a plain copy of as many bytes."""

    shape: Shape
    axes: Shape

    def spec(self, **fields: object) -> pt.Operator:
        return ops.Permute(self.axes, **fields)

    def arguments(self) -> tuple[tuple[Tensor], dict[str, object]]:
        return (random_array(self.shape, self.dtype, slack=self.slack),), {}

    def peer(self, *operands: Tensor) -> Tensor:
        [x] = operands
        return x.as_strided([x.numel()], [1]).clone()

    def expected(self, *operands: Tensor) -> tuple[Tensor, Tensor]:
        [x] = operands
        return x.permute(self.axes), x

    def agrees(self, result: Tensor, expected: Tensor, magnitude: Tensor) -> bool:
        return result.is_contiguous() and torch.equal(result, expected)

    @property
    def elements(self) -> int:
        return 2 * math.prod(self.shape)

    @property
    def products(self) -> int:
        return 0
