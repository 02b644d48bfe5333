"""Scaling laws: how the loss falls with a model's size and its training tokens."""

from analysis.scaling.fit import Fit, fit_law
from analysis.scaling.law import Law
from analysis.scaling.points import CannotFit, points_of

__all__ = ["CannotFit", "Fit", "Law", "fit_law", "points_of"]
