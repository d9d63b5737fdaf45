"""Extremely randomised trees: forests whose members choose thresholds at random."""

import inspect
from collections.abc import Callable

from jaxcart.docstrings import inherit_docstring
from jaxcart.ensembles.forest_classifier import RandomForestClassifier
from jaxcart.ensembles.forest_regressor import RandomForestRegressor


def _disable_bootstrap_by_default(init: Callable[..., None]) -> Callable[..., None]:
    """Return a forest's `init` method with False as the default of `bootstrap`.

    The result has an explicit signature, since scikit-learn reads the parameter names from it.
    """

    def __init__(self: object, *args: object, bootstrap: bool = False, **kwargs: object) -> None:
        init(self, *args, bootstrap=bootstrap, **kwargs)

    signature = inspect.signature(init)
    parameters = dict(signature.parameters)
    parameters["bootstrap"] = parameters["bootstrap"].replace(default=False)
    vars(__init__)["__signature__"] = signature.replace(parameters=list(parameters.values()))
    return __init__


@inherit_docstring()
class ExtraTreesRegressor(RandomForestRegressor):
    """The mean of regression trees that choose among one random split per feature.

    It is a `RandomForestRegressor` whose members have `splitter="random"`, and whose
    `bootstrap` defaults to False.

    Examples
    --------
    >>> from jaxcart import ExtraTreesRegressor
    >>> ExtraTreesRegressor(10).fit([[0], [1]], [2, 6]).predict([[0], [1]])
    array([2., 6.])
    """

    _splitter = "random"
    __init__ = _disable_bootstrap_by_default(RandomForestRegressor.__init__)


@inherit_docstring()
class ExtraTreesClassifier(RandomForestClassifier):
    """The mean class probabilities of trees that choose among one random split per feature.

    It is a `RandomForestClassifier` whose members have `splitter="random"`, and whose
    `bootstrap` defaults to False.

    Examples
    --------
    >>> from jaxcart import ExtraTreesClassifier
    >>> ExtraTreesClassifier(10).fit([[0], [1]], ["no", "yes"]).predict([[1]]).tolist()
    ['yes']
    """

    _splitter = "random"
    __init__ = _disable_bootstrap_by_default(RandomForestClassifier.__init__)
