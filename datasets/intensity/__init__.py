"""Normalisation: a rule, the statistics that it takes from a volume, and the volume as a network sees it.

intensities = measure(volume, rule)
trained = typical([intensities.summary])                # what a model keeps of its training images
intensities = matched(measure(other, rule), trained)    # another volume, at the same contrast
image = normalized(other, intensities)                  # a float32 Volume that refuses NaN and infinity as it is read
"""

from .matching import at_scale_of, differences, matched, typical, warn_of_drift
from .measuring import DEFAULT_RULE, RULES, STANDARDISING, check_rule, measure
from .normalizing import Intensities, check_finite, normalized

__all__ = [
    "DEFAULT_RULE",
    "RULES",
    "STANDARDISING",
    "Intensities",
    "at_scale_of",
    "check_finite",
    "check_rule",
    "differences",
    "matched",
    "measure",
    "normalized",
    "typical",
    "warn_of_drift",
]
