"""`GroupedGemm`'s rule. Lists of matrices take one launch forward, and go backward one group at a time."""

from collections.abc import Collection, Mapping, Sequence

from torch import Tensor

from pytile.core.errors import SpecError
from pytile.kernel.names import ListItem
from pytile.torch.derived.forms import by_item
from pytile.torch.derived.gemm import GemmRule
from pytile.torch.derived.rule import Arguments, Made, Run, Wanted


def _of_any_group(wanted: Wanted) -> Wanted:
    """The groups share one kernel, so each keeps what any needs."""
    return tuple(dict.fromkeys(name.list_name for name in wanted if isinstance(name, ListItem)))


def _share(value: object, group: int) -> object:
    """A number serves all groups."""
    return value[group] if isinstance(value, Sequence) else value


class GroupedGemmRule(GemmRule):
    def _split(self, arguments: Arguments) -> list[Arguments] | None:
        """None for a call with offsets."""
        if not isinstance(arguments.get("a"), Sequence):
            return None
        if outputs := [name for name in ("out", *self.output_names) if name in arguments]:
            raise SpecError(f"pytile.torch.function takes no {outputs[0]} beside lists of matrices; use offsets=.")
        lists = [name for name, keyword in self.keywords.items() if keyword.use == "inputs"]
        try:
            return [
                {
                    name: [_share(item, group) for item in value] if name in lists else _share(value, group)
                    for name, value in arguments.items()
                }
                for group in range(len(arguments["a"]))
            ]
        except (IndexError, TypeError):
            self.spec.outputs(**arguments)  # which says which list is too short
            raise

    def forward(self, run: Run, arguments: Arguments, wanted: Wanted) -> Made:
        groups = self._split(arguments)
        if groups is None:
            return super().forward(run, arguments, wanted)
        prepared = [self.prepare(group, _of_any_group(wanted)) for group in groups]
        kept = {name: [each.kept[name] for each in prepared] for name in prepared[0].kept}
        return Made(by_item({"out": run(prepared[0].spec, **arguments, **kept)}), by_item(kept))

    def list_unread(self, arguments: Arguments, wanted: Wanted) -> Collection[str]:
        groups = self._split(arguments)
        if groups is None:
            return super().list_unread(arguments, wanted)
        unread = super().list_unread(groups[0], _of_any_group(wanted))
        return {ListItem(name, group) for name in unread for group in range(len(groups))}

    def backward(
        self, run: Run, arguments: Arguments, kept: Mapping[str, Tensor], grads: Mapping[str, Tensor], wanted: Wanted
    ) -> Mapping[str, Tensor]:
        groups = self._split(arguments)
        if groups is None:
            return super().backward(run, arguments, kept, grads, wanted)
        gradients: dict[str, Tensor] = {}
        for group, own in enumerate(groups):
            if (grad := grads.get(ListItem("out", group))) is not None:
                suffix = f"[{group}]"
                own_kept = {name.removesuffix(suffix): each for name, each in kept.items() if name.endswith(suffix)}
                found = super().backward(run, own, own_kept, {"out": grad}, _of_any_group(wanted))
                gradients |= {ListItem(name, group): gradient for name, gradient in found.items()}
        return gradients
