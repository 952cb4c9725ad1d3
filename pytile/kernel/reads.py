"""What a function's code takes from outside itself, found in its bytecode.

`c * config.scale + helper(table)` has three reads: `config.scale`, `helper` and `table`. The code cannot have seen the
rest of `config`, but may have seen all of `helper` and of `table`. Whatever else it handles, it was given, or made.
"""

import dis
import functools
import itertools
import types
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

import attrs


class Path(NamedTuple):
    """A name, and the attributes that are taken from it at once."""

    scope: Literal["global", "cell", "first parameter", "import", "local"]
    name: str
    attributes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return ".".join((self.name, *self.attributes))

    def extended(self, *attributes: str) -> "Path":
        return self._replace(attributes=self.attributes + attributes)


class Read(NamedTuple):
    path: Path
    line: int
    # Something called `debug` that is given the value, or the function that reads it, and nothing else is.
    only_for: Path | None = None
    is_in_callback: bool = False  # it is the function that is given


@attrs.define
class _Step:
    """An instruction, or a run of them that loads one path or makes one function."""

    name: str  # the instruction's; or "path", "function" or "label"
    value: object
    pushes: int  # less what it pops
    line: int
    only_for: Path | None = None


_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_VARIABLE_STORES = ("STORE_FAST", "STORE_DEREF")
_VARIABLE_OPCODES = (*dis.haslocal, *dis.hasfree)
_JUMP_OPCODES = (*dis.hasjrel, *dis.hasjabs)


def _instructions(code: types.CodeType) -> Iterator[_Step]:
    """Much the same in each version of Python."""
    line = code.co_firstlineno
    for instruction in dis.get_instructions(code):
        name, value = instruction.opname.replace("_BORROW", ""), instruction.argval
        line = (instruction.positions and instruction.positions.lineno) or line
        if instruction.is_jump_target or instruction.opcode in _JUMP_OPCODES:
            yield _Step("label", None, 0, line)
        if instruction.opcode in _VARIABLE_OPCODES and isinstance(value, tuple):  # as in STORE_FAST_LOAD_FAST
            for action, variable in zip(name.split("_")[::2], value):
                yield _variable_step(code, f"{action}_FAST", variable, line)
        elif instruction.opcode in _VARIABLE_OPCODES and name.startswith("LOAD"):
            step = _variable_step(code, name, value, line)
            yield attrs.evolve(step, pushes=dis.stack_effect(instruction.opcode, instruction.arg))
        elif name in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            yield _Step("path", Path("global", value), dis.stack_effect(instruction.opcode, instruction.arg), line)
        elif name != "EXTENDED_ARG":
            yield _Step(name, value, dis.stack_effect(instruction.opcode, instruction.arg), line)


def _variable_step(code: types.CodeType, name: str, variable: str, line: int) -> _Step:
    if name == "STORE_FAST":
        return _Step(name, variable, -1, line)
    if name == "LOAD_CLOSURE" or (name == "LOAD_FAST" and variable in (*code.co_cellvars, *code.co_freevars)):
        return _Step("LOAD_CLOSURE", variable, 1, line)  # the cell, and not its contents
    return _Step("path", Path("local", variable), 1, line)


def _steps(code: types.CodeType) -> list[_Step]:
    steps: list[_Step] = []
    for step in _instructions(code):
        last = steps[-1] if steps else _Step("label", None, 0, 0)
        if step.name in _ATTRIBUTE_LOADS and isinstance(last.value, Path):
            last.value = last.value.extended(str(step.value))
            last.pushes += step.pushes
        elif step.name == "MAKE_FUNCTION" and isinstance(last.value, types.CodeType):
            function = _Step("function", last.value, steps.pop().pushes + step.pushes, step.line)
            if [earlier.name for earlier in steps[-2:]] == ["LOAD_CLOSURE", "BUILD_TUPLE"]:
                function.pushes += steps.pop().pushes
                while steps and steps[-1].name == "LOAD_CLOSURE":
                    function.pushes += steps.pop().pushes
            steps.append(function)
        elif (last.name, step.name) in (("function", "SET_FUNCTION_ATTRIBUTE"), ("PRECALL", "CALL")):
            last.name = "CALL" if step.name == "CALL" else last.name
            last.pushes += step.pushes
        else:
            steps.append(step)
    return steps


def _arguments(steps: list[_Step]) -> list[_Step]:
    """Of the steps after a callee, those that are a whole argument of its call."""
    stack: list[_Step | None] = []
    for step in steps[1:] if steps[0].name == "PUSH_NULL" else steps:
        if step.name == "CALL" and step.value == len(stack):
            return [argument for argument in stack if argument]
        depth = len(stack) + step.pushes
        if step.name == "label" or depth < 1:
            break
        if step.name in ("path", "function", "LOAD_CONST") and step.pushes == 1:
            stack.append(step)
        else:
            del stack[depth - 1 :]  # the top is the step's result
            stack += [None] * (depth - len(stack))
    return []


def _mark_debugging(code: types.CodeType, steps: list[_Step], outside: Mapping[str, list[Path]]) -> None:
    for at, step in enumerate(steps):
        if isinstance(step.value, Path) and str(step.value).rpartition(".")[2] == "debug":
            callees = _meanings(step.value, outside)
            for argument in _arguments(steps[at + 1 :]) if len(callees) == 1 else ():
                argument.only_for = callees[0]
    for step, store in itertools.pairwise(steps):
        if step.name == "function" and store.name == "STORE_FAST":  # a `def` that no other function can see
            loads = [load for load in steps if isinstance(load.value, Path) and load.value.name == store.value]
            uses = {load.only_for for load in loads}
            step.only_for = uses.pop() if len(uses) == 1 else None


def _meanings(path: Path, outside: Mapping[str, list[Path]]) -> list[Path]:
    if path.scope != "local":
        return [path]
    return [root.extended(*path.attributes) for root in outside.get(path.name, [])]


def _imports(steps: list[_Step]) -> Iterator[tuple[Path, _Step]]:
    """What each import gives, and the step that stores it. A relative name starts with its dots."""
    for at, step in enumerate(steps):
        if step.name != "IMPORT_NAME":
            continue
        level, names = steps[at - 2].value, steps[at - 1].value
        assert isinstance(level, int)
        module = path = Path("import", "." * level + str(step.value))
        if names is None:  # `import a.b` gives a
            path = Path("import", module.name.partition(".")[0])
        remaining = len(names) if isinstance(names, tuple) else 1
        for later in steps[at + 1 :]:
            if later.name == "IMPORT_FROM":
                path = path.extended(str(later.value))
            elif later.name.startswith("STORE"):
                yield path, later
                path, remaining = module, remaining - 1
                if not remaining:
                    break


def _reads(code: types.CodeType, given: Mapping[str, list[Path]]) -> Iterator[Read]:
    """`given` says what some variables may stand for."""
    steps, outside = _steps(code), dict(given)
    for path, store in _imports(steps):
        variable = str(store.value)
        if store.name in _VARIABLE_STORES and variable not in code.co_freevars:
            outside[variable] = [*outside.get(variable, []), path]
        else:
            yield Read(path, store.line)
    _mark_debugging(code, steps, outside)
    for step in steps:
        if isinstance(step.value, Path):
            yield from (Read(path, step.line, step.only_for) for path in _meanings(step.value, outside))
        elif isinstance(step.value, types.CodeType):
            shared = {name: outside[name] for name in step.value.co_freevars if name in outside}
            for read in _reads(step.value, shared):
                yield read._replace(only_for=step.only_for, is_in_callback=True) if step.only_for else read


@functools.lru_cache(maxsize=4096)
def reads(code: types.CodeType) -> tuple[Read, ...]:
    """Those of the functions that it defines are among them."""
    given = {name: [Path("cell", name)] for name in code.co_freevars}
    if code.co_argcount:
        given[code.co_varnames[0]] = [Path("first parameter", code.co_varnames[0])]
    found: dict[Read, Read] = {}
    for read in _reads(code, given):
        found.setdefault(read._replace(line=0), read)
    return tuple(found.values())


@functools.lru_cache(maxsize=4096)
def words(code: types.CodeType) -> frozenset[str]:
    """Every name and string in it: all the attributes that it may ask anything for."""
    found = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            found |= words(constant)
        else:
            items = constant if isinstance(constant, tuple | frozenset) else [constant]
            found |= {item for item in items if isinstance(item, str)}
    return frozenset(found)
