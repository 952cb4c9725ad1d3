"""Epilogue ops. `a >> b` chains them, and the chain takes a GEMM's accumulator to memory."""

from pytile.epilogue.chainer import EpilogueChainer, EpilogueOp, NarrowingOp
from pytile.epilogue.context import EpilogueContext
from pytile.epilogue.gated import GatedEpilogue, GatedOp
from pytile.epilogue.keywords import Keyword, call_with_keywords, function_keywords
from pytile.epilogue.ops import (
    CastAndStoreToLdsOp,
    CShuffleEpilogue,
    Default2DEpilogue,
    ElementwiseOp,
    LoadFromLdsOp,
    MoveWindowsOp,
    ScaleRowColOp,
    ScaleScalarOp,
    StoreOp,
)
from pytile.epilogue.quantize import QuantizeOp
from pytile.epilogue.reduce import ReduceOp
from pytile.epilogue.rotary import RotaryOp
from pytile.epilogue.slices import SliceShape

__all__ = [
    "CShuffleEpilogue",
    "CastAndStoreToLdsOp",
    "Default2DEpilogue",
    "ElementwiseOp",
    "EpilogueChainer",
    "EpilogueContext",
    "EpilogueOp",
    "GatedEpilogue",
    "GatedOp",
    "Keyword",
    "LoadFromLdsOp",
    "MoveWindowsOp",
    "NarrowingOp",
    "QuantizeOp",
    "ReduceOp",
    "RotaryOp",
    "ScaleRowColOp",
    "ScaleScalarOp",
    "SliceShape",
    "StoreOp",
    "call_with_keywords",
    "function_keywords",
]
