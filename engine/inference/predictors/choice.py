"""Picks the tile predictors that the models and the options call for."""

from collections.abc import Sequence
from functools import partial

from ....datasets.box import triple
from ...networks.steps import SlidingWindow, ToLabels
from ...runtime.settings import Settings
from ..matching import is_blended, network_grid
from ..steps.pipeline import Pipeline
from .base import TilePredictor
from .blended import Blended
from .cache import PredictorCache
from .ensemble import Ensemble
from .flips import Flips
from .mirrors import mirror_rules
from .stepped import Stepped
from .sweep import Sweep


def make_predictor(
    pipelines: Sequence[Pipeline], labels: ToLabels | None, settings: Settings, caches: Sequence[PredictorCache] = ()
) -> Ensemble:
    """Return the predictor of one volume by all its models. `labels` is what becomes of the mean of several."""
    caches = caches or [PredictorCache(pipeline.model) for pipeline in pipelines]
    return Ensemble([_member(*each, settings) for each in zip(pipelines, caches, strict=True)], labels)


def _member(pipeline: Pipeline, predictors: PredictorCache, settings: Settings) -> Stepped:
    """Return a swept, blended or exact predictor, wrapped in those for flips and steps."""
    model, options, scan = pipeline.model, pipeline.options, pipeline.scan()
    network, grid = model.network, network_grid(model, scan.image, options)
    predictor: TilePredictor
    if network.recurrent:
        predictor = Sweep(network, grid, settings)
    elif is_blended(model) and model.patch:
        patch = partial(predictors.exact, triple(network.geometry.output_shape(model.patch)), settings, model.patch)
        window = model.window or (
            SlidingWindow() if options.overlap is None else SlidingWindow(overlap=options.overlap)
        )
        predictor = Blended(patch, 1 + len(model.folds), grid, window, settings)
    else:
        predictor = predictors.exact(grid, settings)
    if options.flips and not (model.window and model.window.mirror_axes):
        predictor = Flips(predictor, mirror_rules(model, settings), model.offsets)
    return Stepped(predictor, pipeline, scan)
