"""`help` on a public name gives all its parameters and attributes, and an example that runs."""

import dataclasses
import doctest
import inspect
import subprocess
import sys

import matplotlib.pyplot as plt
import pytest
from sklearn.base import BaseEstimator

import jaxcart
from jaxcart import testing
from jaxcart.docstrings import get_section_entries, inherit_docstring
from jaxcart.testing import strategies

PUBLIC = {
    name: getattr(module, name)
    for module in (jaxcart, testing, strategies)
    for name in module.__all__
}
CLASSES = {name: value for name, value in PUBLIC.items() if isinstance(value, type)}
ESTIMATORS = [name for name, cls in CLASSES.items() if issubclass(cls, BaseEstimator)]
# Users read these, and do not call their constructors.
RESULTS = ["Problem", "Report", "ShapValues", "SumsOfSquares", "Tree"]
OPAQUE = ["JaxModel"]
SLOW_TO_RUN = {"ExtraTreesClassifier", "ExtraTreesRegressor", "fit_trees"}


def mark_slow_names(names):
    return [
        pytest.param(name, marks=[pytest.mark.slow] if name in SLOW_TO_RUN else [])
        for name in names
    ]


def iterate_jaxcart_members(cls):
    """Yield the public methods and properties of `cls` that jaxcart, not scikit-learn, defines."""
    for name in dir(cls):
        member = inspect.getattr_static(cls, name)
        function = getattr(member, "fget", getattr(member, "func", member))
        is_jaxcart = inspect.isfunction(function) and function.__module__.startswith("jaxcart.")
        if is_jaxcart and not name.startswith("_"):
            yield name, member


METHODS = {
    member.__qualname__: member
    for cls in CLASSES.values()
    for _, member in iterate_jaxcart_members(cls)
    if inspect.isfunction(member)
}
CALLABLES = {name: PUBLIC[name] for name in PUBLIC if name not in RESULTS + OPAQUE} | METHODS
EXAMPLES = {name: value for name, value in (PUBLIC | METHODS).items() if ">>>" in value.__doc__}


def get_documented_names(value, section):
    """Return the names in `section` of the docstring of `value` that have a description."""
    return {
        name
        for name, entry in get_section_entries(value.__doc__, section).items()
        if "\n" in entry.description
    }


@pytest.mark.parametrize("name", CALLABLES)
def test_documented_parameters_match_signature(name):
    parameters = inspect.signature(CALLABLES[name]).parameters.keys() - {"self"}
    assert get_documented_names(CALLABLES[name], "Parameters") == parameters


@pytest.mark.parametrize("name", RESULTS)
def test_result_fields_are_documented(name):
    cls = PUBLIC[name]
    fields = getattr(cls, "_fields", None) or [field.name for field in dataclasses.fields(cls)]
    assert get_documented_names(cls, "Attributes") == set(fields)


@pytest.mark.parametrize("name", CLASSES)
def test_every_method_and_property_is_documented(name):
    assert [
        name for name, member in iterate_jaxcart_members(CLASSES[name]) if not member.__doc__
    ] == []


@pytest.mark.parametrize("name", mark_slow_names(ESTIMATORS))
def test_documented_attributes_match_fitted_estimator(name):
    model = PUBLIC[name]()
    options = {"n_estimators": 10, "bootstrap": True, "oob_score": True, "subsample": 0.5}
    options |= {"cv": 2, "random_state": 0}
    model.set_params(**{key: options[key] for key in options.keys() & model.get_params()})
    model.fit([[0], [1]] * 4, [0, 1] * 4)
    fitted = {key for key in vars(model) if key.endswith("_")}
    properties = {
        key for key, member in iterate_jaxcart_members(type(model)) if isinstance(member, property)
    }
    assert get_documented_names(type(model), "Attributes") == fitted | properties


def test_every_public_name_has_example():
    assert PUBLIC.keys() - EXAMPLES.keys() == set()


@pytest.mark.parametrize("name", mark_slow_names(EXAMPLES))
def test_docstring_example_passes_doctest(name, tmp_path, monkeypatch):
    if name == "export_onnx":
        pytest.importorskip("onnx")
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    example = doctest.DocTestParser().get_doctest(EXAMPLES[name].__doc__, {}, name, None, None)
    result = doctest.DocTestRunner(verbose=False).run(example)
    plt.close("all")
    assert result.attempted and not result.failed


def test_local_entries_override_inherited_entries():
    @inherit_docstring("Parameters\n----------\na, b, c : int\n    Shared.\nd\n    Unused.")
    def add_values(a, b, c):
        """Summary.

        Parameters
        ----------
        b : str
            Own.
        """

    listing = "a, c : int\n    Shared.\nb : str\n    Own."
    assert add_values.__doc__ == f"Summary.\n\nParameters\n----------\n{listing}"


@pytest.mark.slow
def test_jaxcart_imports_without_docstrings():
    code = "import jaxcart; print(jaxcart.RandomForestClassifier.__doc__)"
    assert subprocess.check_output([sys.executable, "-OO", "-c", code], text=True) == "None\n"
