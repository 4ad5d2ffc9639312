"""One training step: forward, loss, backward and the optimiser, with all state kept in the engine's layout."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from .. import ops
from ..errors import InputError
from ..graph.derivatives import grad
from ..graph.order import ordered
from ..ops import Node
from ..ops.node import Variable
from ..parallel.mpi import Communicator
from ..runtime.packed import PackedTensors
from ..runtime.program import Program
from ..runtime.settings import Settings
from .orthogonal import Orthogonaliser

Arrays = Mapping[str, np.ndarray]
Feeds = Mapping[str, np.ndarray | float]


def _scalar(name: str) -> Node:
    return ops.variable(name, (1,) * 5)


def _memory(store: PackedTensors) -> np.ndarray:
    """Return a contiguous view of all that a store holds, padding included."""
    return store.flat.ravel("K")


@dataclass(frozen=True)
class SGD:
    """Gradient descent with momentum, as in ZNN: the velocity includes the rate, and the gradient the decay."""

    momentum: float = 0.9
    weight_decay: float = 0.0
    slots = ("velocity",)

    def update(self, old: Mapping[str, Node]) -> dict[str, Node]:
        push = (old["gradient"] + old["weights"] * self.weight_decay) * _scalar("rate")
        velocity = old["velocity"] * self.momentum - push
        return {"velocity": velocity, "weights": old["weights"] + velocity}

    def scalars(self, step: int) -> dict[str, float]:
        return {}


@dataclass(frozen=True)
class AdamW:
    """Adam with decoupled weight decay (Loshchilov and Hutter 2019)."""

    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.01
    slots = ("first", "second")

    def update(self, old: Mapping[str, Node]) -> dict[str, Node]:
        moments = self._moments(old)
        return moments | self._descend(old["weights"], self._direction(**moments))

    def scalars(self, step: int) -> dict[str, float]:
        return {"first bias": 1 / (1 - self.beta1**step), "second bias": 1 / (1 - self.beta2**step)}

    def _moments(self, old: Mapping[str, Node]) -> dict[str, Node]:
        g = old["gradient"]
        first = old["first"] * self.beta1 + g * (1 - self.beta1)
        return {"first": first, "second": old["second"] * self.beta2 + g * g * (1 - self.beta2)}

    def _direction(self, first: Node, second: Node) -> Node:
        return first * _scalar("first bias") / (ops.sqrt(second * _scalar("second bias")) + self.eps)

    def _descend(self, weights: Node, direction: Node) -> dict[str, Node]:
        return {"weights": weights - (direction + weights * self.weight_decay) * _scalar("rate")}


@dataclass(frozen=True)
class Muon(AdamW):
    """AdamW with Nesterov's momentum, whose direction is orthogonalised for each convolution (see `orthogonal.py`)."""

    def direct(self, old: Mapping[str, Node]) -> dict[str, Node]:
        """Return the new moments, and as "gradient" the direction that is to be orthogonalised before `update`."""
        moments = self._moments(old)
        ahead = self._moments({**old, **moments})["first"]
        return moments | {"gradient": self._direction(ahead, moments["second"])}

    def update(self, old: Mapping[str, Node]) -> dict[str, Node]:
        return self._descend(old["weights"], old["gradient"])


class TrainStep:
    """Minimises `loss`, in which weights and statistics are variables of those names.

    `updates` gives the next value of each running statistic.
    """

    def __init__(
        self,
        loss: Node,
        weights: Arrays,
        statistics: Arrays | None = None,
        updates: Mapping[str, Node] | None = None,
        optimizer: SGD | AdamW | None = None,
        settings: Settings | None = None,
    ) -> None:
        self.optimizer, self.settings, self.steps = optimizer or AdamW(), settings or Settings(), 0
        statistics, updates, vectors = statistics or {}, updates or {}, self.settings.vectors
        shapes = {name: array.shape for name, array in weights.items()}
        self._stores = {name: PackedTensors(shapes, vectors) for name in ("weights", "average", *self.optimizer.slots)}
        self._stores["weights"].load(weights)
        self._stores["average"].load(weights)
        self._gradient = PackedTensors(shapes, vectors)
        self._running, self._next = (
            PackedTensors({name: array.shape for name, array in statistics.items()}, vectors).load(statistics)
            for _ in range(2)
        )
        self._reads = self._stores["weights"] | self._running
        self._others: dict[tuple, Program] = {}

        # A weight may appear as several nodes. Taken last to first, gradients come in the order that frees most memory.
        uses = [(x.op.name, x) for x in ordered([loss]) if isinstance(x.op, Variable) and x.op.name in weights][::-1]
        gradients: dict[str, Node] = {}
        for (name, _), gradient in zip(uses, grad(loss, [x for _, x in uses]), strict=True):
            gradients[name] = gradients[name] + gradient if name in gradients else gradient
        written = {**updates, **gradients}
        targets = self._next | self._gradient
        self.program = Program(
            {"loss": ops.sum_over(loss, "nczyx"), **written},
            self.settings,
            self._reads,
            {name: targets[name] for name in written},
        )

        flat = {name: store.flat for name, store in (self._stores | {"gradient": self._gradient}).items()}
        old = {name: ops.variable(name, array.shape) for name, array in flat.items()}
        new = self.optimizer.update(old)
        new["average"] = new["weights"] + (old["average"] - new["weights"]) * _scalar("decay")

        def in_place(nodes: Mapping[str, Node]) -> Callable[[Feeds], object]:
            return Program(nodes, self.settings, flat, {name: flat[name] for name in nodes}).run

        self._stages = [in_place(new)]
        if isinstance(self.optimizer, Muon):
            orthogonalise = Orthogonaliser(self._gradient.values(), self.settings.cores)
            self._stages[:0] = in_place(self.optimizer.direct(old)), lambda _: orthogonalise()

    def step(
        self, batches: Iterable[Feeds], rate: float, average: float = 0.0, comm: Communicator | None = None
    ) -> float:
        """Update the weights by the mean gradient of these batches and those of the other ranks.

        Returns the mean loss before the update. If that is not finite, nothing changes. `rate` is the learning rate,
        and `average` the decay of the moving average of the weights.
        """
        comm = comm or Communicator()
        summed = [_memory(self._gradient), _memory(self._next)]
        earlier: list[np.ndarray] = []
        losses: list[float] = []
        for feeds in batches:
            earlier = [array.copy() for array in summed] if losses else []
            losses.append(self.program.run(feeds)["loss"].item())
            with np.errstate(all="ignore"):  # Padding may hold anything, but no sum mixes it with other lanes.
                for array, before in zip(summed, earlier, strict=False):
                    array += before
        losses = [loss for each in comm.allgather(losses) for loss in each]
        loss = sum(losses) / len(losses)
        if np.isfinite(loss):
            if len(losses) > 1:
                comm.allreduce(summed)
                with np.errstate(all="ignore"):
                    for array in summed:
                        array /= len(losses)
            self.steps += 1
            for stage in self._stages:
                stage({"rate": rate, "decay": average, **self.optimizer.scalars(self.steps)})
            self._running.flat[...] = self._next.flat
        return loss

    def broadcast(self, comm: Communicator) -> None:
        """Replace this rank's weights and optimiser state by those of rank 0."""
        self.steps = comm.broadcast(self.steps)
        comm.broadcast_arrays([_memory(store) for store in (*self._stores.values(), self._running, self._next)])

    def evaluate(self, outputs: Mapping[str, Node], feeds: Feeds, averaged: bool = False) -> dict[str, np.ndarray]:
        """Compute other nodes with the current weights, or with their moving average."""
        key = averaged, *outputs.items()
        if key not in self._others:
            reads = self._stores["average"] | self._running if averaged else self._reads
            self._others[key] = Program(outputs, self.settings, reads)
        return self._others[key].run(feeds)

    def weights(self, averaged: bool = False) -> dict[str, np.ndarray]:
        """Return copies of the weights, or of their moving average."""
        return self._stores["average" if averaged else "weights"].copies()

    def statistics(self) -> dict[str, np.ndarray]:
        """Return copies of batch normalisation's running statistics."""
        return self._running.copies()

    def _tensors(self) -> dict[str, np.ndarray]:
        stores = self._stores | {"statistics": self._running}
        return {f"{kind}/{name}": array for kind, store in stores.items() for name, array in store.items()}

    def state(self) -> dict[str, np.ndarray]:
        """Return all that `restore` needs to carry on bit for bit."""
        return {"steps": np.array(self.steps)} | {name: array.copy() for name, array in self._tensors().items()}

    def restore(self, state: Arrays) -> None:
        """Take the weights, statistics and optimiser state that `state` returned."""
        if lost := {"steps", *self._tensors()} - state.keys():
            raise InputError(
                f"The checkpoint is damaged: it lacks '{min(lost)}'. Fine-tune the run's model in a new run with --net."
            )
        self.steps = int(state["steps"])
        for name, array in self._tensors().items():
            array[...] = state[name]
        self._next.load(self._running)
