"""Random kernels, as source text. They show their values by `emit`, which appends a row to the result.

An *advised* program does only what the docs recommend or allow. A *wild* one also keeps state in Python, jumps out of
bodies and wraps loops in iterators, which is right in some places and wrong in others.
"""

import random
import textwrap

PRELUDE = """\
import collections, contextlib, functools, itertools, types
import numpy as np

TOTAL, LOG = 0, []


class State:
    shared = 1

    def __init__(self):
        self.count, self.spare, self.seen = 2, None, []

    def bump(self):
        self.count += 1


@functools.cache
def squared(k):
    return k * k


def numbers():
    yield from range(1, 1000)


def steps(count):
    for step in lang.range(count):
        yield step


def even_steps(count):
    for step in steps(count):
        with lang.when(step % 2 == 0):
            yield step


def at_most(rounds, condition):
    asked = lang.IndexVariable(0)

    def goes_on():
        asked.set(asked.get() + 1)
        return condition() & (asked.get() <= rounds)

    return goes_on


def twice(tile):
    tile *= 2


def kernel(x, h, ints, out, n, m):
    global TOTAL
    cursor, TOTAL, State.shared = lang.IndexVariable(0), 0, 1

    def emit(value):
        lang.store_tile(lang.make_tile_window(out, (8,), (cursor.get(), 0)), value)
        cursor.set(cursor.get() + 1)

    def load(view, at=0):
        return lang.load_tile(lang.make_tile_window(view, (8,), (at,)))

    def places():
        return lang.tile_coordinates(lang.make_tile((8,)))[0]

    def latest_positive(earlier, later):
        return lang.where(later > 0, later, earlier)

    def advance():
        nonlocal inner
        inner += 1

    def cached(key):
        if key not in cache:
            cache[key] = key + 1
        return cache[key]

    a, b, half, whole, total = load(x), load(x, 8), load(h), load(ints), lang.make_tile((), fill=1)
    alias, view, tiles, named = a, b.T, [a, b, load(x, 3)], {"first": b}
    u, v = lang.IndexVariable(1), lang.IndexVariable(n)
    walker = lang.make_tile_window(x, (8,))
    now, then = (lang.make_tile_window(lang.allocate_lds((8,), "float32"), (8,)) for _ in range(2))
    lang.store_tile(now, a)
    lang.store_tile(then, b)
    tally = lang.allocate_lds((8,), "int32")
    lang.store_tile(lang.make_tile_window(tally, (8,)), 0)
    lang.block_sync_lds()
    k, inner, flag, pair, items, table, members = 1, 0, False, (0, 1), [1, 2], {"k": 3}, {1}
    state, space, array, queue = State(), types.SimpleNamespace(k=1), np.arange(3), collections.deque([1, 2, 3])
    counter, source, cache, slots, calls, t, j = itertools.count(), numbers(), {}, [None, None], 0, None, None
"""
ENDING = [
    "emit(a)",
    "emit(b)",
    "emit(half)",
    "emit(whole)",
    "emit(total)",
    "emit(u.get())",
    "emit(lang.load_tile(now))",
]

# Python state: how to change it, and how to read it.
STATE = [
    (["k = 5", "k += 1", "k = -k", "k = 1"], "k"),
    (["advance()"], "inner"),
    (["flag = True", "flag = not flag", "k = k if flag else 2"], "(k if flag else 4)"),
    (["pair = (pair[0] + 2, 1)", "pair = pair[::-1]"], "pair[0]"),
    (
        ["items.append(4)", "items[0] += 1", "items.reverse()", "items += [7]", "items[-1] = 2"],
        "(items[-1] + len(items))",
    ),
    (["table['k'] += 1", "table['new'] = 1", "table.update(k=9)"], "sum(table.values())"),
    (["members.add(2)", "members ^= {3}"], "len(members)"),
    (["state.bump()", "state.count = 7"], "state.count"),
    (["State.shared += 1"], "state.shared"),
    (["space.k *= 2", "space.extra = 1"], "(space.k + len(vars(space)))"),
    (["array[0] += 1", "array += 1"], "int(array[0])"),
    (["queue.rotate()", "queue.append(0)"], "queue[0]"),
    (["next(counter)"], "next(counter)"),
    (["next(source)"], "next(source)"),
    (["TOTAL += 1"], "TOTAL"),
    (["a, b = b, a", "a = a + 1", "a = b", "alias = b"], "(a + alias)"),
    (
        ["tiles.reverse()", "tiles[0] = tiles[0] + 1", "tiles.append(b)", "tiles[0] = tiles[2]"],
        "(tiles[0] + len(tiles))",
    ),
    (["named['first'] = a"], "named['first']"),
    (["now, then = then, now"], "lang.load_tile(now)"),
    (["u, v = v, u"], "u.get()"),
    (["half += 1", "half *= a", "twice(half)", "whole += 0.5", "total += a"], "(half + whole + total)"),
    (["state.spare = b", "state.spare = b + 1"], "(1 if state.spare is None else 2)"),
]


class Writer:
    def __init__(self, seed, is_wild):
        self.rng, self.is_wild, self.names = random.Random(seed), is_wild, 0
        self.state = self.rng.sample(STATE, 2)

    def pick(self, *choices):
        """One of the texts, with each {kind} in it filled in afresh."""
        text, *parts = self.rng.choice(choices).replace("}", "{").split("{")
        for kind, rest in zip(parts[::2], parts[1::2]):
            text += getattr(self, kind)() + rest
        return text

    def fresh(self):
        self.names += 1
        return f"i{self.names}"

    # ---- Expressions ----

    def small(self):
        return str(self.rng.randint(1, 4))

    def leaf(self):
        return self.pick("n", "m", "u.get()", "v.get()", "lang.warp_id()", "lang.block_id()", *self.indices * 3)

    def index(self):
        return self.pick(
            *["{leaf}"] * 5,
            *("({leaf} + {small})", "({leaf} - {leaf})", "({index} // {small})", "({index} % {small})", "(-{leaf})"),
            *("({leaf} * {small} % 7)", "lang.minimum({leaf}, {small})", "lang.where({test}, {leaf}, {small})"),
            "lang.let('named', {leaf} + 1)",
            self.rng.choice(["lang.to_index(ints[{leaf}])", "lang.to_index(lang.argmax({held}))"]),
        )

    def test(self):
        return self.pick(
            *("({leaf} < {small})", "({leaf} % 2 == 0)", "({leaf} != {leaf})", "({index} >= {leaf})") * 2,
            *("~{test}", "({test} & {test})", "({test} | {test})", "({test} ^ {test})", "(True & {test})"),
        )

    def limits(self):
        return self.pick(
            *("n", "m", "{small}", "{leaf} % 3", "1, n", "0, n + 2, 2", "n, 0, -1", "0", "m, n"),
            "m, n - 1, lang.where(m < n, 1, -2)",
        )

    def while_loop(self):
        condition = self.pick("{test}", "{test}", "lang.reduce({held}, 'max') > {small}")
        return f"lang.while_loop(at_most({self.small()}, lambda: {condition}))"

    def held(self):
        return self.pick("a", "b", "alias", "view", "tiles[0]", "tiles[2]", "named['first']")

    def mask(self):
        return self.pick("({held} > {small})", "~{mask}", "({mask} & {test})", "({test} | {mask})")

    def tile(self):
        return self.pick(
            *("{held}", "{held}", "half", "whole", "load(x, {index})", "load(h, {small})", "lang.load_tile(walker)"),
            *("({tile} + {tile})", "({tile} - {index})", "({tile} * {small})", "({tile} % 5)", "({tile} // -3)"),
            *("lang.where({mask}, {tile}, {tile})", "lang.maximum({tile}, total)", "lang.cast_tile({tile}, {dtype})"),
            *("{across}", "{across}"),
        )

    def across(self):
        """Sums are of small integers, so their order does not matter."""
        return self.pick(
            *("lang.scan(lang.cast_tile({tile}, 'int8'), 'sum', 0)", "lang.scan({held}, latest_positive, 0)"),
            *("(a + lang.reduce({held}, latest_positive))", "(a - lang.argmin({tile}))", "(b + x[{index}])"),
            *("x[places() * {small} - {index}]", "h[whole]", "lang.join(lang.split({tile}, [3], 0)[::-1], 0)"),
        )

    def dtype(self):
        return self.pick("'float32'", "'float16'", "'int32'", "'int8'")

    def atomic(self):
        return self.pick("'add'", "'max'", "'min'", "'exchange'", "'xor'")

    def update(self):
        return self.pick("+= {tile}", "-= {index}", "*= -1", "%= 7", "//= 2", "+= {small}")

    # ---- Statements ----

    def advised(self):
        return self.pick(
            *("emit({tile})", "emit({index})", "{held} {update}", "{held} {update}", "total += {index}"),
            *("{held}.assign({tile})", "half.assign(half + {small})", "whole ^= {index}", "twice({held})"),
            *("u.set(u.get() + {small})", "u.set({index})", "v.set(v.get() - {leaf} % 3)"),
            "lang.move_tile_window(walker, ({leaf} % 3,))",
            "t = +{tile}\nt {update}\nemit(t)",
            "t = lang.cast_tile({tile}, {dtype})\nslots[0] = t\nt {update}\nemit(slots[0])",
            "j = {index}\nj += 1\nemit([j + p for p in range(2)][1])",
            "state.spare = {tile} + 1\nemit(state.spare)",
            "parts = []\nfor p in range(4):\n    if p == 1:\n        continue\n    parts.append({tile})\n"
            "    if p == 2:\n        break\nemit(sum(parts))",
            "t = lang.load_tile(now)\nlang.block_sync_lds()\nlang.store_tile(now, t + {small})\nlang.block_sync_lds()",
            *("LOG.append({small})", "state.seen.append('here')", "calls += 1"),
            "emit(squared({small}) + cached({small}))",
            "emit(lang.fetch_update(tally, {index}, places() - {small}, op={atomic}))\nlang.block_sync_lds()",
            "lang.exit_if({test} & {test})",
        )

    def wild(self, in_loop):
        changes, read = self.rng.choice(self.state)
        jumps = ["return", *(["continue", "break"] if in_loop else [])]
        return self.rng.choice(
            [
                *[self.rng.choice(changes)] * 6,
                *[f"emit({read})"] * 4,
                *[f"with lang.when({self.test()}):\n    {changes[0]}"] * 3,
                f"with lang.when({self.test()}):\n    {self.rng.choice(jumps)}",
                f"with lang.when({self.test()}):\n    emit(9)\n    {self.rng.choice(jumps)}",
                self.rng.choice(jumps),
                self.pick(
                    "emit(len([0 for _ in lang.range({limits})]))",
                    "emit(sum(1 for _ in steps(n)))",
                    "[emit(p) for p in lang.range({limits})]",
                    "try:\n    with lang.when({test}):\n        [][0]\n    emit(1)\nexcept IndexError:\n    pass",
                ),
            ]
        )

    def header(self):
        """A statement that takes a body, the indices that it binds, and whether it is a loop."""
        name, other, kind = self.fresh(), self.fresh(), self.rng.random()
        if kind < 0.35:
            return self.pick("with lang.when({test}):"), [], False
        if kind < 0.45:
            return self.pick("for _ in range({small} % 2 + 1):", "for _ in (1, 2):"), [], True
        loop = self.pick(*["lang.range({limits})"] * 4, "steps({leaf} % 3)", "even_steps(n)", *["{while_loop}"] * 2)
        if self.is_wild and kind > 0.9:
            wrapped = self.pick(
                f"{other}, {name} in enumerate({loop})",
                f"{name}, {other} in zip({loop}, [1, 1, 2])",
                f"{other}, {name} in zip(itertools.count(), {loop})",
            )
            return f"for {wrapped}:", [name, f"({name} * 0 + {other})"], True
        if self.is_wild and kind > 0.85:
            loop = self.pick(f"list({loop})", f"itertools.islice({loop}, 2)", f"itertools.chain({loop}, steps(m))")
        return f"for {name} in {loop}:", [name], True

    def block(self, depth, indices, in_loop):
        lines = []
        for _ in range(self.rng.randint(1, 3) + (2 if depth == 0 else 0)):
            self.indices, kind = indices, self.rng.random()
            if kind < (0.5, 0.35, 0.2, 0)[depth]:
                header, bound, is_loop = self.header()
                lines += [header, textwrap.indent(self.block(depth + 1, indices + bound, in_loop or is_loop), "    ")]
            else:
                lines.append(self.wild(in_loop) if self.is_wild and self.rng.random() < 0.3 else self.advised())
        return "\n".join(lines)


def program(seed, is_wild):
    """The text of a module that defines `kernel`, given `lang`."""
    writer = Writer(seed, is_wild)
    body = writer.block(0, [], False)
    reads = [f"emit({read})" for _, read in writer.state if is_wild and writer.rng.random() < 0.5]
    return PRELUDE + textwrap.indent("\n".join([body, *ENDING, *reads]), "    ") + "\n"
