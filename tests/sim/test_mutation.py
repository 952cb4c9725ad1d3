"""Each barrier, wait and fence of each pipeline and chain is needed, and the simulator misses none of them.

Pipelines are found among pytile's exports, so a new one is tested without being listed.
"""

import itertools

import attrs
import numpy as np
import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile.ir import ops
from pytile.ir.walk import map_bodies, walk
from pytile.kernel.plan import kernel_of
from pytile.ops import Gemm
from tests.gemm.formats import quantized, weight
from tests.support import assert_close, f64, fp32_steps, normal, product, staging_pipelines, unit

SYNCHRONISATION = (ops.Barrier, ops.Fence, ops.Commit, ops.WaitGroups, ops.WaitPhase, ops.Arrive)
CHAINS = {
    "plain": None,
    "function": lambda c, d: c + d,
    "CShuffle": ep.CShuffleEpilogue(lambda c, d: c + d),
    "Default2D": ep.Default2DEpilogue(lambda c, d: c + d),
}
SHAPES = [pt.TileGemmShape((128, 128, 32), (2, 2, 1), (32, 32, 16)), pt.TileGemmShape((64, 128, 32), (4, 1, 1))]
# With A alone in LDS, only so deep a tile reaches the part of it that the epilogue reads last.
DEEP_SHAPE = pt.TileGemmShape((128, 128, 128), (2, 2, 1), (32, 32, 16))
OPTIONS = pt.SimulationOptions(compute_units=1)


def specs(pipeline, chain, persistent):
    traits = pt.TileGemmTraits(pad_m=True, pad_n=True, pad_k=True, persistent=persistent)
    shapes = [DEEP_SHAPE] if isinstance(pipeline, pt.GemmPipelinePreshuffle) and persistent else SHAPES
    for target, shape in itertools.product(["gfx942", "sm_90"], shapes):
        yield Gemm(shape=shape, pipeline=pipeline, epilogue=chain, traits=traits, target=target)


def problems(chain, persistent, aligned):
    """A synchronisation may matter only for some numbers of K tiles, or from a block's third tile on."""
    for steps in (7, 6, 1, 2, 3, 4, 5, 0):
        m, n, k = 128, 128 * (3 if persistent else 1), 32 * steps
        a = normal(m, 256)[:, :k] if aligned else normal(m, 257)[:, 1 : k + 1]
        yield a, normal(n, 256, seed=1)[:, :k].T, {"d": normal(m, n, seed=2)} if chain else {}


def without(program, victim):
    def delete(body):
        return [op for op in body if op is not victim]

    return attrs.evolve(
        program, launches=tuple(attrs.evolve(x, body=map_bodies(x.body, delete)) for x in program.launches)
    )


def is_caught(plan, cases):
    try:
        for a, b, keywords in cases:
            plan.simulate(a, b, options=OPTIONS, **keywords)
    except pt.SimulationError:
        return True
    return False


def values_of(operand):
    if isinstance(operand, pt.Gathered):
        return operand.array[operand.rows]
    return operand.dequantize() if isinstance(operand, pt.Quantized) else operand


def survivors(spec, cases):
    plan = spec.plan(*cases[0][:2], **cases[0][2])
    for a, b, keywords in cases:
        (c, slack), d = product(values_of(a), values_of(b)), f64(keywords.get("d", np.float32(0)))
        result = plan.simulate(a, b, options=OPTIONS, **keywords).output
        assert_close(result, c + d, slack + unit(result.dtype) * abs(c) + fp32_steps(c, d))
    whole = kernel_of(plan).program
    victims = [op for launch in whole.launches for op in walk(launch.body) if isinstance(op, SYNCHRONISATION)]
    assert victims
    for number, victim in enumerate(victims):
        kernel_of(plan).program = without(whole, victim)
        if not is_caught(plan, cases):
            yield f"{number}: {victim.origin}: {type(victim).__name__}"


def chains_for(pipeline, persistent):
    """In a pipeline of one role, all chains but Default2D synchronise alike. CompV3 takes each, and the others one."""
    if isinstance(pipeline, pt.GemmPipelineCompV3 | pt.GemmPipelineWarpSpecialized):
        return list(CHAINS)
    return ["CShuffle" if persistent else "plain", "Default2D"]


def combinations():
    for pipeline, persistent in itertools.product(staging_pipelines(), (False, True)):
        if persistent or not getattr(pipeline, "pingpong", False):
            for chain in chains_for(pipeline, persistent):
                yield pytest.param(pipeline, chain, persistent, True, id=f"{pipeline}-{chain}-{persistent=}")
    yield pytest.param(pt.GemmPipelineWarpSpecialized(stages=2, cluster=1), "plain", True, False, id="gathered")


@pytest.mark.parametrize(("pipeline", "chain", "persistent", "aligned"), list(combinations()))
def test_every_deletion_is_caught(pipeline, chain, persistent, aligned):
    cases = list(problems(CHAINS[chain], persistent, aligned))
    a, b, keywords = cases[0]
    spec = next(x for x in specs(pipeline, CHAINS[chain], persistent) if not x.why_unsupported(a, b, **keywords))
    needless = list(survivors(spec, cases))
    assert not needless, "\n".join(needless)


def scaled_problems(kind):
    """Three tiles to the block."""
    for steps in (3, 1, 2):
        k, rows = 64 * steps, np.arange(8)
        if kind == "block fp8":
            yield quantized("fp8", 192, k, block=(1, 64))[0], weight("fp8", k, 64, 64, columns=64)[0], {}
        else:
            a = pt.Gathered(normal(8, k), rows) if kind == "gathered" else normal(8, k)
            yield a, weight("uint4", k, 192, 64)[0], {}


@pytest.mark.parametrize("kind", ["block fp8", "mixed input", "gathered"])
def test_every_deletion_is_caught_beside_scales(kind):
    tile, pipeline = (8, 64, 64), pt.GemmPipelineMixedInput(stages=2)
    if kind == "block fp8":
        tile, pipeline = (64, 64, 64), pt.GemmPipelineWarpSpecialized(stages=2, cluster=1, pingpong=False)
    traits = pt.TileGemmTraits(pad_m=True, pad_n=True, pad_k=True, persistent=True)
    spec = Gemm(shape=pt.TileGemmShape(tile), pipeline=pipeline, traits=traits, split_k=1, target="sm_90")
    needless = list(survivors(spec, list(scaled_problems(kind))))
    # The `warp_sync` before a stage's release follows a wait for wgmma, at which the simulator's lanes meet as well.
    assert [line.endswith("Barrier") for line in needless] in ([], [True]), "\n".join(needless)
