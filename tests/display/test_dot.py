"""`export_graphviz`, checked by rendering its output with Graphviz."""

import io
import shutil
import subprocess
from xml.etree import ElementTree

import pandas as pd
import pytest

from jaxcart import DecisionTreeClassifier, DecisionTreeRegressor, export_graphviz
from tests.export.models import get_fitted_model, make_chain_model

needs_dot = pytest.mark.skipif(shutil.which("dot") is None, reason="Graphviz is not installed")


def render_svg_text(source):
    """Return the lines of text that Graphviz draws for the DOT `source`, by node or edge."""
    process = subprocess.run(
        ["dot", "-Tsvg"], input=source.encode(), capture_output=True, check=True
    )
    assert b"rror" not in process.stderr
    groups = ElementTree.fromstring(process.stdout).iterfind(".//{*}g")
    return {g.findtext("{*}title"): [t.text for t in g.iterfind("{*}text")] for g in groups}


@needs_dot
@pytest.mark.parametrize(
    "name", ['5" disk', "dir\\", r"\N\n\"", "<b>x</b>", "R&D &lt; &#65;", "$x_1$", "나이", "{a|b};"]
)
def test_special_characters_in_names_render_literally(name):
    model = get_fitted_model("DecisionTreeClassifier")
    names = {"feature_names": [name] * 5, "class_names": [name] * 3}
    root = render_svg_text(export_graphviz(model, max_depth=1, special_characters=True, **names))[
        "0"
    ]
    assert root[0].startswith(f"{name} ")
    assert root[-1] == f"class = {name}"


@needs_dot
def test_all_options_enabled_renders_every_edge():
    model = get_fitted_model("DecisionTreeClassifier")
    flags = ["filled", "leaves_parallel", "node_ids", "proportion", "rotate", "rounded"]
    texts = render_svg_text(export_graphviz(model, impurity=False, **dict.fromkeys(flags, True)))
    assert texts["0"][0] == "node #0"
    assert texts["0"][-3:-1] == ["samples = 100.0%", "value = [0.333, 0.333, 0.333]"]
    tree = model.tree_
    edges = {f"{tree.parent[node]}->{node}" for node in range(1, tree.node_count)}
    assert {title for title in texts if "->" in title} == edges
    assert texts["0->1"][0].strip() == "True"


@needs_dot
@pytest.mark.slow
def test_tree_deeper_than_recursion_limit_parses():
    source = export_graphviz(make_chain_model(1099)).encode()
    parsed = subprocess.run(["dot", "-Tcanon"], input=source, capture_output=True, check=True)
    assert parsed.stdout.count(b" -> ") == 2198


def test_truncated_subtree_shows_node_count():
    source = export_graphviz(make_chain_model(5), max_depth=1, label="root")
    assert '2 [label="1.000\\n5\\n1.000\\n… 8 more nodes", style="filled,dashed"]' in source
    assert "\n3 [" not in source


def test_value_with_class_weights_is_labelled_weighted():
    X, y = [[0], [0], [0], [1]], [0, 0, 1, 1]
    assert r"\nvalue = [2, 2]" in export_graphviz(DecisionTreeClassifier().fit(X, y))
    model = DecisionTreeClassifier(class_weight={1: 3}).fit(X, y)
    assert r"samples = 4\nweighted value = [2, 6]" in export_graphviz(model)


def test_long_category_list_is_truncated_with_count():
    X = pd.DataFrame({"id": [f"n{k:02}" for k in range(40)]})
    source = export_graphviz(DecisionTreeRegressor().fit(X, [0] * 19 + [1] * 21))
    assert "n07, … 11 more}" in source.replace("\\n", " ")


def test_fill_colors_in_pure_node_are_opaque():
    model = get_fitted_model("DecisionTreeClassifier")
    source = export_graphviz(model, filled=True, fill_colors=["red", "#00ff00", (0, 0, 1)])
    assert 'class = mid", fillcolor="#0000ff"' in source
    with pytest.raises(ValueError, match="fill_colors"):
        export_graphviz(model, filled=True, fill_colors=["red"])


def test_out_file_as_path_or_file_receives_source(tmp_path):
    model, file = get_fitted_model("DecisionTreeRegressor"), io.StringIO()
    assert export_graphviz(model, tmp_path / "tree.dot") is export_graphviz(model, file) is None
    assert (tmp_path / "tree.dot").read_text("utf-8") == file.getvalue() == export_graphviz(model)
