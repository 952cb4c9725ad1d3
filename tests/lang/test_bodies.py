"""A run-time body means what its Python would if the loop or the branch ran for real, or it is refused at its line."""

import collections
import contextlib
import copy
import functools
import itertools
import logging
import queue
import random
import sys
import threading
import types

import numpy as np
import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from pytile.ops import Gemm
from tests.support import on

pytestmark = pytest.mark.filterwarnings("ignore:.*at each call:UserWarning")
LEGAL, REFUSED, LOG = [], [], []
COUNT = 0
COUNTER_BY_EXEC = {}
exec("class Counter:\n  count = 0\n  def bump(self, _):\n    self.count += 1\n    return self.count", COUNTER_BY_EXEC)


def legal(with_4, with_0):
    """The function adds to `total`, which ends with these values when n is 4 and 0."""
    return lambda body: LEGAL.append(pytest.param(body, [with_4, with_0], id=body.__name__))


def refused(reason):
    """The line that is to blame ends with `# here`."""
    return lambda body: REFUSED.append(pytest.param(body, reason, id=body.__name__))


def summing(body):
    @pt.kernel(grid=1, warps=1, target="gfx942")
    def kernel(out: pt.Out, n: int):
        total = lang.make_tile((1,), fill=0)
        body(total, n)
        lang.store_tile(lang.make_tile_window(out, (1,)), total)

    return kernel


def steps(n):
    yield from lang.range(n)


@contextlib.contextmanager
def unless(condition):
    with lang.when(~condition):
        yield


class Unless:
    def __init__(self, condition):
        self.branch = lang.when(~condition)

    def __enter__(self):
        self.branch.__enter__()

    def __exit__(self, *error):
        self.branch.__exit__(*error)


# ---- Legal ----


@legal(12, 0)
def reused_names(total, n):
    step = part = 0
    for step in lang.range(n):
        part = step
        total += part
    for step in lang.range(n):
        part = step
        total += part


@legal(6, 0)
def a_temporary_that_a_lambda_shares(total, n):
    part = None
    for step in lang.range(n):
        part = total * 0 + step
        total += (lambda: part)()


@legal(7, 1)
def temporaries_in_a_list_and_an_attribute(total, n):
    parts, state = [None], types.SimpleNamespace()
    for step in lang.range(n):
        parts[0] = state.part = total * 0 + step
        total += (parts[0] + state.part) / 2
    parts[0] = total * 0 + 1
    total += parts[0]


@legal(4, 0)
def a_temporary_under_a_python_condition(total, n):
    part = 0
    for _ in lang.range(n):
        if total.shape:
            part = 1
        if total.shape:
            total += part


@legal(64, 0)
def rebinding_to_an_equal_value(total, n):
    shape = [16, 16]
    for _ in lang.range(n):
        total += shape[0]
        shape = [16, 16]


@legal(5, 5)
def a_constant_that_a_loop_surely_sets(total, n):
    size = 0
    for _ in lang.range(3):
        size = 5
    total += size


@legal(4, 0)
def logs_and_counters_that_no_kernel_code_reads(total, n):
    global COUNT
    calls, tally, state = 0, collections.Counter(), types.SimpleNamespace(count=0, lines=[], by_kind={})
    for step in lang.range(n):
        LOG.append(step)
        COUNT += 1
        calls = calls + 1
        tally["rounds"] += 1
        tally["again"] = tally.get("again", 0) + 1
        state.count = state.count + 1
        state.lines.append(f"line {len(state.lines)}")
        state.by_kind.setdefault("rounds", []).append(1)
        logging.getLogger("test").warning("traced")
        print("traced", COUNT)
        total += 1
    print(f"{calls} calls", ", ".join(state.lines))


@legal(15, 3)
def caches(total, n):
    class Sizes:
        @functools.cached_property
        def one(self):
            return 1

    made, sizes, cached = {}, Sizes(), functools.cache(lambda x: x)

    def three():
        if "one" not in made:
            made["one"] = 1
        return made["one"] + sizes.one + cached(1)

    for _ in lang.range(n):
        total += three()
    total += three()


@legal(12, 0)
def generators_and_iterators_that_count_nothing(total, n):
    for step in itertools.chain(steps(n), (2 * at for at in lang.range(n - 2))):
        total += step
    for _, step in enumerate(map(abs, steps(n - 1))):
        total += step
    [total.assign(total + 1) for _ in lang.range(n - 3)]


@legal(7, 1)
def enumerating_a_generator_that_yields_outside_its_loop(total, n):
    def sums():
        for step in lang.range(n):
            total.assign(total + step)
        yield from (0, 0)

    for number, _ in enumerate(sums()):
        total += number


@legal(12, 0)
def one_range_for_two_loops(total, n):
    rounds = lang.range(n)
    for step in rounds:
        total += step
    for step in rounds:
        total += step


@legal(8, 0)
def jumps_inside_the_body(total, n):
    def two():
        for k in range(9):
            if k == 2:
                return k

    for _ in lang.range(n):
        with lang.when(n > 0):
            for k in range(5):
                if k:
                    break
                total += two()
        if total.shape:
            continue
        total += 100


@legal(3, 0)
def jumps_that_skip_nothing(total, n):
    for step in lang.range(n):
        with lang.when(step < 2):
            total += 1
            continue
    with lang.when(n > 1), lang.when(n > 2):
        total += 1
        return


@legal(1, 110)
def branches_behind_other_context_managers(total, n):
    with contextlib.ExitStack() as stack:
        stack.enter_context(lang.when(n > 0))
        total += 1
    with unless(n > 0):
        total += 10
    with Unless(n > 0):
        total += 100


@legal(1, 0)
def a_branch_as_a_decorator(total, n):
    @lang.when(n > 0)
    def add():
        return total.assign(total + 1)

    add()


@legal(4, 0)
def a_copy_that_goes_its_own_way(total, n):
    first = lang.IndexVariable(0)
    second = copy.copy(first)
    for _ in lang.range(n):
        second.set(second.get() + 1)
    total += second.get() - first.get()


@legal(0, 0)
def an_expectation_in_a_branch_that_is_not_taken(total, n):
    with lang.when(n > 9):
        lang.expect(n > 20, "n is too small.")


@legal(14, 0)
def steps_of_either_sign(total, n):
    for step in lang.range(n, 0, -1):
        total += step
    for step in lang.range(n, 0, 4 - 2 * n):
        total += step


@pytest.mark.parametrize(("body", "expected"), LEGAL)
def test_it_is_legal(body, expected):
    plan = summing(body).plan(np.zeros(1, "float32"), 0)
    assert [plan(np.zeros(1, "float32"), n)[0] for n in (4, 0)] == expected


@on("host:gfx942")
def test_the_source_steps_either_way(where):
    @pt.kernel(grid=1, warps=1)
    def kernel(out: pt.Out, start: int, stop: int, step: int):
        count, last = lang.IndexVariable(0), lang.IndexVariable(-1)
        for at in lang.range(start, stop, step):
            count.set(count.get() + 1)
            last.set(at)
        for place, value in enumerate([count, last]):
            lang.store_tile(lang.make_tile_window(out, (1,), (place,)), value.get())

    big = 2**31 - 2**20
    for limits in [(88, -1, -8), (3, 20, 4), (3, 20, -4), (20, 3, 4), (5, big, big - 10), (-5, -big, 10 - big)]:
        steps = range(*limits)
        assert where(kernel, np.zeros(2, "int32"), *limits).tolist() == [len(steps), steps[-1] if steps else -1]


# ---- Refused ----


@refused("leaves this run-time branch")
def a_return(total, n):
    with lang.when(n > 9):  # here
        return
    total += 1


@refused("leaves this run-time branch")
def a_return_of_a_value(total, n):
    def size():
        with lang.when(n > 9):  # here
            return 1
        return 2

    total += size()


@refused("leaves this run-time branch")
def a_break_out_of_a_python_loop(total, n):
    for k in range(4):
        with lang.when(n == k):  # here
            break
        total += 1


@refused("leaves this run-time branch")
def a_return_through_a_generator_of_contextlibs(total, n):
    with unless(n > 9):  # here
        return
    total += 1


@refused("leaves this run-time branch")
def a_return_through_a_class(total, n):
    with Unless(n > 9):  # here
        return
    total += 1


@refused("leaves this run-time branch")
def a_return_through_an_exit_stack(total, n):
    with contextlib.ExitStack() as stack:  # here
        stack.enter_context(lang.when(n > 9))
        return
    total += 1


@refused("leaves this run-time branch")
def a_return_from_a_branch_that_is_never_taken(total, n):
    with lang.when(lang.warp_id() > 0):  # here
        return
    total += 1


@refused("an exception")
def an_exception(total, n):
    with contextlib.suppress(KeyError), lang.when(n > 9):  # here
        raise KeyError


@refused("`enumerate` counts")
def enumerating_a_generator(total, n):
    for number, _ in enumerate(steps(n)):  # here
        total += number


@refused("`zip` counts")
def zipping_with_equal_items(total, n):
    for _, weight in zip(lang.range(n), [1, 1, 5, 5]):  # here
        total += weight


@refused("`enumerate` counts")
def enumerating_what_a_branch_yields(total, n):
    def some():
        for k in range(4):
            with lang.when(k < n):
                yield k

    for number, _ in enumerate(some()):  # here
        total += number


@refused("Write a `for` statement")
def summing_a_generator(total, n):
    total += sum(1 for _ in lang.range(n))  # here


@refused("comprehension")
def a_list_of_rounds(total, n):
    total += len([0 for _ in lang.range(n)])  # here


@refused("negative step")
def reversing(total, n):
    reversed(lang.range(n))  # here


@refused("`first` gets a new value")
def a_flag_for_the_first_round(total, n):
    first = True
    for _ in lang.range(n):  # here
        total += 10 if first else 1
        first = False


@refused("`count` gets a new value")
def a_counter_that_matters_only_later(total, n):
    count = 0
    for _ in lang.range(n):  # here
        total += count == 3
        count += 1  # noqa: SIM113


@refused("`ran` gets a new value")
def a_flag_that_the_loop_ran(total, n):
    ran = False
    for _ in lang.range(n):  # here
        ran = True
    total += ran


@refused("`flag` gets a new value")
def two_changes_that_cancel(total, n):
    flag = False
    with lang.when(n > 1):  # here
        flag = not flag
    with lang.when(n > 5):
        flag = not flag
    total += flag


@refused("`one` gets a new value")
def two_changes_that_hide_each_other(total, n):
    one = other = False
    with lang.when(n > 1):  # here
        one = True
    with lang.when(n > 5):
        other = True
    total += one or other


@refused("`found` gets a new value")
def a_flag_that_many_branches_set(total, n):
    found = False
    for k in range(9):
        with lang.when(n == k):  # here
            found = True
    total += found


@refused("`done` gets a new value")
def a_change_that_keeps_another_from_happening(total, n):
    done, extra = False, 0
    with lang.when(n > 1):  # here
        done = True
    with lang.when(n > 5):
        if not done:
            extra = 1
    total += extra


@refused("`owed` gets a new value")
def a_change_that_a_branch_takes_back(total, n):
    owed, parts = 0, [None]
    for step in lang.range(n):
        parts[0] = total + owed
        total.assign(parts[0])
        owed = 1
        with lang.when(step > 1):  # here
            owed = 0


@refused("`k` gets a new value")
def a_change_that_a_later_body_takes_back(total, n):
    k = 1
    with lang.when(n > 1), lang.when(n > 2), lang.when(n > 3):
        k = 5
    for _ in lang.range(n - 9):  # here
        with lang.when(n > 6), lang.when(n > 7):
            k = 1
    total += k


@refused("`size` gets a new value")
def a_value_for_each_side_of_a_branch(total, n):
    with lang.when(n > 1):
        size = 1
    with lang.when(n <= 1):  # here
        size = 2
    total += size


@refused("what `parts` holds is changed")
def a_list_of_a_callers(total, n):
    def fill(parts):
        for _ in lang.range(n):  # here
            parts.append(1)

    fill(parts := [])
    total += len(parts)


@refused("what `(line|queue)` holds is changed|gets a new value")
def a_queue(total, n):
    line = queue.Queue()
    for _ in lang.range(n):  # here
        line.put(1)
    total += line.qsize()


@refused("what `seen` holds is changed")
def a_default_argument(total, n):
    def count(seen=[]):  # noqa: B006
        seen.append(1)
        return len(seen)

    for _ in lang.range(n):  # here
        total += count()


@refused("what `weights` holds is changed")
def an_iterator(total, n):
    weights = itertools.cycle([1, 1, 2])
    for _ in lang.range(n):  # here
        total += next(weights)


@refused("what `random` holds is changed")
def random_numbers(total, n):
    for _ in lang.range(n):  # here
        total += random.random()


@refused("`count` gets a new value")
def a_mapped_method(total, n):
    counter = COUNTER_BY_EXEC["Counter"]()
    for count in map(counter.bump, lang.range(n)):  # here
        total += count


@refused("`rounds` gets a new value")
def a_module_that_the_body_imports(total, n):
    for _ in lang.range(n):  # here
        import settings_of_test_bodies

        settings_of_test_bodies.rounds += 1
        total += settings_of_test_bodies.rounds


@refused("`k` gets a new value")
def a_counter_that_a_method_advances(total, n):
    class Summing:
        def update(self, value):
            total.assign(total + value)
            return value + 1

    k, summing = 0, Summing()
    for _ in lang.range(n):  # here
        k = summing.update(k)


@refused("`running` gets a new value")
def a_tile_in_a_cached_property(total, n):
    class State:
        @functools.cached_property
        def running(self):
            return lang.make_tile((1,), fill=0)

    state = State()
    for _ in lang.range(n):  # here
        state.running.assign(state.running + 1)
        total += state.running


@refused("what `running` holds is changed")
def a_tile_in_a_cached_function(total, n):
    running = functools.cache(lambda: lang.make_tile((1,), fill=0))
    for _ in lang.range(n):  # here
        running().assign(running() + 1)
        total += running()


@refused("`last` gets a new value")
def a_variable_that_the_first_round_lacks(total, n):
    for step in lang.range(n):  # here
        with contextlib.suppress(UnboundLocalError):
            total += last  # noqa: F821
        last = step  # noqa: F841


@refused("what `order` holds is changed")
def an_order_of_keys(total, n):
    order = collections.OrderedDict({1: 0, 2: 0})
    for _ in lang.range(n):  # here
        total += (first := next(iter(order)))
        order.move_to_end(first)


@refused("`rounds` gets a new value")
def an_attribute_of_a_tile(total, n):
    total.rounds = 0
    for _ in lang.range(n):  # here
        total.rounds += 1
        total += total.rounds


@refused("`rounds` gets a new value")
def an_attribute_of_a_thread(total, n):
    state = threading.local()
    state.rounds = 0
    for _ in lang.range(n):  # here
        state.rounds += 1
        total += state.rounds


@refused("write `with lang.when")
def a_branch_as_the_condition_of_an_if(total, n):
    if lang.when(n > 9):  # here
        total += 1


@refused("write `with lang.when")
def a_branch_that_is_not_entered(total, n):
    lang.when(n > 9)  # here


@refused("negate a Python bool with `not`")
def an_inverted_python_bool(total, n):
    with lang.when((n > 9) | (-1 - True)):  # here
        total += 1


@refused(r"compare `variable.get\(\)`")
def a_variable_for_its_value(total, n):
    with lang.when(lang.IndexVariable(0) == 0):  # here
        total += 1


@refused("a run-time loop carries it.*before the loop")
def widening_what_a_loop_carries(total, n):
    count = lang.make_tile((1,), "float16", 0)
    for _ in lang.range(n):
        count += 1  # here


@refused("widened in place at test_bodies.py")
def widening_in_a_branch(total, n):
    count = lang.make_tile((1,), "int32", 0)
    with lang.when(n > 1):
        count += 0.5
    total += count  # here


@pytest.mark.parametrize(("body", "reason"), REFUSED)
def test_it_is_refused_at_its_line(body, reason, monkeypatch):
    monkeypatch.setitem(sys.modules, "settings_of_test_bodies", settings := types.ModuleType("settings"))
    settings.rounds = 0
    with open(__file__) as source:
        lines = enumerate(source, 1)
        line = next(n for n, text in lines if n > body.__code__.co_firstlineno and text.endswith("# here\n"))
    with pytest.raises(pt.SpecError, match=rf"^test_bodies.py:{line}: .*({reason})"):
        summing(body)(np.zeros(1, "float32"), 4)


def test_state_outside_the_kernel_is_seen_and_left_as_one_trace_leaves_it():
    is_set, sizes = False, {}

    def flagging(total, n):
        nonlocal is_set
        with lang.when(n > 9):
            is_set = True
        total += is_set

    def caching(total, n):
        for _ in lang.range(n):
            total += sizes.setdefault("size", 2)

    with pytest.raises(pt.SpecError, match="`is_set` gets a new value"):
        summing(flagging)(np.zeros(1, "float32"), 4)
    assert summing(caching)(np.zeros(1, "float32"), 4) == 8 and sizes == {"size": 2}


def test_a_role_may_not_hand_python_state_to_the_next():
    @pt.kernel(grid=1, warps=2, target="sm_90")
    def kernel(out: pt.Out):
        value = 1
        with lang.role("first", 1):
            value = 2
        with lang.role("second", 1):
            lang.store_tile(lang.make_tile_window(out, (1,)), value)

    with pytest.raises(pt.SpecError, match="`value` gets a new value inside this run-time role"):
        kernel(np.zeros(1, "float32"))


ONES = np.ones((64, 64), "float16")


def test_an_op_may_not_choose_its_tile_in_a_branch():
    class Choosing(ep.EpilogueOp):
        def __call__(self, ctx):
            doubled = ctx.tile * 2
            with lang.when(lang.block_id() > 0):
                ctx.tile = doubled

    with pytest.raises(pt.SpecError, match="`working_tile` gets a new value"):
        Gemm(epilogue=Choosing() >> ep.StoreOp() >> ep.MoveWindowsOp())(ONES, ONES)


def test_an_op_may_keep_state_from_slice_to_slice_in_a_persistent_kernel():
    class Numbering(ep.EpilogueOp):
        def __call__(self, ctx):
            self.number = 0 if ctx.access == 0 else self.number + 1
            ctx.tile = ctx.tile + (self.number - ctx.access)

    chain = Numbering() >> ep.StoreOp() >> ep.MoveWindowsOp()
    assert (Gemm(epilogue=chain, traits=pt.TileGemmTraits(persistent=True))(ONES, ONES) == 64).all()
