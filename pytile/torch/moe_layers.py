"""The specs of a layer of experts, under a name, since a custom op can be passed no function."""

import secrets
import weakref
from collections.abc import Callable, Hashable
from typing import cast

from pytile.core.bounded_dicts import remember
from pytile.core.errors import SpecError
from pytile.kernel.captures import Captures
from pytile.ops import FusedMoe, GroupedGemm
from pytile.ops.moe.fused import RecordingMoe, swiglu
from pytile.ops.moe.gate_gradients import GateGradients
from pytile.torch.functions import key_of, refuse_unguarded_captures, snapshot

_MOST_LAYERS = 256
Activation = Callable[..., object] | None


class Layer:
    def __init__(
        self,
        name: str,
        activation: Activation,
        pairing: str,
        up: GroupedGemm | None = None,
        down: GroupedGemm | None = None,
        copy_rows: bool | None = None,
    ) -> None:
        self.name = name
        self.forward = FusedMoe(activation, pairing, up=up, down=down, copy_rows=copy_rows)
        self.recording = RecordingMoe(activation, pairing, up=up, down=down, copy_rows=copy_rows)
        self.gate_gradients = GateGradients(activation or swiglu, pairing)
        self._captures = activation and Captures(activation, "the activation")
        self._version = 0

    def find_version(self) -> int:
        """It grows whenever a global or an attribute that the activation reads is seen to have changed."""
        if self._captures and self._captures.changed():
            self._captures = self._captures.anew()
            self._version += 1
        return self._version


# These have the same names in every process, so a saved program finds them.
_usual = {pairing: Layer(pairing, None, pairing) for pairing in ("halves", "interleaved")}
_recent: dict[Hashable, Layer] = {}
_in_graphs: dict[Hashable, Layer] = {}  # a graph holds only the name, and may run at any time
_by_name = weakref.WeakValueDictionary(_usual)


def find_layer(
    activation: Activation,
    pairing: str,
    up: GroupedGemm | None,
    down: GroupedGemm | None,
    copy_rows: bool | None,
    is_for_a_graph: bool = False,
) -> Layer:
    if activation is None and up is None and down is None and copy_rows is None and pairing in tuple(_usual):
        return _usual[pairing]
    key = key_of(activation), repr((pairing, up, down, copy_rows))
    layer = _recent.get(key) or _in_graphs.get(key)
    if layer is None:
        # A name that another process could give to another function would let a saved program run that one.
        name = f"{getattr(activation, '__name__', 'moe')} {secrets.token_hex(8)}"
        layer = Layer(name, cast(Activation, snapshot(activation)), pairing, up, down, copy_rows)
        _by_name[name] = remember(_recent, key, layer, _MOST_LAYERS)
    if is_for_a_graph:
        _in_graphs[key] = layer
    return layer


def name_for_a_graph(
    activation: Activation,
    pairing: str,
    up: GroupedGemm | None,
    down: GroupedGemm | None,
    copy_rows: bool | None,
    *guarded: object,
) -> str:
    """torch.compile runs this once and does not trace it. It compiles again when one of the arguments changes."""
    refuse_unguarded_captures(activation)
    return find_layer(activation, pairing, up, down, copy_rows, is_for_a_graph=True).name


# As `torch.compiler.assume_constant_result` does, which would import the compiler, and take a second or two.
vars(name_for_a_graph)["_dynamo_marked_constant"] = True


def layer_named(name: str) -> Layer:
    layer = _by_name.get(name)
    if layer is None:
        raise SpecError(
            f"this graph calls pytile.torch.moe with {name!r}, an activation or a tiling of another process; trace the "
            "model again here."
        )
    return layer
