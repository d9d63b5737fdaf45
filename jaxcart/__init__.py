"""Exact CART decision trees and batched R² on JAX, with scikit-learn's interface."""

from importlib import import_module
from typing import TYPE_CHECKING

from jaxcart.display.dot import export_graphviz
from jaxcart.display.plots import plot_cv_curve, plot_tree
from jaxcart.display.text import export_rules, export_text
from jaxcart.ensembles.boosting_classifier import GradientBoostingClassifier
from jaxcart.ensembles.boosting_regressor import GradientBoostingRegressor
from jaxcart.ensembles.extra_trees import ExtraTreesClassifier, ExtraTreesRegressor
from jaxcart.ensembles.forest_classifier import RandomForestClassifier
from jaxcart.ensembles.forest_regressor import RandomForestRegressor
from jaxcart.estimators.classifier import DecisionTreeClassifier
from jaxcart.estimators.regressor import DecisionTreeRegressor
from jaxcart.estimators.split_impurities import split_impurities
from jaxcart.estimators.trees_cv import DecisionTreeClassifierCV, DecisionTreeRegressorCV
from jaxcart.explain.shap import ShapValues, shap_values
from jaxcart.export.jax_model import JaxModel
from jaxcart.export.sql.export import export_sql
from jaxcart.export.to_jax import stack_models
from jaxcart.export.to_onnx import export_onnx
from jaxcart.files.saving import load, save
from jaxcart.functional.fit import fit_trees
from jaxcart.impurity import entropy, gini
from jaxcart.kernels.criteria import Criterion
from jaxcart.metrics import R2Accumulator, SumsOfSquares, batched_r2, r2_score, sums_of_squares
from jaxcart.tree.structure import Tree

__version__ = "0.3.0"

__all__ = [
    "Criterion",
    "DecisionTreeClassifier",
    "DecisionTreeClassifierCV",
    "DecisionTreeRegressor",
    "DecisionTreeRegressorCV",
    "ExtraTreesClassifier",
    "ExtraTreesRegressor",
    "GradientBoostingClassifier",
    "GradientBoostingRegressor",
    "JaxModel",
    "R2Accumulator",
    "RandomForestClassifier",
    "RandomForestRegressor",
    "ShapValues",
    "SumsOfSquares",
    "Tree",
    "batched_r2",
    "entropy",
    "export_graphviz",
    "export_onnx",
    "export_rules",
    "export_sql",
    "export_text",
    "fit_trees",
    "gini",
    "load",
    "plot_cv_curve",
    "plot_tree",
    "r2_score",
    "save",
    "shap_values",
    "split_impurities",
    "stack_models",
    "sums_of_squares",
]

if TYPE_CHECKING:
    from jaxcart import testing as testing
else:

    def __getattr__(name: str) -> object:
        if name == "testing":  # imported lazily, since it imports scikit-learn's trees
            return import_module("jaxcart.testing")
        raise AttributeError(f"module 'jaxcart' has no attribute {name!r}")
