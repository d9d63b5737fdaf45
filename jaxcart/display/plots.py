"""Plots of a tree and of its cross-validation. matplotlib is imported only when they are used."""

from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from jaxcart.display.dot import export_graphviz
from jaxcart.display.drawing import (
    DEFAULT_FONT_SIZE,
    MAX_FIGURE_SIZE,
    MAX_FONT_SIZE,
    POINTS_PER_INCH,
    draw_tree,
    fit_drawing,
    get_size_in_points,
)
from jaxcart.display.formatter import COUNT_OR_NONE, ClassNames, FeatureNames, TreeFormatter
from jaxcart.display.node_labels import Colour, NodeLabeler
from jaxcart.docstrings import inherit_docstring
from jaxcart.estimators.cross_validation import compute_standard_error
from jaxcart.inputs.constraints import NONE, allow_number
from jaxcart.protocols import (
    TreeCVModel,
    TreeModel,
    check_fitted,
    is_classifier_model,
    is_tree_cv_model,
)
from jaxcart.validation import create_model_type_error

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.text import Text

_MAX_MARKERS = 100  # a curve with more points is drawn as a plain line


@inherit_docstring(export_graphviz)
def plot_tree(
    decision_tree: TreeModel | TreeCVModel,
    *,
    max_depth: int | None = None,
    feature_names: FeatureNames = None,
    class_names: ClassNames = None,
    label: str = "all",
    filled: bool = False,
    fill_colors: Sequence[Colour] | None = None,
    impurity: bool = True,
    node_ids: bool = False,
    proportion: bool = False,
    rounded: bool = False,
    precision: int | None = 3,
    show_missing: bool | None = None,
    ax: "Axes | None" = None,
    fontsize: float | None = None,
) -> "list[Text]":
    """Draw a fitted tree, and return its boxes, depth first, as matplotlib texts.

    Parameters
    ----------
    max_depth : int or None
        None draws all of a tree of up to 31 nodes, and a larger one as deep as stays legible.
    ax : matplotlib Axes or None
        None is the current axes or, if no figure is open, a new figure of the tree's size.
    fontsize : float or None
        None is the largest size at which no boxes overlap.

    Examples
    --------
    >>> from jaxcart import DecisionTreeClassifier, plot_tree
    >>> model = DecisionTreeClassifier().fit([[12], [40]], ["child", "adult"])
    >>> boxes = plot_tree(model, feature_names=["age"], filled=True)
    >>> len(boxes)
    3
    """
    COUNT_OR_NONE.check("max_depth", max_depth, "plot_tree")
    (NONE | allow_number(1)).check("fontsize", fontsize, "plot_tree")
    formatter = TreeFormatter(
        decision_tree, feature_names, class_names, precision, show_missing, less_equal="≤"
    )
    labeler = NodeLabeler(
        formatter, "plot_tree", label, filled, fill_colors, impurity, node_ids, proportion
    )
    labeler.get_colour(0)  # validates `fill_colors` before a figure is opened
    plt = _import_pyplot()
    if ax is None and not plt.get_fignums():
        figure = plt.figure()
        axes = figure.add_axes((0, 0, 1, 1))
        drawing = fit_drawing(
            labeler, axes, MAX_FIGURE_SIZE, max_depth, fontsize, DEFAULT_FONT_SIZE
        )
        # The caller's `max_depth` or `fontsize` may take the drawing past `MAX_FIGURE_SIZE`.
        figure_size = np.minimum(drawing.layout.extent, 4 * MAX_FIGURE_SIZE)
        figure.set_size_inches(figure_size / POINTS_PER_INCH)
    else:
        axes = plt.gca() if ax is None else ax
        axes.clear()
        axes_size = get_size_in_points(axes, axes)
        drawing = fit_drawing(labeler, axes, axes_size, max_depth, fontsize, MAX_FONT_SIZE)
    axes.set_axis_off()
    return draw_tree(labeler, axes, drawing, "round" if rounded else "square")


def plot_cv_curve(model: TreeCVModel, *, ax: "Axes | None" = None) -> "Axes":
    """Draw a fitted CV estimator's score against alpha, mark the chosen tree, and return the axes.

    The line is the mean over the folds and the band one standard error to either side. The axis
    is logarithmic from the first positive alpha on. Each subtree's score is drawn at its
    ``ccp_alpha``, and a second axis gives its number of leaves.

    Parameters
    ----------
    model : DecisionTreeClassifierCV or DecisionTreeRegressorCV
        The fitted search.
    ax : matplotlib Axes or None
        None is the current axes.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from jaxcart import DecisionTreeRegressorCV, plot_cv_curve
    >>> search = DecisionTreeRegressorCV(cv=2).fit([[0], [1]] * 4, [3, 5] * 4)
    >>> ax = plot_cv_curve(search, ax=Figure().subplots())
    """
    if not is_tree_cv_model(model):
        raise create_model_type_error(
            model, "jaxcart's DecisionTreeClassifierCV or DecisionTreeRegressorCV"
        )
    check_fitted(model)
    axes: Axes = _import_pyplot().gca() if ax is None else ax
    alphas, n_leaves = model.ccp_alphas_, model.tree_.n_leaves
    scores = np.where(np.isfinite(model.cv_scores_), model.cv_scores_, np.nan)
    means, n_folds = scores.mean(axis=1), scores.shape[1]
    marker = "." if len(alphas) <= _MAX_MARKERS else ""
    (curve,) = axes.plot(alphas, means, marker=marker, label="mean score")
    if n_folds > 1:
        errors = compute_standard_error(scores)
        axes.fill_between(
            alphas,
            means - errors,
            means + errors,
            label="± 1 standard error",
            color=curve.get_color(),
            alpha=0.2,
            linewidth=0,
        )
    size_text = f"{n_leaves:,} {'leaves' if n_leaves > 1 else 'leaf'}"
    label = f"chosen: α = {model.ccp_alpha_:.3g}, {size_text}"
    axes.axvline(model.ccp_alpha_, color="C3", linestyle=":", linewidth=1)
    axes.plot(model.ccp_alpha_, means[model.best_index_], "o", color="C3", label=label)
    scale_options = {}
    if len(alphas) > 1:  # the first alpha is 0, so the axis is linear below the second
        scale_options = {"linthresh": 10 ** np.floor(np.log10(alphas[1])), "linscale": 0.5}
        axes.set_xscale("symlog", **scale_options)
        axes.set_xlim(0, 1.5 * alphas[-1])
    axes.set_xlabel("ccp_alpha")
    axes.set_ylabel(f"cross-validated {_get_score_name(model)}")
    axes.legend(loc="best")
    if model.n_leaves_ is not None:
        _add_leaf_count_axis(axes, alphas, model.n_leaves_, model.best_index_, scale_options)
    return axes


def _get_score_name(model: TreeCVModel) -> str:
    """Return the name of the score in the `cv_scores_` of `model`."""
    scoring = model.scoring or ("accuracy" if is_classifier_model(model) else "R²")
    if not isinstance(scoring, str):
        return "score"
    # A loaded model has no `n_leaves_` if its release computed the scores without class weights.
    has_class_weights = model.get_params(deep=False).get("class_weight") is not None
    is_weighted = has_class_weights and model.n_leaves_ is not None
    return f"class-weighted {scoring}" if is_weighted else scoring


def _add_leaf_count_axis(
    ax: "Axes",
    alphas: NDArray[np.float64],
    leaf_counts: NDArray[np.intp],
    best_index: int,
    scale_options: dict[str, float],
) -> None:
    """Add an axis at the top of `ax` that labels `alphas` with their `leaf_counts`.

    The alpha at `best_index` is always labelled, and as many others as fit without overlapping.
    `scale_options` are those of the x scale of `ax`.
    """
    ax.autoscale_view()
    x_pixels = ax.transData.transform(np.stack([alphas, 0 * alphas], axis=1))[:, 0]
    font_size = float(ax.xaxis.get_major_ticks()[0].label1.get_fontsize())
    font_pixels = font_size * ax.figure.dpi / POINTS_PER_INCH
    # Half the width of each label, plus a margin.
    radii = (0.32 * np.char.str_len(leaf_counts.astype(str)) + 0.5) * font_pixels
    labelled = [best_index]
    for index in reversed(range(len(alphas))):
        distances = np.abs(x_pixels[labelled] - x_pixels[index])
        if (distances >= radii[labelled] + radii[index]).all():
            labelled.append(index)
    labelled.sort()
    top_axes = ax.twiny()  # a secondary axis would not follow the symlog scale
    top_axes.set_xscale(ax.get_xscale(), **scale_options)
    top_axes.set_xticks(alphas[labelled], labels=map(str, leaf_counts[labelled]))
    top_axes.set_xticks([], minor=True)
    top_axes.set_xlabel("leaves")
    top_axes.set_xlim(ax.get_xlim())
    ax.callbacks.connect("xlim_changed", lambda _: top_axes.set_xlim(ax.get_xlim()))
    ax.figure.sca(ax)


def _import_pyplot() -> ModuleType:
    """Return `matplotlib.pyplot`, or raise an `ImportError` that says how to install it."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib: pip install matplotlib.") from error
    return pyplot
