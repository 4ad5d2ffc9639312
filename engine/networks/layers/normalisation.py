"""Normalisation over the batch, the patch or a voxel's channels."""

from dataclasses import dataclass
from math import prod

from ... import ops
from ...ops import Node
from .base import Layer, Parameter, Scope, per_channel


@dataclass(frozen=True, kw_only=True)
class Norm(Layer):
    """Arrays: `scale` and `shift`."""

    eps: float = 1e-5

    def check(self) -> None:
        self.require(self.eps > 0, "eps must be above 0.")

    def parameters(self, *channels: int) -> dict[str, Parameter]:
        return {"scale": per_channel(channels[0], 1), "shift": per_channel(channels[0])}


@dataclass(frozen=True, kw_only=True)
class BatchNorm(Norm):
    """Also has the statistics `mean` and `variance`. Each training step moves them `momentum` of the way."""

    type = "batch_norm"
    momentum: float = 0.1

    def check(self) -> None:
        super().check()
        self.require(0 <= self.momentum <= 1, "momentum must lie between 0 and 1.")

    def parameters(self, *channels: int) -> dict[str, Parameter]:
        running = {"mean": per_channel(channels[0], 0, False), "variance": per_channel(channels[0], 1, False)}
        return super().parameters(*channels) | running

    def build(self, scope: Scope, *xs: Node) -> Node:
        scale, shift, mean, variance = (scope.array(self, key) for key in ("scale", "shift", "mean", "variance"))
        if not scope.training:
            return ops.frozen_norm(xs[0], scale, shift, mean, variance, self.eps)
        y, batch_mean, batch_variance = ops.batch_norm(xs[0], scale, shift, self.eps)
        count = prod(y.shape) // y.shape[1]
        unbiased = batch_variance * (count / max(count - 1, 1))
        scope.updates[f"{self.name}.mean"] = mean + (batch_mean - mean) * self.momentum
        scope.updates[f"{self.name}.variance"] = variance + (unbiased - variance) * self.momentum
        return y


@dataclass(frozen=True, kw_only=True)
class InstanceNorm(Norm):
    """Normalises each channel of each sample by its mean and variance over the patch."""

    type = "instance_norm"

    @property
    def patch_statistics(self) -> bool:
        return True

    def group_count(self, channels: int) -> int:
        return channels

    def build(self, scope: Scope, *xs: Node) -> Node:
        scale, shift = scope.array(self, "scale"), scope.array(self, "shift")
        return ops.group_norm(xs[0], self.group_count(xs[0].shape[1]), scale, shift, self.eps)


@dataclass(frozen=True, kw_only=True)
class GroupNorm(InstanceNorm):
    """Normalises each group of channels of each sample by its mean and variance over the patch."""

    type = "group_norm"
    groups: int

    def width(self, *channels: int) -> int:
        self.at_least(1, "groups")
        self.require(channels[0] % self.groups == 0, f"{self.groups} groups do not divide {channels[0]} channels.")
        return channels[0] if self.groups == channels[0] else self.mixing(channels[0])

    def group_count(self, channels: int) -> int:
        return self.groups


@dataclass(frozen=True, kw_only=True)
class LayerNorm(Norm):
    """Normalises each voxel by the mean and variance of its own channels, so tiling stays exact."""

    type = "layer_norm"

    def width(self, *channels: int) -> int:
        return self.mixing(channels[0])

    def build(self, scope: Scope, *xs: Node) -> Node:
        return ops.layer_norm(xs[0], scope.array(self, "scale"), scope.array(self, "shift"), self.eps)


@dataclass(frozen=True, kw_only=True)
class LocalResponseNorm(Layer):
    """x / (bias + alpha · Σ x²)^beta, summed over the channels within `depth`. Alpha is not divided by their number."""

    type = "lrn"
    depth: int = 2
    bias: float = 1
    alpha: float = 1e-4
    beta: float = 0.75

    def check(self) -> None:
        self.at_least(0, "depth", "alpha")
        self.require(self.bias > 0, "bias must be above 0.")

    def width(self, *channels: int) -> int:
        return self.mixing(channels[0])

    def build(self, scope: Scope, *xs: Node) -> Node:
        return ops.lrn(xs[0], min(self.depth, xs[0].shape[1]), self.bias, self.alpha, self.beta)
