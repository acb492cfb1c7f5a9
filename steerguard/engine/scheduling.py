"""Get a value for each unit of work: from the store, or from requests of bounded cost."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from steerguard import __version__
from steerguard.core.hashing import digest
from steerguard.engine.backend import Outcome, Request, RequestTooLong, Runner
from steerguard.engine.work import Unit, Work
from steerguard.storage.store import Store

Item = TypeVar("Item")


@dataclass(frozen=True)
class Scheduler:
    """`report(done, total)` is told of each request. Its values are stored as it arrives."""

    runner: Runner
    store: Store | None
    report: Callable[[int, int], None]

    def values(self, work: Work[Unit, Request, Outcome], units: Sequence[Unit]) -> list[bytes]:
        by_index = dict(self.stream(work, units))
        return [by_index[index] for index in range(len(units))]

    def stream(
        self, work: Work[Unit, Request, Outcome], units: Sequence[Unit]
    ) -> Iterator[tuple[int, bytes]]:
        """(index, value) for every unit, stored ones first. Only one request's are held."""
        if self.store is None:
            yield from self._computed(work, units)
            return
        model = digest(__version__, self.runner.identity.key)
        indices_by_key: dict[str, list[int]] = {}
        for index, unit in enumerate(units):
            indices_by_key.setdefault(digest(model, work.key(unit)), []).append(index)
        missing = []
        for key, indices in indices_by_key.items():
            value = self.store.get(key)
            if value is None:
                missing.append(key)
            else:
                yield from ((index, value) for index in indices)
        needed = [units[indices_by_key[key][0]] for key in missing]
        for batch in self._batches(work, needed):
            self.store.put({missing[place]: value for place, value in batch})
            for place, value in batch:
                yield from ((index, value) for index in indices_by_key[missing[place]])

    def _computed(
        self, work: Work[Unit, Request, Outcome], units: Sequence[Unit]
    ) -> Iterator[tuple[int, bytes]]:
        for batch in self._batches(work, units):
            yield from batch

    def _batches(
        self, work: Work[Unit, Request, Outcome], units: Sequence[Unit]
    ) -> Iterator[list[tuple[int, bytes]]]:
        """Each request's (index, value). If a server times out, the rest go in smaller ones."""
        if not units:
            return
        limit = work.request_cost(self.runner, units)
        done = 0
        self.report(done, len(units))
        while done < len(units):
            batches = cut(units[done:], work.costs(units[done:]), limit)
            outcomes = self.runner.run(work.job, map(work.request, batches))
            for batch in batches:
                try:
                    values = work.values(batch, next(outcomes))
                except RequestTooLong:
                    if len(batch) == 1:
                        raise
                    limit = sum(work.costs(batch)) // 2
                    break
                yield list(enumerate(values, done))
                done += len(batch)
                self.report(done, len(units))


def cut(items: Sequence[Item], costs: Sequence[int], limit: int) -> list[list[Item]]:
    """Runs of about equal cost, each within `limit` unless one item alone is past it."""
    total = sum(costs)
    even_share = total / -(-total // max(limit, 1))
    runs: list[list[Item]] = []
    spent = 0
    for item, cost in zip(items, costs, strict=True):
        if not runs or spent >= even_share or spent + cost > limit:
            runs.append([])
            spent = 0
        runs[-1].append(item)
        spent += cost
    return runs
