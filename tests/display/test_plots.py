"""`plot_tree` and `plot_cv_curve`, checked on the artists that matplotlib lays out."""

import io
from itertools import combinations

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot as plt

from jaxcart import DecisionTreeRegressor, plot_cv_curve, plot_tree
from tests.export.models import get_fitted_model, make_chain_model, make_column

# The default font has no Hangul, for which matplotlib warns.
pytestmark = pytest.mark.filterwarnings("ignore:Glyph .* missing from font")

SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def _close_figures():
    matplotlib.use("agg")
    yield
    plt.close("all")


def fit_complete_tree(depth):
    return DecisionTreeRegressor().fit(make_column(range(2**depth)), np.arange(2**depth))


def assert_disjoint_within_axes(boxes):
    ax = boxes[0].axes
    ax.figure.canvas.draw()
    frames = [box.get_bbox_patch().get_window_extent() for box in boxes]
    assert not any(first.overlaps(second) for first, second in combinations(frames, 2))
    bounds = ax.get_window_extent().padded(1)
    assert all(bounds.contains(*frame.min) and bounds.contains(*frame.max) for frame in frames)


@pytest.mark.parametrize(
    "size", [None, *(pytest.param(s, marks=SLOW) for s in [(6.4, 4.8), (20, 4), (5, 12)])]
)
def test_boxes_at_depth_4_do_not_overlap(size):
    ax = size and plt.figure(figsize=size).add_subplot()
    boxes = plot_tree(fit_complete_tree(4), feature_names=["a rather long name"], ax=ax)
    assert len(boxes) == 31
    assert_disjoint_within_axes(boxes)


@SLOW
def test_unbalanced_tree_has_parents_between_children():
    model = get_fitted_model("DecisionTreeClassifier")
    boxes = plot_tree(model, max_depth=20, filled=True, rounded=True, node_ids=True)
    assert_disjoint_within_axes(boxes)
    for node in np.flatnonzero(~model.tree_.is_leaf):
        left, parent, right = (
            boxes[k].get_position() for k in (node + 1, node, model.tree_.children_right[node])
        )
        assert left[0] < parent[0] < right[0] and left[1] == right[1] < parent[1]


@pytest.mark.parametrize(
    "make_model",
    [lambda: fit_complete_tree(7), pytest.param(lambda: make_chain_model(1099), marks=SLOW)],
    ids=["complete", "chain"],
)
@pytest.mark.parametrize("size", [pytest.param(None, marks=SLOW), (8, 6)])
def test_large_tree_is_truncated_to_legible_size(make_model, size):
    model = make_model()
    if size:
        plt.figure(figsize=size)
    boxes = plot_tree(model)
    assert len(plt.get_fignums()) == 1
    assert_disjoint_within_axes(boxes)
    assert boxes[0].get_fontsize() > 4.5
    counts = [box.get_text().split()[-3] for box in boxes if box.get_text().endswith("more nodes")]
    n_hidden = sum(int(count.replace(",", "")) for count in counts)
    assert n_hidden > 0 and len(boxes) + n_hidden == model.tree_.node_count


def test_single_node_tree_uses_fontsize_argument():
    (box,) = plot_tree(fit_complete_tree(0), filled=True, fontsize=20)
    assert box.get_fontsize() == 20


@pytest.mark.parametrize("name", [r"$\frac{$", "$a$ or $b$", "<b>&", "나이"])
def test_special_characters_in_names_render_literally(name):
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plot_tree(fit_complete_tree(1), feature_names=[name])
        plt.savefig(svg := io.StringIO(), format="svg")
    escaped = name.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    assert f"{escaped} ≤ 0.5" in svg.getvalue()


@pytest.mark.parametrize(
    "options",
    [
        {"fontsize": 0},
        {"label": "some"},
        {"max_depth": 1.5},
        {"fill_colors": ["red", "blue"], "filled": True},
    ],
)
def test_invalid_argument_raises_before_opening_figure(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        plot_tree(fit_complete_tree(1), **options)
    assert not plt.get_fignums()


@pytest.mark.parametrize("kind", ["DecisionTreeClassifierCV", "DecisionTreeRegressorCV"])
def test_cv_curve_marks_selected_tree(kind):
    model = get_fitted_model(kind)
    ax = plot_cv_curve(model)
    ax.figure.canvas.draw()
    curve, _, marker = ax.lines
    np.testing.assert_array_equal(curve.get_data(), [model.ccp_alphas_, model.cv_scores_.mean(1)])
    assert marker.get_xydata().tolist() == [[model.ccp_alpha_, model.best_score_]]
    assert f"{model.get_n_leaves()} leaves" in marker.get_label()
    top_axes = ax.figure.axes[1]
    sizes = dict(
        zip(top_axes.get_xticks(), (int(label.get_text()) for label in top_axes.get_xticklabels()))
    )
    assert sizes.items() <= dict(zip(model.ccp_alphas_, model.n_leaves_)).items()
    assert sizes[model.ccp_alpha_] == model.get_n_leaves() and plt.gca() is ax
    points = [(alpha, 0) for alpha in sizes]
    np.testing.assert_allclose(*(a.transData.transform(points)[:, 0] for a in (ax, top_axes)))
    frames = [label.get_window_extent() for label in top_axes.get_xticklabels()]
    assert not any(first.overlaps(second) for first, second in combinations(frames, 2))
    with pytest.raises(TypeError, match="CV"):
        plot_cv_curve(model.best_estimator_)
