"""Habits of MONAI and Cellpose that would keep Dynamo from handing over a network's convolutions.

They do their harm before any backend is asked, and PyTorch offers a backend no hook there. So `adapt_modules` wraps the
method by which a compiled module gets its `forward`. Modules that are compiled for other backends are not affected.
"""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import nn
from torch._dynamo import config
from torch._dynamo.eval_frame import OptimizedModule, innermost_backend
from torch.utils import _pytree as pytree
from torch.utils import mkldnn

# Graphs for one function, beyond which Dynamo leaves it to eager PyTorch. Its own limit of 8 is too low for a network
# that it traces block by block, such as MONAI's BasicUNet: each block needs a graph, and another for symbolic sizes.
_MOST_GRAPHS = 64


def adapt_modules(backend: Callable[..., Any]) -> None:
    """Make each module that is compiled for this backend from now on ready for Cellpose and MONAI."""
    initialize = OptimizedModule._initialize

    @wraps(initialize)
    def initialize_and_adapt(compiled: OptimizedModule) -> None:
        initialize(compiled)
        if getattr(innermost_backend(compiled.dynamo_ctx.callback), "compiler_fn", None) is backend:
            compiled.forward = _adapted(compiled.forward, compiled._orig_mod)

    OptimizedModule._initialize = initialize_and_adapt


def _adapted(forward: Callable[..., Any], module: nn.Module) -> Callable[..., Any]:
    is_cellpose = any(kind.__module__.startswith("cellpose.") for kind in type(module).__mro__)

    @wraps(forward)
    def adapted(*args: Any, **kwargs: Any) -> Any:
        if is_cellpose and getattr(module, "mkldnn", False):
            _leave_mkldnn(module)
        with config.patch(recompile_limit=max(config.recompile_limit, _MOST_GRAPHS)):
            return _call_past_metadata(forward, args, kwargs)

    return adapted


def _call_past_metadata(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a network, and copy the metadata of MONAI's `MetaTensor` to its outputs once, and not in each operation."""
    meta_tensor = getattr(sys.modules.get("monai.data.meta_tensor"), "MetaTensor", None)
    given = [x for x in pytree.tree_leaves((args, kwargs)) if type(x) is meta_tensor]
    if not (meta_tensor and given):
        return forward(*args, **kwargs)
    with torch._C.DisableTorchFunctionSubclass():
        outputs = forward(*args, **kwargs)
    return pytree.tree_map(lambda y: meta_tensor(y).copy_meta_from(given[0]) if type(y) is torch.Tensor else y, outputs)


@torch.inference_mode(False)
def _leave_mkldnn(network: Any) -> None:
    """Undo `torch.utils.mkldnn.to_mkldnn`, by which Cellpose swaps a network's layers for TorchScript ones."""
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            if type(layer).__module__ == mkldnn.__name__:
                setattr(parent, name, _plain_layer(layer, network.conv_3D))
    network.mkldnn = False


def _plain_layer(layer: Any, is_3d: bool) -> nn.Module:
    state = {name: buffer.to_dense() for name, buffer in layer.named_buffers()}
    outputs, *rest = state["weight"].shape
    plain: nn.Module
    if isinstance(layer, mkldnn.MkldnnBatchNorm):
        plain = (nn.BatchNorm3d if is_3d else nn.BatchNorm2d)(outputs, layer.eps, layer.exponential_average_factor)
    elif isinstance(layer, mkldnn.MkldnnLinear):
        plain = nn.utils.skip_init(nn.Linear, rest[0], outputs)
    else:
        settings = rest[1:], layer.stride, layer.padding, layer.dilation, layer.groups
        plain = nn.utils.skip_init(nn.Conv3d if is_3d else nn.Conv2d, rest[0] * layer.groups, outputs, *settings)
    plain.load_state_dict(state)
    return plain.eval()
