"""The losses of gradient boosting. `base.Loss` is the interface that each of them implements."""

from jaxcart.ensembles.boosting.losses.base import LeafSteps, LeafUpdateInputs, Loss
from jaxcart.ensembles.boosting.losses.classification import (
    BinomialLoss,
    ClassificationLoss,
    ExponentialLoss,
    MultinomialLoss,
)
from jaxcart.ensembles.boosting.losses.log_link import GammaLoss, PoissonLoss
from jaxcart.ensembles.boosting.losses.newton import MAX_UPDATE, NewtonLoss
from jaxcart.ensembles.boosting.losses.regression import (
    AbsoluteErrorLoss,
    HuberLoss,
    PinballLoss,
    SquaredErrorLoss,
)

__all__ = [
    "MAX_UPDATE",
    "AbsoluteErrorLoss",
    "BinomialLoss",
    "ClassificationLoss",
    "ExponentialLoss",
    "GammaLoss",
    "HuberLoss",
    "LeafSteps",
    "LeafUpdateInputs",
    "Loss",
    "MultinomialLoss",
    "NewtonLoss",
    "PinballLoss",
    "PoissonLoss",
    "SquaredErrorLoss",
]
