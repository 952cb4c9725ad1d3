"""Epilogue ops that run a stage, and also store its slopes for the backward pass."""

import copy
from collections.abc import Mapping

import attrs

from pytile import epilogue as ep
from pytile import lang
from pytile.epilogue.chainer import lds_of, slice_multiple_of
from pytile.torch.derived.stages import Stage

_IS_MACHINERY = True
_HELD = "held slopes"  # on the context, from one op to the next


@attrs.frozen(eq=False)
class _FindSlopes(ep.EpilogueOp):
    stage: Stage
    names: tuple[str, ...]

    is_value_op = True

    @property
    def chain_label(self) -> str:
        return self.stage.ops[0].chain_label

    def declare_keywords(self) -> list[ep.Keyword]:
        return list(self.stage.keywords.values())

    def declare_slice_multiple(self) -> tuple[int, int]:
        return slice_multiple_of(ep.EpilogueChainer(self.stage.ops))

    def declare_lds(self, shape: ep.SliceShape) -> Mapping[str, int]:
        return {name: size for op in self.stage.ops for name, size in lds_of(op, op.chain_label, shape).items()}

    def __call__(self, ctx: ep.EpilogueContext) -> None:
        values = dict(zip(self.stage.values, ctx.parts if len(self.stage.values) > 1 else [ctx.tile]))

        def run_ops(*given: lang.Tile) -> lang.Tile:
            followed = dict(zip(self.names, given))
            inner = copy.copy(ctx)
            vars(inner)["read"] = lambda name: +followed[name] if name in followed else ctx.read(name)
            inner.parts = [followed.get(name, value) for name, value in values.items()]
            inner.tile = inner.parts[0]
            for op in self.stage.ops:
                op(inner)
            return inner.tile

        arguments = [values[name] if name in values else ctx.read(name) for name in self.names]
        value, pullback = lang.vjp(run_ops, *arguments)
        vars(ctx)[_HELD] = [*pullback(1.0), ctx.tile, value]
        ctx.tile = value


@attrs.frozen(eq=False)
class _FindSlopesOfGate(_FindSlopes, ep.NarrowingOp):
    @property
    def parts(self) -> int:  # type: ignore[override]  # it is only read
        return len(self.stage.values)

    @property
    def pairing(self) -> str:  # type: ignore[override]  # likewise
        gate = self.stage.ops[0]
        assert isinstance(gate, ep.NarrowingOp)
        return gate.pairing


@attrs.frozen
class _Recall(ep.EpilogueOp):
    """Only the current value can go the target's fastest way to memory."""

    position: int

    is_value_op = True

    def declare_lds(self, shape: ep.SliceShape) -> Mapping[str, int]:
        return {}

    def __call__(self, ctx: ep.EpilogueContext) -> None:
        ctx.tile = vars(ctx)[_HELD][self.position]


def keeping_slopes(stage: Stage, outputs: Mapping[str, str], replaces_value: bool) -> list[ep.EpilogueOp]:
    """Ops that store the stage's slope by each name to that further output. They leave its value, or the one before."""
    find = _FindSlopesOfGate if len(stage.values) > 1 else _FindSlopes
    ops: list[ep.EpilogueOp] = [find(stage, tuple(outputs))]
    for position, output in enumerate(outputs.values()):
        ops += [_Recall(position), ep.StoreOp(to=output)]
    return [*ops, _Recall(-1 if replaces_value else -2)]
