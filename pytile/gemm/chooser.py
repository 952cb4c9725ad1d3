"""Gives each bucket of sizes its kernel, for one kind of call."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pytile import lang
from pytile.core.index import same
from pytile.gemm import cost, pads
from pytile.gemm.buckets import Buckets, largest_problem
from pytile.gemm.case import GemmSizes
from pytile.gemm.cost import Costs
from pytile.gemm.menu import pick_menu
from pytile.gemm.offers import Given, Offer, gathering_case, list_offers, pads_of
from pytile.gemm.rounding import values_between
from pytile.gemm.ways import Realignable, Way
from pytile.targets import Target

MENU_ROWS = 4096  # up to this M, one weight gets a menu
MOST_KERNELS = 10  # on a menu
_POWER_OF_TWO_WEIGHT = 8  # such an M is the commonest, so its loss counts as another's of twice the size
_PAD_FACTOR = 1.02  # a guess at the cost of each pad, which only ranks kernels of a menu
_WORTH_TIMING = 1.6  # times the cycles of the best
_MOST_TABLES = 256


class Kernel(NamedTuple):
    offer: int  # its number
    split_k: int
    unpadded: tuple[bool, ...]  # for M, N and K: whether a pad that is open is left out


class Choice(NamedTuple):
    kernel: Kernel
    m: tuple[int, ...]  # every bucket that gets this kernel from the same menu


class GemmChooser:
    def __init__(self, given: Given, realignable: Realignable, target: Target) -> None:
        problems = realignable.problems
        self.largest = largest_problem(problems)
        self.offers = list_offers(given, realignable, self.largest, target)
        self.gathering = gathering_case(given, realignable, self.largest, target)
        self.share = realignable.share_of(self.largest)
        self.buckets = Buckets(problems, self.largest, self.offers)
        traits = [pads_of(offer.case.traits) for offer in self.offers]
        self._open_pads = np.array([[pad is None for pad in each] for each in traits])  # [offer, axis]
        self._promises = np.array([[pad is False for pad in each] for each in traits])
        self.problem = problem = problems[self.largest]
        # Otherwise more than M changes with M.
        self._m_is_free = "m" in self.buckets.roundings and len(problems) == 1 and self.buckets.sharing["a"] != "other"
        self._has_rows_of_tokens = not problem.is_grouped and lang.contiguous_axis(problem.a) == 1
        self.serves_one_weight = self._has_rows_of_tokens and (
            same(problem.sizes[0], 1) or self.buckets.sharing["b"] == "batches"
        )
        self._table = functools.lru_cache(maxsize=_MOST_TABLES)(self._make_table)

    def has_menu(self, values: Mapping[str, int]) -> bool:
        m = values["m"]
        is_one_weight = values["batch"] == 1 or self.buckets.sharing["b"] == "batches"
        is_listed = self._has_rows_of_tokens and is_one_weight and len(self._neighbours(m)) > 1
        return is_listed and m <= self.buckets.roundings["m"].ends(MENU_ROWS)[1]

    def choose(self, values: Mapping[str, int], units: int, most_kernels: int = MOST_KERNELS) -> Choice:
        """It costs about as much to judge many values of M as one, so its neighbours are chosen for too, and kept."""
        return self._table_of(values, units, most_kernels)[values["m"]]

    def _table_of(self, values: Mapping[str, int], units: int, most_kernels: int) -> dict[int, Choice]:
        others = tuple((name, value) for name, value in values.items() if name != "m")
        return self._table(
            others, self._neighbours(values["m"]), units, most_kernels if self.has_menu(values) else None
        )

    def list_menu(self, values: Mapping[str, int], units: int, most_kernels: int) -> list[Choice]:
        return list(dict.fromkeys(self._table_of(values, units, most_kernels).values()))

    def estimate(self, choices: Sequence[Choice], values: Mapping[str, int], units: int) -> list[float]:
        """The cycles of each at these sizes, whichever it was chosen for."""
        splits = np.array([[[choice.kernel.split_k]] for choice in choices], np.float64)
        sizes = self.sizes(values, [values["m"]], units)
        return cost.estimate_splits([self.offer_of(choice) for choice in choices], sizes, splits).ravel().tolist()

    def least_cycles(self, values: Mapping[str, int], m: Sequence[int], units: int) -> list[float]:
        """Those of the best kernel for each M."""
        return cost.estimate(self.offers, self.sizes(values, m, units)).cycles.min(axis=(0, 1)).tolist()

    def gathering_cycles(self, values: Mapping[str, int], units: int) -> float:
        """Those of the copies that a fitted kernel would run on."""
        assert self.gathering is not None
        case, way = self.gathering
        return cost.copying_cycles(way, case, self.buckets.sizes(values, [values["m"]], units, way)).item()

    def _neighbours(self, m: int) -> tuple[int, ...]:
        """The buckets up to MENU_ROWS, or those of the same doubling beyond."""
        if not self._m_is_free:
            return (m,)
        rounding = self.buckets.roundings["m"]
        first, last = 1, rounding.ends(MENU_ROWS)[1]
        while last < m:
            first, last = last + 1, 2 * last
        values = values_between(rounding, first, last)
        if self._promises[:, 0].all():  # any other M is refused
            values = tuple(value for value in values if value % rounding.grain == 0)
        return values if m in values else (m,)

    def sizes(self, values: Mapping[str, int], m: Sequence[int], units: int) -> dict[Way, GemmSizes]:
        ways = {offer.way for offer in self.offers}
        return {way: self.buckets.sizes(values, m, units, way) for way in ways}

    def _breaks_promise(self, fitting: pads.Flags) -> pads.Flags:
        """[offer, M]: a pad of False is given, and the tile does not fit that axis, though another offer's does."""
        breaks = (self._promises[:, :, None] & ~fitting).any(axis=1)
        found: pads.Flags = breaks & ~breaks.all(axis=0)
        return found

    def _costs(self, sizes: Mapping[Way, GemmSizes], dividing: pads.Flags) -> Costs:
        split_k, cycles = cost.estimate(self.offers, sizes)
        if self._promises.any():
            cycles = np.where(self._breaks_promise(dividing)[:, None], np.inf, cycles)
        return Costs(split_k, cycles)

    def _may_go_unpadded(
        self, values: Mapping[str, int], m: Sequence[int], units: int, costs: Costs, dividing: pads.Flags
    ) -> pads.Flags:
        """[offer, axis, M]"""
        is_empty = 0 in (values["batch"], values["n"], values["k"], m[0])
        if is_empty or not (self._open_pads | self._promises).any():
            return np.zeros_like(dividing)
        least_values = {name: self.buckets.smallest(name, value) for name, value in values.items()}
        least_m = tuple(self.buckets.smallest("m", value) for value in m)
        is_exact = least_values == values and least_m == m
        least_costs = costs if is_exact else self._costs(self.sizes(least_values, least_m, units), dividing)
        return pads.may_leave_out(self.offers, dividing, pads.possible_winners(least_costs, costs))

    def _make_table(
        self, others: tuple[tuple[str, int], ...], m: tuple[int, ...], units: int, most_kernels: int | None
    ) -> dict[int, Choice]:
        # 1. The cycles of every offer, at every M.
        values = dict(others)
        sizes = self.sizes(values, m, units)
        dividing = pads.divides(self.offers, self.buckets.multiples(values, m))
        costs = self._costs(sizes, dividing)

        # 2. What the pads allow, be they open or promised.
        may_go_unpadded = self._may_go_unpadded(values, m, units, costs, dividing)
        unpadded = may_go_unpadded & self._open_pads[:, :, None]
        is_barred = self._breaks_promise(dividing) | self._breaks_promise(may_go_unpadded)

        # 3. Each M's own best kernel.
        cycles = np.where(is_barred[:, None], np.inf, costs.cycles)
        columns = np.arange(len(m))
        offers, ways = np.divmod(cycles.reshape(-1, len(m)).argmin(axis=0), cycles.shape[1])
        splits = costs.split_k[offers, ways, columns].astype(int)
        flags = map(tuple, unpadded[offers, :, columns].tolist())
        kernels = list(map(Kernel, offers.tolist(), splits.tolist(), flags))
        if most_kernels is None:
            return {value: Choice(kernel, (value,)) for value, kernel in zip(m, kernels)}

        # 4. A few of those serve them all.
        kernels = self._from_a_menu(kernels, m, sizes, is_barred, unpadded, most_kernels)
        served: dict[Kernel, list[int]] = {}
        for value, kernel in zip(m, kernels):
            served.setdefault(kernel, []).append(value)
        choices = {kernel: Choice(kernel, tuple(own)) for kernel, own in served.items()}
        return {value: choices[kernel] for value, kernel in zip(m, kernels)}

    def _from_a_menu(
        self,
        best: Sequence[Kernel],
        m: Sequence[int],
        sizes: Mapping[Way, GemmSizes],
        is_barred: pads.Flags,
        unpadded: pads.Flags,
        most_kernels: int,
    ) -> list[Kernel]:
        """A kernel for each M, in place of its `best`."""
        # 1. The pool has each best kernel, and the same with more pads, which serves more sizes.
        pool = list(dict.fromkeys(best))
        pool += [kernel._replace(unpadded=(False, *kernel.unpadded[1:])) for kernel in pool]
        pool += [kernel._replace(unpadded=(False, False, False)) for kernel in pool]
        pool = list(dict.fromkeys(pool))

        # 2. Their cycles at every M, which are infinite where they may not be used.
        tilings = list(dict.fromkeys((kernel.offer, kernel.split_k) for kernel in pool))
        splits = np.array([[[split_k]] for _, split_k in tilings], np.float64)
        of_tilings = cost.estimate_splits([self.offers[offer] for offer, _ in tilings], sizes, splits)[:, 0]
        cycles = of_tilings[[tilings.index((kernel.offer, kernel.split_k)) for kernel in pool]]
        offers = [kernel.offer for kernel in pool]
        left_out = np.array([kernel.unpadded for kernel in pool])
        cycles /= _PAD_FACTOR ** left_out.sum(axis=1, keepdims=True)
        cycles[(left_out[:, :, None] & ~unpadded[offers]).any(axis=1)] = np.inf
        cycles[is_barred[offers]] = np.inf

        # 3. The largest M keeps its best, and each M takes the cheapest on the menu.
        weights = np.array([_POWER_OF_TWO_WEIGHT if value.bit_count() == 1 else 1 for value in m], np.float64)
        menu = pick_menu(cycles, weights, most_kernels, first=pool.index(best[-1]))
        picks = cycles[menu].argmin(axis=0).tolist()
        is_served = np.isfinite(cycles[menu].min(axis=0)).tolist()
        return [pool[menu[pick]] if served else own for pick, served, own in zip(picks, is_served, best)]

    def rank(self, values: Mapping[str, int], units: int) -> Iterator[Choice]:
        """For sizes that are exact: every kernel that the cost does not rule out, the cheapest first."""
        m = (values["m"],)
        dividing = pads.divides(self.offers, self.buckets.multiples(values, m))
        split_k, cycles = self._costs(self.sizes(values, m, units), dividing)
        unpadded = (dividing[:, :, 0] & self._open_pads).tolist()
        kernels = []
        for place in np.argsort(cycles, axis=None, kind="stable"):
            offer, way = divmod(int(place), cycles.shape[1])
            if cycles[offer, way, 0] <= _WORTH_TIMING * cycles.min():
                kernels.append(Kernel(offer, int(split_k[offer, way, 0]), tuple(unpadded[offer])))
        return (Choice(kernel, m) for kernel in dict.fromkeys(kernels))

    def offer_of(self, choice: Choice) -> Offer:
        return self.offers[choice.kernel.offer]
