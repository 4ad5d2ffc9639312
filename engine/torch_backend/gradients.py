"""Gradients for a call that znn ran, though it was made without `torch.no_grad()`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

Graph = Callable[..., Sequence[torch.Tensor]]


class Recomputed(torch.autograd.Function):
    """The only output of a graph, computed by `fast`. If its gradient is ever wanted, `exact` runs the graph again.

    Both take the graph's inputs. The graph must draw no random numbers and change no input.
    """

    @staticmethod
    def forward(ctx: Any, fast: Graph, exact: Graph, *inputs: Any) -> torch.Tensor:
        ctx.exact, ctx.others = exact, [None if torch.is_tensor(x) else x for x in inputs]
        ctx.save_for_backward(*(x if torch.is_tensor(x) else None for x in inputs))
        return fast(*inputs)[0].detach()  # Autograd forbids later changes to an output that is a view.

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        higher_order, needed = torch.is_grad_enabled(), ctx.needs_input_grad[2:]
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            # The gradients stop at these views, so hooks on the inputs themselves fire only once.
            pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
            inputs = [other if x is None else x.view_as(x) for x, other in pairs]
            wanted = [x for x, is_needed in zip(inputs, needed, strict=True) if is_needed]
            (output,) = ctx.exact(*inputs)
            found = iter(torch.autograd.grad(output, wanted, gradient, create_graph=higher_order, allow_unused=True))
        return None, None, *(next(found) if is_needed else None for is_needed in needed)
