"""Reads LLVM's AMDGPU assembly: each function's instructions, their source lines, and which may follow which."""

import re

import attrs

from pytile.ir.outline import Kind

WAVE_BARRIER = "wave barrier"  # it makes no code, and LLVM prints it as a comment in its place among the instructions
_FUNCTION = re.compile(r"^\s*\.type\s+(\w+),@function$(.*?)^\.Lfunc_end", re.M | re.S)
_LDS_ATOMICS = ("ds_add", "ds_max", "ds_min", "ds_and", "ds_or", "ds_xor", "ds_wrxchg", "ds_cmpst")
_BLOCK_LABEL = re.compile(r"\.LBB\w+")


@attrs.frozen
class Instruction:
    name: str
    operands: tuple[str, ...]  # modifiers too
    line: int  # of the source; 0 if the compiler lost it

    def __str__(self) -> str:
        return f"`{' '.join([self.name, *self.operands])}`"

    @property
    def lds_access(self) -> Kind | None:
        """ds_bpermute and ds_swizzle only move values between lanes, and are none."""
        if self.name.startswith(("ds_read", "ds_load")):
            return "LDS read"
        if self.name.startswith(("ds_write", "ds_store", *_LDS_ATOMICS)):
            return "LDS write"
        if self.name.startswith("global_load_lds") or (self.name.startswith("buffer_load") and "lds" in self.operands):
            return "copy to LDS"
        return None


@attrs.frozen
class Function:
    """It starts at its first instruction."""

    instructions: list[Instruction]
    successors: list[list[int]]  # for each instruction, the positions of those that may run next


def read_functions(assembly: str) -> dict[str, Function]:
    return {name: _read_function(text) for name, text in _FUNCTION.findall(assembly)}


def _read_function(text: str) -> Function:
    instructions: list[Instruction] = []
    labels: dict[str, int] = {}
    line = 0
    for row in text.split("\n"):
        words = row.partition(";")[0].replace(",", " ").split()
        if not words:
            if row.strip() == f"; {WAVE_BARRIER}":
                instructions.append(Instruction(WAVE_BARRIER, (), 0))
        elif words[0] == ".loc":  # file, line, column
            line = int(words[2])
        elif words[0].endswith(":"):
            labels[words[0].removesuffix(":")] = len(instructions)
        elif not words[0].startswith("."):
            instructions.append(Instruction(words[0], tuple(words[1:]), line))
    return Function(instructions, _successors(instructions, labels))


def _successors(instructions: list[Instruction], labels: dict[str, int]) -> list[list[int]]:
    successors = []
    far_target: list[int] = []  # a branch that is too long for s_branch adds its label to the program counter
    for at, instruction in enumerate(instructions):
        name, following = instruction.name, [at + 1]
        if name == "s_endpgm":
            following = []
        elif name == "s_branch":
            following = [labels[instruction.operands[0]]]
        elif name.startswith("s_cbranch"):
            following.append(labels[instruction.operands[0]])
        elif name.startswith("s_setpc"):
            following, far_target = far_target, []
        elif name.startswith("s_add") and (label := _BLOCK_LABEL.search(instruction.operands[-1])):
            far_target = [labels[label[0]]]
        successors.append([position for position in following if position < len(instructions)])
    return successors


def reversed_edges(successors: list[list[int]]) -> list[list[int]]:
    predecessors: list[list[int]] = [[] for _ in successors]
    for at, following in enumerate(successors):
        for position in following:
            predecessors[position].append(at)
    return predecessors


def without_line_tables(assembly: str) -> str:
    """The same code, for people to read."""
    sections = re.sub(
        r"^\t\.section\t\.debug_.*\n(?:(?!\t\.section|\t\.ident|\t\.amdgpu_metadata).*\n)*", "", assembly, flags=re.M
    )
    return re.sub(r"^(?:\t\.loc\t|\t\.file\t|\t\.cfi_|\.Ltmp\d+:|\.Lfunc_begin).*\n", "", sections, flags=re.M)
