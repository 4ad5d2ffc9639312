"""Running a plan a few planes at a time. Each tensor carries the planes that are still to be read into the next step.

So no plane is computed twice, and memory does not grow along z. The same memory then holds a far larger tile, whose
halo is a far smaller share of the work.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from ..ops import Node, Region
from .fusion import Fusion, Group


def with_planes(region: Region, planes: range) -> Region:
    return (*region[:2], planes, *region[3:])


@dataclass
class Step:
    regions: dict[Group, Region]  # What is fed or computed, in running order.
    origins: dict[Node, int] = field(default_factory=dict)  # The first plane in each tensor's memory.
    moves: dict[Node, range] = field(default_factory=dict)  # Places of the planes that first go to the start of it.


class Slabs:
    """`groups` has one for each feed too. The outputs advance by `thickness` planes in each step."""

    def __init__(self, groups: Sequence[Group], fusion: Fusion, outputs: Sequence[Node], thickness: int) -> None:
        self._groups, self._fusion, self._outputs = groups, fusion, outputs
        self._home = {node: group for group in groups for node in group.nodes()}
        self.steps = list(self._steps(thickness))
        self.depths: dict[Node, int] = {}  # The planes that each tensor has room for.
        self.carried: set[Node] = set()
        self._hold()

    def _reads(self, group: Group, planes: range) -> Iterator[tuple[Node, range]]:
        """The planes of stored tensors that these planes of a group depend on."""
        users = [(node, with_planes(group.region, planes)) for node in group.nodes()]
        while users:
            user, region = users.pop()
            for x, part in zip(user.inputs, user.op.needs(user, region), strict=True):
                if part and x in self._fusion.views:
                    users.append((x, part))
                elif part and self._home.get(x, group) is not group:
                    yield x, part[2]

    def _front(self, goals: Mapping[Group, int]) -> dict[Group, int]:
        """Where each group must have got to, for all to reach their goals."""
        stops = dict(goals)
        for group in reversed(self._groups):
            planes = group.region[2]
            stops[group] = min(max(stops.get(group, 0), planes.start), planes.stop)
            for x, read in self._reads(group, range(planes.start, stops[group])) if stops[group] > planes.start else ():
                stops[self._home[x]] = max(stops.get(self._home[x], 0), read.stop)
        return stops

    def _steps(self, thickness: int) -> Iterator[Step]:
        """Early layers run ahead of the outputs, so they take some steps before those take any."""
        last = [self._home[node] for node in self._outputs]
        planes, depth = last[0].region[2], self._outputs[0].shape[2]
        stops = range(planes.start + thickness, planes.stop + thickness, thickness)
        fronts = [self._front(dict.fromkeys(last, stop)) for stop in stops]
        paces = {group: max(round(thickness * group.nodes()[0].shape[2] / depth), 1) for group in self._groups}
        while any(stop > group.region[2].start for group, stop in fronts[0].items()):
            fronts.insert(0, self._front({group: stop - paces[group] for group, stop in fronts[0].items()}))
        for old, new in pairwise(fronts):
            busy = (group for group in self._groups if new[group] > old[group])
            yield Step({group: with_planes(group.region, range(old[group], new[group])) for group in busy})

    def _hold(self) -> None:
        """Find each tensor's room, and when its planes must move to make some."""
        lowest: dict[Node, int] = {}
        live: list[dict[Node, tuple[int, range]]] = []  # The lowest plane still wanted, and the new planes.
        for step in reversed(self.steps):
            live.insert(0, {})
            for group, region in reversed(step.regions.items()):
                for x, read in self._reads(group, region[2]):
                    lowest[x] = min(lowest.get(x, read.start), read.start)
                    if self._home[x] not in step.regions:
                        self.carried.add(x)
                for x in group.nodes():
                    low = min(lowest.get(x, region[2].start), region[2].start)
                    live[0][x], self.depths[x] = (low, region[2]), max(self.depths.get(x, 0), region[2].stop - low)
                    if low < region[2].start:
                        self.carried.add(x)
        origins: dict[Node, int] = {}
        for step, tensors in zip(self.steps, live, strict=True):
            for x, (low, new) in tensors.items():
                origin = origins.setdefault(x, low)
                if low == new.start or new.stop - origin > self.depths[x]:
                    origins[x] = low
                    step.moves |= {x: range(low - origin, new.start - origin)} if low < new.start else {}
            step.origins = dict(origins)
