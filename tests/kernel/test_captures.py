"""A spec skips tracing only while all that it can reach is watched and unchanged."""

import contextlib
import dataclasses
import gc
import itertools
import os
import sys
import types
import warnings
from unittest import mock

import numpy as np
import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile import lang, ops
from pytile.kernel import choosing, memo, traced
from pytile.kernel.captures import Captures
from pytile.kernel.reads import reads
from tests.amd_host.device import cpu_tensors_on, host_device
from tests.kernel.ways import PRELUDE, UNWATCHABLE, WATCHED, WITH_TORCH
from tests.support import COMP_V3, F32, normal, on

pytestmark = pytest.mark.filterwarnings("error:.*traced again")
ONES = np.ones((8, 8), np.float16)  # so that every sum is 8
one_warp = pt.kernel(grid=1, warps=1, target="gfx942")


def put(out, value):
    lang.store_tile(lang.make_tile_window(out, (1,)), value)


def run(kernel, **constants):
    return kernel(np.zeros(1, F32), **constants)[0]


def scale(spec):
    return spec(ONES, ONES)[0, 0] / 8


@pytest.fixture
def traces(monkeypatch):
    """Counts them in its `call_count`."""
    counter = mock.Mock(wraps=choosing.trace_program)
    monkeypatch.setattr(choosing, "trace_program", counter)
    return counter


@pytest.fixture
def user(monkeypatch, tmp_path):
    """Runs source as a user's module, and gives its names."""
    module = types.ModuleType("pytile_extras")
    module.s = 2
    monkeypatch.setitem(sys.modules, "pytile_extras", module)
    with contextlib.ExitStack() as stack:
        names = {
            "__name__": "pytile_user",
            "module": module,
            "patch": monkeypatch,
            "path": tmp_path / "f",
            "stack": stack,
        }
        home = types.ModuleType("pytile_user")
        vars(home).update(names)
        monkeypatch.setitem(sys.modules, "pytile_user", home)

        def execute(source):
            exec(compile(source, "user.py", "exec"), vars(home))
            return home

        execute(PRELUDE)
        yield execute


def check_way(user, traces, setting_up, expression, change, is_traced_again):
    kernel = user(f"""{setting_up}
@pt.kernel(grid=1, warps=1, target="gfx942")
def kernel(out: pt.Out):
    lang.store_tile(lang.make_tile_window(out, (1,)), float({expression}))
""").kernel
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plan = kernel.plan(np.zeros(1, F32))
        assert [run(kernel), run(kernel)] == [2, 2]
        assert traces.call_count == (3 if is_traced_again else 1), [str(warning.message) for warning in caught]
        assert kernel.plan(np.zeros(1, F32)) is plan
        user(change)
        assert [run(kernel), run(plan)] == [3, 2]
    assert [(w.category, w.filename) for w in caught] == ([(UserWarning, __file__)] if is_traced_again else [])


@pytest.mark.parametrize("way", WATCHED)
def test_what_is_watched(user, traces, way):
    check_way(user, traces, *WATCHED[way], is_traced_again=False)


@pytest.mark.parametrize("way", UNWATCHABLE)
def test_what_cannot_be_watched(user, traces, way):
    check_way(user, traces, *UNWATCHABLE[way], is_traced_again=True)


@pytest.mark.parametrize("way", WITH_TORCH)
def test_what_pytorch_holds(user, traces, way):
    pytest.importorskip("torch")
    user("import torch")
    check_way(user, traces, *WITH_TORCH[way])


@pytest.mark.parametrize(
    "draw", ["random.random()", "np.random.rand()", "np.random.default_rng().random()", "time.perf_counter_ns() % 9973"]
)
def test_each_call_draws_anew(user, draw):
    function = user(f"def f(): return float({draw})").f

    @one_warp
    def drawing(out: pt.Out):
        put(out, function())

    with pytest.warns(UserWarning, match="user.py:1"):
        assert len({run(drawing) for _ in range(4)}) > 1


def test_the_warning_names_the_object_and_the_cure():
    def epilogue(c):
        return c * float(os.environ.get("GAIN", 2))

    gemm, line = COMP_V3.replace(epilogue=epilogue), epilogue.__code__.co_firstlineno + 1
    assert gemm.why_unsupported(ONES, ONES) == [] and scale(gemm.plan(ONES, ONES)) == 2  # the cure draws no warning
    with pytest.warns(UserWarning, match=rf"gemm is .*`os.environ.get` \(test_captures.py:{line}\).*as an argument"):
        scale(gemm)
    assert gemm(ONES[:4], ONES)[0, 0] == 16  # nor does another shape draw a second


# ---- Ordinary code ----


def test_every_public_name_that_a_kernel_may_use_is_watchable():
    found = {name: getattr(module, name) for module in (pt, lang, ep, ops) for name in module.__all__}
    refused = {name for name, value in found.items() if Captures(value, name).unwatchable}
    assert {"tune", "benchmark"} <= refused  # they read clocks
    assert refused <= {
        "Explanation",
        "tune",
        "benchmark",
        "precompile",
        "Plan",
        "Report",
        "Timing",
        "SimulationOptions",
        "CompiledKernel",
        "Resources",
    }


ORDINARY = {
    "mathematics": "math.sqrt(4) * np.float32(1) * np.log2(2) * pt.bfloat16(1) * np.clip(1, 0, 2)",
    "limits": "2 + 0 * min(np.finfo(np.float16).max, np.iinfo('int8').max, LIMITS.max)",
    "layouts": "2 + 0 * len([of(SHAPE), of(SPREAD), of(DESCRIPTOR), pt.TileGemmShape((64, 64, 32))])",
    "a configuration": "of(CONFIG).scale * (of(CONFIG).mode is Mode.FAST) * (CONFIG == Config())",
    "one field of a configuration": "LOGGED.scale",
    "printing": "print('traced') or 2",
    "a list that is only appended to": "SEEN.append(0) or 2",
    "annotations and errors": "checked(2)",
    "another kernel's function": "2 + 0 * len([OTHER.function, OTHER])",
}


@pytest.mark.parametrize("expression", ORDINARY.values(), ids=ORDINARY)
def test_ordinary_code_is_traced_once(user, traces, expression):
    function = user(f"""
LIMITS, SHAPE, SEEN = np.finfo("float32"), pt.TileGemmShape((64, 64, 32)), []
SPREAD, DESCRIPTOR = lang.make_raked_distribution((1, 128), 2, 64, 1), lang.make_xor_lds_descriptor(64, 64, 8)
class Mode(enum.Enum): FAST = 1
@dataclasses.dataclass(frozen=True)
class Config:
    scale: float = 2.0
    mode: Mode = Mode.FAST
    dtype: object = np.dtype("float16")
    def __post_init__(self):
        if self.scale < 0: raise ValueError(f"{{self}}")
CONFIG, LOGGED = Config(), types.SimpleNamespace(scale=2, log=logging.getLogger())
def checked(x):
    import math
    from pytile import lang
    def inner(y: typing.Optional[int], z: list[int] | None = None, t: lang.Tile = None) -> typing.Any: return y
    if not isinstance(x, (int, np.ndarray, collections.abc.Sequence)): raise pt.SpecError("no")
    return inner(math.floor(x))
@pt.kernel(grid=1, warps=1)
def OTHER(out: pt.Out, n: pt.Const[int] = 1): pass
def f(): return float({expression})
""").f

    @one_warp
    def ordinary(out: pt.Out):
        put(out, function())

    assert ([run(ordinary) for _ in range(3)], traces.call_count) == ([2, 2, 2], 1)


def test_a_built_in_operator_has_nothing_to_watch():
    chain = ep.ScaleScalarOp("alpha") >> ep.ReduceOp("max", to="amax", fn=abs) >> ep.CShuffleEpilogue(lang.gelu)
    for spec in (ops.Gemm(), COMP_V3.replace(epilogue=chain), ops.ConvForward(padding=1), ops.Permute((1, 0))):
        captures = Captures(spec, "spec")
        assert (captures.watches.cost, captures.unwatchable) == (0, None)


def test_what_only_debugging_touches_is_left_alone(traces, capsys):
    seen, by_name, count = [], {}, 0

    def record(into, tile):
        into[len(into)] = os.environ.get("GAIN"), tile

    @one_warp
    def watched(out: pt.Out):
        def counted(_):
            nonlocal count
            count += 1

        tile = lang.make_tile((1,), fill=2)
        lang.debug(print, "tile", tile, lang.block_id())
        lang.debug(seen.extend, tile + 1)
        lang.debug(lambda values: np.testing.assert_equal(values, 2 + 0 * len(seen)), tile)
        lang.debug(record, by_name, tile)
        lang.debug(counted, tile)
        put(out, tile)

    assert [run(watched) for _ in range(3)] == [2, 2, 2]
    assert (traces.call_count, seen, len(by_name), count) == (1, [3, 3, 3], 3, 3)
    assert capsys.readouterr().out.count("tile") == 3


def test_a_new_callback_is_called_though_the_kernel_is_the_same():
    label, seen = "first", []

    @one_warp
    def labelled(out: pt.Out):
        lang.debug(seen.append, label)
        put(out, 2.0)

    run(labelled)
    label = "second"
    run(labelled)
    assert seen == ["first", "second"]


# ---- State that the trace changes ----


def test_a_trace_that_counts_its_calls():
    calls = 0

    @one_warp
    def counting(out: pt.Out):
        nonlocal calls
        calls += 1
        put(out, float(calls))

    with pytest.warns(UserWarning, match="each trace changes `calls`") as caught:
        assert [run(counting) for _ in range(4)] == [1, 2, 3, 4]
    assert len(caught) == 1


def test_a_trace_that_takes_from_an_iterator():
    numbers = itertools.count(1)

    @one_warp
    def counting(out: pt.Out):
        put(out, float(next(numbers)))

    with pytest.warns(UserWarning, match="`numbers`.*itertools.count"):
        assert [run(counting) for _ in range(3)] == [1, 2, 3]


def test_a_trace_that_fills_a_table_or_imports_a_module_settles(traces, tmp_path, monkeypatch):
    table = {}
    (tmp_path / "late_settings.py").write_text("GAIN = 2.0")
    monkeypatch.syspath_prepend(tmp_path)

    @one_warp
    def filling(out: pt.Out):
        import late_settings

        put(out, table.setdefault("gain", late_settings.GAIN))

    try:
        assert ([run(filling) for _ in range(4)], traces.call_count) == ([2, 2, 2, 2], 2)
    finally:
        del sys.modules["late_settings"]


# ---- The other parts of a spec ----

PARTS = {
    "an op": (
        "class Op(ep.EpilogueOp):\n s = 2\n def __call__(self, ctx): ctx.tile = ctx.tile * self.s\no = Op()",
        "pt.ops.Gemm(epilogue=o >> ep.CShuffleEpilogue())",
    ),
    "a built-in op's subclass": (
        "class Op(ep.StoreOp):\n s = 2\n def __call__(self, ctx):\n  ctx.tile = ctx.tile * self.s\n"
        "  super().__call__(ctx)\no = Op",
        "pt.ops.Gemm(epilogue=Op() >> ep.MoveWindowsOp())",
    ),
    "a pipeline": (
        "class P(pt.GemmPipeline):\n s = 2\n def __call__(self, work):\n  for item in work.items():\n"
        "   total = lang.BlockGemm(work.shape.block_tile, work.a.dtype).zeros()\n   total += 8 * self.s\n"
        "   work.finish(item, total)\no = P()",
        "pt.ops.Gemm(pipeline=o)",
    ),
    "an operator's subclass": (
        "class Own(pt.ops.Gemm):\n s = 2\no = Own",
        "Own(epilogue=lambda c: c * Own.s)",
    ),
    "a callable object": (
        "class F:\n s = 2\n def __call__(self, c): return c * self.s\no = F()",
        "pt.ops.Gemm(epilogue=o)",
    ),
    "a bound method": ("Plain.f = lambda self, c: c * self.s\no = plain(2)", "pt.ops.Gemm(epilogue=o.f)"),
    "a partial": (
        "o = plain(2)\ndef f(c): return c * o.s",
        "pt.ops.Gemm(epilogue=ep.ElementwiseOp(functools.partial(f)) >> ep.Default2DEpilogue())",
    ),
}


@pytest.mark.parametrize(("parts", "made"), PARTS.values(), ids=PARTS)
def test_a_users_part_is_watched(user, traces, parts, made):
    spec = user(f"{parts}\nspec = {made}.replace(target='gfx942')").spec
    assert ([scale(spec), scale(spec)], traces.call_count) == ([2, 2], 1)
    user("o.s = 3")
    assert scale(spec) == 3


def test_a_users_partitioner_is_watched():
    class Shifted(pt.TilePartitioner):
        def __init__(self):
            self.step = int(os.environ.get("STEP", 1))  # which no trace runs

        def tile_index(self, block_id, m_tiles, n_tiles):
            return block_id * self.step, 0

    gemm, a = COMP_V3.replace(partitioner=Shifted()), np.ones((128, 8), np.float16)
    assert np.all(gemm(a, ONES) == 8)
    gemm.partitioner.step = 0
    with pytest.raises(pt.SimulationError):
        gemm(a, ONES)


def test_the_functions_and_dicts_of_a_kernels_fields_are_watched():
    given = {"blocks": 1, "warps": 1, "length": 3}

    @pt.kernel(
        grid=lambda: given["blocks"],
        warps=lambda: given["warps"],
        makes={"out": lambda: pt.TensorSpec((given["length"],), F32)},
        constant_axes={},
    )
    def described(out: pt.Out):
        with lang.when(lang.block_id() == 0):
            value = 100 * isinstance(out.shape[0], int) + 10 * lang.grid_size() + lang.num_warps()
            lang.store_tile(lang.make_tile_window(out, (8,)), value)

    plan = described.plan()
    assert list(described()) == [11] * 3
    given.update(blocks=2, warps=4, length=5)
    assert list(described()) == [24] * 5
    described.constant_axes["out"] = [0]
    assert list(described()) == [124] * 5
    assert list(plan()) == [11] * 3


@one_warp
def applying(out: pt.Out, function: pt.Const):
    put(out, float(function()))


@dataclasses.dataclass(unsafe_hash=True)
class Gain:
    name: str
    value: float = dataclasses.field(compare=False, repr=False)

    def __call__(self):
        return self.value


def test_a_constant_that_is_a_function_is_watched(traces):
    kernel, gain = applying.replace(), 2

    def function():
        return gain

    assert ([run(kernel, function=function) for _ in range(2)], traces.call_count) == ([2, 2], 1)
    gain = 3
    assert run(kernel, function=function) == 3


def test_constants_that_are_equal_may_hold_different_values(traces):
    kernel, first, second = applying.replace(), Gain("g", 2), Gain("g", 2)
    assert ([run(kernel, function=gain) for gain in (first, second, Gain("g", 2))], traces.call_count) == ([2] * 3, 1)
    second.value = 3
    assert run(kernel, function=second) == 3
    second.value = 4
    assert [run(kernel, function=gain) for gain in (second, first)] == [4, 2]


def test_a_constant_that_cannot_be_watched_slows_no_other_call(traces):
    kernel, numbers = applying.replace(), itertools.count(1)
    with pytest.warns(UserWarning, match="`function` .*itertools.count"):
        assert [run(kernel, function=numbers.__next__) for _ in range(2)] == [1, 2]
    assert ([run(kernel, function=float) for _ in range(3)], traces.call_count) == ([0] * 3, 3)


def test_a_new_function_at_each_call_does_not_pile_up():
    kernel = applying.replace()
    for number in range(300):
        kernel.plan(np.zeros(1, F32), function=lambda number=number: number)
    assert len(kernel._memo.traces) <= 256 and len(kernel._memo.state._passing) <= 256


def test_nor_do_the_plans_of_a_part_whose_repr_keeps_changing(monkeypatch):
    @dataclasses.dataclass
    class Scale(ep.EpilogueOp):
        factor: int

        def __call__(self, ctx):
            ctx.tile = ctx.tile * self.factor

    monkeypatch.setattr(memo, "_MOST_PASSING", 2)
    gemm = COMP_V3.replace(epilogue=(op := Scale(0)) >> ep.CShuffleEpilogue())
    for op.factor in range(5):
        assert scale(gemm) == op.factor and len(gemm._memo.traces) <= 2


def test_an_operators_subclass_that_is_not_frozen():
    class Mutable(ops.Gemm):
        __setattr__ = object.__setattr__

    def times(factors):
        return lambda c: c * factors[0]

    gemm = Mutable(target="gfx942")
    for factors in ([2], [3], [3]):
        gemm.epilogue = times(factors)
        assert scale(gemm) == factors[0]
    factors[0] = 4
    assert scale(gemm) == 4


# ---- What tracing again costs ----

EACH_OPERATOR = {
    "gemm": (lambda f: ops.Gemm(epilogue=f, target="gfx942"), (normal(64, 4096), normal(4096, 64))),
    "hopper": (lambda f: ops.Gemm(epilogue=f, target="sm_90"), (normal(256, 64), normal(64, 256))),
    "groups": (lambda f: ops.GroupedGemm(epilogue=f, target="sm_80"), ([ONES, ONES], [ONES, ONES])),
    "contraction": (lambda f: ops.BatchedContraction("mk,kn->nm", epilogue=f), (ONES, ONES)),
    "convolution": (lambda f: ops.ConvForward(padding=1, epilogue=f), (normal(1, 8, 4, 4), normal(8, 8, 3, 3))),
}


@pytest.mark.parametrize(("make", "arguments"), EACH_OPERATOR.values(), ids=EACH_OPERATOR)
def test_an_equal_trace_keeps_its_plan(make, arguments, traces, monkeypatch):
    spec = make(lambda c: lang.gelu(c) * float(os.environ.get("GAIN", "0.0")))
    plan = spec.plan(*arguments)
    with mock.patch.object(traced, "lower") as lower:
        assert spec.plan(*arguments) is plan
    assert (traces.call_count, lower.called) == (2, False)
    monkeypatch.setenv("GAIN", "-0.0")
    assert spec.plan(*arguments) is not plan


@on("host:gfx942")
def test_an_equal_trace_is_not_loaded_again(where, monkeypatch):
    gemm = COMP_V3.replace(epilogue=lambda c: c * float(os.environ.get("GAIN", 2)))
    with pytest.warns(UserWarning, match="GAIN|environ"):
        assert where(gemm, ONES, ONES)[0, 0] == 16
    gemm = gemm if where.is_host else where.spec(gemm)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # on a GPU, each call has a copy of the spec
        where(gemm, ONES, ONES)
        with mock.patch.object(traced, "make_launcher") as functions:
            assert (where(gemm, ONES, ONES)[0, 0], functions.called) == (16, False)
        monkeypatch.setenv("GAIN", "3")
        assert where(gemm, ONES, ONES)[0, 0] == 24


@pytest.mark.parametrize("step", [0, 1])
def test_tracing_again_leaks_nothing(step):
    gc.unfreeze()  # conftest.py hides the caches from gc.get_objects
    older_caches = [cache for cache in gc.get_objects() if type(cache) is type(reads)]
    gc.freeze()  # what leaks is newer
    numbers = itertools.count(1, step)

    @one_warp
    def counting(out: pt.Out):
        put(out, float(next(numbers)))

    def objects_after(calls):
        for _ in range(calls):
            counting.plan(np.zeros(1, F32))
        for cache in older_caches + gc.get_objects():  # those of index arithmetic would take thousands of calls to fill
            if type(cache) is type(reads) and cache.cache_info().maxsize:
                cache.cache_clear()
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(50)
    assert objects_after(300) - before < 150, "one object for each call would be 300"


# ---- Entries ----


@pytest.mark.parametrize("is_watchable", [True, False])
def test_a_later_call_takes_no_stale_entry(is_watchable, traces, monkeypatch):
    torch = pytest.importorskip("torch")
    warnings.simplefilter("ignore")
    state = {"GAIN": "2"} if is_watchable else os.environ
    monkeypatch.setenv("GAIN", "2")
    gemm, ones = COMP_V3.replace(epilogue=lambda c: c * int(state["GAIN"])), torch.ones(8, 8).half()
    with cpu_tensors_on(host_device("gfx942")):
        assert [gemm(a, ones)[0, 0] for a in (ones, ones[:4], ones, ones[:4])] == [16] * 4
        assert traces.call_count == (1 if is_watchable else 4)
        state["GAIN"] = "3"
        assert [gemm(a, ones)[0, 0] for a in (ones, ones[:4], ones, ones[:4])] == [24] * 4


@pytest.mark.gpu
@pytest.mark.parametrize("is_watchable", [True, False])
def test_a_repeated_launch_follows_a_change(is_watchable, monkeypatch):
    torch = pytest.importorskip("torch")
    warnings.simplefilter("ignore")
    state = {"GAIN": "2"} if is_watchable else os.environ
    monkeypatch.setenv("GAIN", "2")
    gemm, a = ops.Gemm(epilogue=lambda c: c * int(state["GAIN"])), torch.ones(8, 8, device="cuda").half()
    plan = gemm.plan(a, a)
    for gain in (2, 3, 2):
        state["GAIN"] = str(gain)
        assert [gemm(a, a)[0, 0].item() for _ in range(3)] == [8 * gain] * 3
        assert plan(a, a)[0, 0].item() == 16


def test_a_registered_op_follows_a_change_and_warns_at_the_users_line(monkeypatch):
    torch, bridge = pytest.importorskip("torch"), pytest.importorskip("pytile.torch")
    gemm = COMP_V3.replace(epilogue=lambda c: c * float(os.environ.get("GAIN", 2)))
    op, a = bridge.register("captures::scaled", gemm, "(Tensor a, Tensor b) -> Tensor"), torch.ones(8, 8).half()
    with pytest.warns(UserWarning, match="os.environ") as caught:
        assert op(a, a)[0, 0] == 16
    monkeypatch.setenv("GAIN", "3")
    assert (op(a, a)[0, 0], [warning.filename for warning in caught]) == (24, [__file__])
