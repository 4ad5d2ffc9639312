"""Sorting a graph's nodes into groups, each of which is one pass over memory."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..ops import Node, Region
from ..ops.convolution import Conv, WeightGradient
from ..ops.layout import Assemble, Take
from ..ops.node import whole
from ..ops.pointwise import Pointwise
from ..ops.reduction import Total


@dataclass(eq=False)
class Group:
    """A producer, if any, then pointwise nodes and totals over the same region."""

    producer: Node | None
    region: Region
    members: list[Node] = field(default_factory=list)
    rider: "Group | None" = None  # A weight gradient that shares this convolution's transforms.

    def nodes(self) -> list[Node]:
        return [*([self.producer] if self.producer else []), *self.members]

    @property
    def riders(self) -> list[Node]:
        return [self.rider.producer] if self.rider and self.rider.producer else []

    def with_riders(self) -> list["Group"]:
        return [self, self.rider] if self.rider else [self]


class Fusion:
    """`groups` are in running order. `views` have no memory of their own: slices, and concatenations left in parts."""

    def __init__(
        self, order: Sequence[Node], regions: Mapping[Node, Region], outputs: Container[Node], given: Container[Node], lanes: int
    ) -> None:  # fmt: skip
        self.regions, self.groups = regions, list[Group]()
        self.home: dict[Node, Group] = {}
        self._rank: dict[Group, int] = {}
        computed = [node for node in order if node.inputs and node not in given]
        uses = Counter(x for node in computed for x in set(node.inputs))
        apart = {x for node in computed for i, x in enumerate(node.inputs) if i not in node.op.joins}
        self.views = {
            node
            for node in computed
            if isinstance(node.op, Take)
            or (isinstance(node.op, Assemble) and node not in apart and node not in outputs and node.op.joins_channels(lanes))
        }  # fmt: skip
        # A pointwise node with one pointwise user waits for that user, and so is never stored.
        self._waiting = {
            x
            for node in computed
            for x in node.inputs
            if isinstance(x.op, Pointwise) and uses[x] == 1 and x not in outputs and x not in given and self._same_loop(node, x)
        }  # fmt: skip
        for node in computed:
            if node not in self.views and node not in self._waiting:
                self._place(node)

    def _same_loop(self, node: Node, x: Node) -> bool:
        """Whether `node` reads `x` element by element."""
        if isinstance(node.op, Total):
            return True
        return isinstance(node.op, Pointwise) and x.shape == node.shape and self.regions[x] == self.regions[node]

    def sources(self, node: Node) -> Iterator[Node]:
        """The nodes whose memory holds this one."""
        if node in self.views:
            for x in node.inputs:
                yield from self.sources(x)
        elif node in self.regions:
            yield node

    def _last(self, nodes: Sequence[Node]) -> int:
        """The place of the last group that makes any of these."""
        return max(
            (self._rank[self.home[x]] for node in nodes for x in self.sources(node) if x in self.home), default=-1
        )

    def _start(self, producer: Node | None, region: Region, host: Group | None = None) -> Group:
        group = Group(producer, region)
        self._rank[group] = self._rank[host] if host else len(self.groups)
        if host:
            host.rider = group
        else:
            self.groups.append(group)
        return group

    def _place(self, node: Node) -> None:
        if not isinstance(node.op, Pointwise | Total):
            self.home[node] = self._start(node, self.regions[node], self._host(node))
            return
        members, stack = [], [node]
        while stack:
            members.append(stack.pop())
            stack += [x for x in dict.fromkeys(members[-1].inputs) if x in self._waiting]
        region = whole(node.inputs[0].shape) if isinstance(node.op, Total) else self.regions[node]
        reads = [(user, x) for user in members for x in user.inputs if x not in self._waiting]
        latest = self._last([x for _, x in reads])
        near = [self.home[x] for _, x in reads if x in self.home and self._rank[self.home[x]] == latest]
        near += [group for group in self.groups[-1:] if not group.producer]
        group = next((group for group in near if self._takes(group, region, reads)), None) or self._start(None, region)
        group.members += reversed(members)
        self.home |= dict.fromkeys(members, group)

    def _takes(self, group: Group, region: Region, reads: Sequence[tuple[Node, Node]]) -> bool:
        """Whether every read is of an earlier group, or of this one's value at the same element."""
        if group.region != region or (group.producer and not group.producer.op.fuses):
            return False
        others = [
            x for user, x in reads if self.home.get(x) is not group or isinstance(x.op, Total) or not self._same_loop(user, x)
        ]  # fmt: skip
        return self._last(others) < self._rank[group]

    def _host(self, node: Node) -> Group | None:
        """The group of a convolution that slides over the same tiles as this weight gradient."""
        if not isinstance(node.op, WeightGradient):
            return None
        source, partner = node.inputs
        for group in self.groups[self._last(node.inputs) + 1 :]:
            other = group.producer
            if other and other.op == Conv(node.op.stencils, partner.shape[2:]) and other.inputs[0] is source:
                if not group.rider and group.region == whole(partner.shape):
                    return group
        return None
