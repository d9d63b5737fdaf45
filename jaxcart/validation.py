"""The error that a function raises when its `model` argument has the wrong type."""


def create_model_type_error(model: object, expected: str, advice: str = "") -> TypeError:
    """Return a TypeError that says that `model` is not what the phrase `expected` describes.

    The message names the package of `model`, since scikit-learn's classes have the same names as
    jaxcart's. `advice` is appended if `model` is a jaxcart object. A scikit-learn pipeline, search
    or estimator gets standard advice instead.
    """
    model_type = type(model)
    name = model_type.__name__
    packages = [base.__module__.partition(".")[0] for base in model_type.__mro__]
    if "jaxcart" in packages:
        if hasattr(model_type, "to_estimator"):
            advice = "Pass its to_estimator(), or the estimator that it was converted from."
        return TypeError(f"Expected {expected}; got jaxcart's {name}. {advice}".strip())
    if packages[0] != "sklearn":
        return TypeError(f"Expected {expected}; got {model_type.__qualname__} from {packages[0]}.")
    if hasattr(model, "steps"):
        advice = "Pass its last step, model[-1]."
    elif hasattr(model, "best_estimator_"):
        advice = "Pass its best_estimator_."
    else:
        advice = "Fit jaxcart's estimator instead, or use scikit-learn's own functions."
    return TypeError(f"Expected {expected}; got scikit-learn's {name}. {advice}")
