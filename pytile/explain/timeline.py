"""Times one block that has a compute unit to itself.

A team's warps go through their ops together. Between two waits, its work on the different parts of the compute unit
overlaps. A load is sent as early as a compiler could move it, and the team waits where it first needs the data.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from pytile.explain.costs import Cost, instruction_count
from pytile.explain.occupancy import SIMDS
from pytile.explain.rates import Rates, overlapped
from pytile.explain.work import Body, Loop, Roles, Work, each_work, is_copy
from pytile.ir import ops
from pytile.ir.values import LdsBuffer, Register
from pytile.ir.walk import written

_MBARRIER_BYTES = 8
_UNHIDDEN_SHARE = 0.75  # of a load's latency
_SETTLING_ROUNDS = 2  # after which a loop is taken to have found its pace


class _Arrival(NamedTuple):
    time: float
    load: Work | None = None
    round: int = -1  # in which it was sent
    is_for_all: bool = True  # of the team's warps at once


class _Ring(NamedTuple):
    """Bulk loads that one array of mbarriers announces."""

    load: Work
    stages: int
    transfer: float  # cycles, for each wait


def _rings(body: Body, costs: Mapping[Work, Cost]) -> dict[LdsBuffer, _Ring]:
    transfers: dict[LdsBuffer, float] = defaultdict(float)
    waits: dict[LdsBuffer, float] = defaultdict(float)
    loads = {}
    for work, runs, _ in each_work(body):
        if isinstance(work.op, ops.BulkLoad):
            transfers[work.op.barrier.buffer] += runs * costs[work].port
            loads[work.op.barrier.buffer] = work
        elif isinstance(work.op, ops.WaitPhase):
            waits[work.op.barrier.buffer] += runs
    return {
        buffer: _Ring(load, buffer.nbytes // _MBARRIER_BYTES, transfers[buffer] / waits[buffer])
        for buffer, load in loads.items()
        if waits[buffer]
    }


class Timeline:
    """Times are in cycles. `unhidden` are the loads that a loop waits for soon after it sends them."""

    def __init__(self, body: Body, costs: Mapping[Work, Cost], rates: Rates) -> None:
        self._costs, self._rates = costs, rates
        self._rings = _rings(body, costs)
        self._now = rates.block_latency
        self._started = self._now  # when the ops began that a load could be moved before
        self._pending: dict[str, float] = defaultdict(float)  # each part's work since `_now`
        self._port_free = self._matrix_free = 0.0
        self._ring_arrival = 0.0
        self._barrier = self._now  # the last time at which all the team's warps had to wait
        self._tiles: dict[Register, _Arrival] = {}
        self._open: dict[str, _Arrival] = {}  # by queue: the last op of the group that is not yet committed
        self._groups: dict[str, tuple[_Arrival, ...]] = {}
        self._round, self._rounds_begun = -1, 0
        self.unhidden: set[Work] = set()
        self.teams = 1  # of the role that takes longest
        self._run(body)
        self.cycles = max(self._settled(), self._port_free, self._matrix_free)

    def _clock(self) -> float:
        return self._now + overlapped(self._rates.overlap, *self._pending.values())

    def _settled(self) -> float:
        self._now = self._started = self._clock()
        self._pending.clear()
        return self._now

    def _wait(self, arrival: _Arrival, share: float) -> None:
        clock = self._clock()
        if arrival.time > clock:
            self._now = clock + (arrival.time - clock) * min(share, 1)
            self._pending.clear()
            if arrival.is_for_all:
                self._barrier = self._now
            if arrival.load and min(arrival.round, self._round) >= 0:
                is_sent_late = arrival.time - clock > _UNHIDDEN_SHARE * self._latency(arrival.load)
                if arrival.round == self._round or is_sent_late:
                    self.unhidden.add(arrival.load)

    def _run(self, body: Body, share: float = 1) -> None:
        for item in body:
            if isinstance(item, Work):
                self._work(item, share * item.share)
            elif isinstance(item, Loop):
                self._loop(item, share * item.share)
            else:
                self._roles(item, share * item.share)

    def _work(self, work: Work, share: float) -> None:
        op, cost, rates = work.op, self._costs[work], self._rates
        if arrivals := [self._tiles.pop(tile) for tile in work.needs if tile in self._tiles]:
            last = max(arrivals, key=lambda arrival: arrival.time)
            if is_copy(op):
                self._tiles.update({tile: last for tile in written(op) if isinstance(tile, Register)})
            else:
                self._wait(last, share)
        # A few warps cannot use the SIMDs that they do not live on.
        spread = share * max(1, SIMDS / work.warps)
        self._pending["one warp"] += share * instruction_count(work, rates) * rates.instruction_latency
        self._pending["instructions"] += spread * max(cost.instructions, cost.special)
        if isinstance(op, ops.Wgmma):
            self._multiply(work, share)
        elif not isinstance(op, ops.BulkLoad):
            self._pending["matrix"] += spread * cost.matrix
            self._pending["banks"] += share * (cost.lds + cost.l1)
        if work.transfer:
            self._transfer(work, share)
        elif "synchronisation" in work.mix:
            self._synchronise(op, share)
        elif isinstance(op, ops.Shuffle):
            self._now += share * rates.shuffle_latency
        elif isinstance(op, ops.ReadIndex):
            self._settled()

    def _multiply(self, wgmma: Work, share: float) -> None:
        """Warpgroups that no barrier holds together drift apart, and one multiplies while another does the rest."""
        start, cost = self._clock(), self._costs[wgmma]
        if wgmma.warps > SIMDS:
            start -= max(0, start - max(self._matrix_free, self._barrier)) * self._rates.warpgroup_drift
        self._matrix_free = max(self._matrix_free, start) + share * max(cost.matrix, cost.lds)
        self._open["wgmma"] = _Arrival(self._matrix_free + share * self._rates.barrier_latency, is_for_all=False)

    def _latency(self, load: Work) -> float:
        assert load.transfer
        rates = self._rates
        return rates.l2_latency + load.transfer.fresh * (rates.memory_latency - rates.l2_latency)

    def _transfer(self, work: Work, share: float) -> None:
        op, cycles = work.op, share * self._costs[work].port
        if isinstance(op, ops.BulkLoad):
            return  # the waits for it stand for it
        if isinstance(op, ops.BulkStore):
            self._open["bulk"] = _Arrival(self._through_port(self._clock(), cycles))
        elif isinstance(op, ops.Store) and not written(op):
            # It cannot get far ahead of the port, and no load may pass it.
            self._wait(_Arrival(self._through_port(self._now, cycles) - self._rates.l2_latency), 1)
            self._started = self._now
        else:
            sent = self._through_port(self._clock() if isinstance(op, ops.AsyncCopy) else self._started, cycles)
            arrival = _Arrival(0 if work.is_prefetched else sent + self._latency(work), work, self._round)
            if isinstance(op, ops.AsyncCopy):
                self._open["copy"] = arrival
            self._tiles.update({tile: arrival for tile in written(op) if isinstance(tile, Register)})

    def _through_port(self, start: float, cycles: float) -> float:
        self._port_free = max(self._port_free, start) + cycles
        return self._port_free

    def _synchronise(self, op: ops.Op, share: float) -> None:
        if isinstance(op, ops.Barrier):
            self._settled()
            self._now += share * (self._rates.shuffle_latency if op.scope == "warp" else self._rates.barrier_latency)
            self._barrier = self._barrier if op.scope == "warp" else self._now
        elif isinstance(op, ops.Commit):
            self._groups[op.queue] = (*self._groups.get(op.queue, ()), self._open.pop(op.queue, _Arrival(0)))
        elif isinstance(op, ops.WaitGroups):
            groups = self._groups.get(op.queue, ())
            done = max(0, len(groups) - op.pending)
            for arrival in groups[:done]:
                self._wait(arrival, share)
            self._groups[op.queue] = groups[done:]
        elif isinstance(op, ops.WaitPhase) and op.barrier.buffer in self._rings:
            self._wait_for_stage(self._rings[op.barrier.buffer], share)

    def _wait_for_stage(self, ring: _Ring, share: float) -> None:
        """Whoever fills a ring is taken to refill each stage as soon as it is free."""
        clock, way = self._clock(), self._latency(ring.load) + ring.transfer
        ahead = 2 if ring.load.is_prefetched else ring.stages - 1
        if not self._ring_arrival or not ahead:
            self._ring_arrival = clock + way
            self._wait(_Arrival(self._ring_arrival, None if ahead else ring.load, self._round), share)
            return
        pace = max(ring.transfer, way / ahead)
        self._ring_arrival = max(self._ring_arrival + share * pace, clock - (ahead - 1) * pace)
        self._wait(_Arrival(self._ring_arrival), share)

    def _clocks(self) -> tuple[float, ...]:
        return self._settled(), self._port_free, self._matrix_free, self._ring_arrival

    def _loop(self, loop: Loop, share: float) -> None:
        """It follows the first rounds, and then repeats the pace of the last few, one for each group in flight."""
        waits = [item.op for item in loop.body if isinstance(item, Work) and isinstance(item.op, ops.WaitGroups)]
        period = 1 + max((wait.pending for wait in waits if wait.queue == "copy"), default=0)
        followed = max(1, min(math.floor(loop.rounds), _SETTLING_ROUNDS + 2 * period - 1))
        outer, history = self._round, [self._clocks()]
        for _ in range(followed):
            self._rounds_begun += 1
            self._round = self._rounds_begun if loop.rounds > 1 else outer
            self._run(loop.body, share * min(loop.rounds, 1))
            history.append(self._clocks())
        self._round = outer
        period = min(period, followed)
        before = history[-1 - period]
        if followed == 1:  # a clock that lagged behind the team's has jumped, and that is no pace
            before = tuple(max(clock, before[0]) for clock in before)
        pace = max(late - early for late, early in zip(history[-1], before)) / period
        self._delay(pace * max(0, loop.rounds - followed))

    def _delay(self, cycles: float) -> None:
        def later(arrival: _Arrival) -> _Arrival:
            return arrival._replace(time=arrival.time + cycles)

        self._now += cycles
        self._started += cycles
        self._barrier += cycles
        self._port_free += cycles
        self._matrix_free += cycles
        self._ring_arrival += cycles if self._ring_arrival else 0
        self._tiles = {tile: later(arrival) for tile, arrival in self._tiles.items()}
        self._open = {queue: later(arrival) for queue, arrival in self._open.items()}
        self._groups = {queue: tuple(map(later, groups)) for queue, groups in self._groups.items()}

    def _roles(self, roles: Roles, share: float) -> None:
        self._settled()
        ends = []
        for role in roles.roles:
            team = copy.copy(self)
            team._tiles, team._open, team._groups = dict(self._tiles), {}, {}
            team._run(role.body, share)
            ends.append((max(team._clocks()), role.teams * team.teams))
        self._now, self.teams = max(ends)
        self._settled()
