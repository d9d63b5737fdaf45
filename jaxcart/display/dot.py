"""Exporting a tree in Graphviz's DOT language."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TextIO

from jaxcart.display.formatter import (
    COUNT_OR_NONE,
    ClassNames,
    FeatureNames,
    TreeFormatter,
    escape_control_characters,
)
from jaxcart.display.node_labels import Colour, NodeLabeler
from jaxcart.display.text import export_text
from jaxcart.docstrings import inherit_docstring
from jaxcart.protocols import TreeCVModel, TreeModel

# "&" is escaped because Graphviz decodes entities such as "&lt;" even in quoted strings.
_ESCAPES = (("\\", "\\\\"), ('"', '\\"'), ("&", "&amp;"), ("\n", "\\n"))


@inherit_docstring(export_text)
def export_graphviz(
    decision_tree: TreeModel | TreeCVModel,
    out_file: str | PathLike[str] | TextIO | None = None,
    *,
    max_depth: int | None = None,
    feature_names: FeatureNames = None,
    class_names: ClassNames = None,
    label: str = "all",
    filled: bool = False,
    fill_colors: Sequence[Colour] | None = None,
    leaves_parallel: bool = False,
    impurity: bool = True,
    node_ids: bool = False,
    proportion: bool = False,
    rotate: bool = False,
    rounded: bool = False,
    special_characters: bool = False,
    precision: int | None = 3,
    fontname: str = "helvetica",
    show_missing: bool | None = None,
) -> str | None:
    """Return a fitted tree in Graphviz's DOT language, or write it to ``out_file``.

    Rows that satisfy a box's condition go to its first child.

    Parameters
    ----------
    out_file : path, text file or None
        Where to write the DOT source. If None, it is returned.
    max_depth : int or None
        The depth of the last boxes, which are dashed where they stand for a whole subtree.
    label : "all", "root" or "none"
        Which boxes show the name of each statistic before its value.
    filled : bool
        Colour boxes by class, by value or, for several outputs, by purity.
    fill_colors : sequence of matplotlib colours or None
        One for each class, or a single one for a regressor or for several outputs.
    leaves_parallel, rotate : bool
        Draw all leaves at the same level, and draw the tree from left to right.
    impurity, node_ids, proportion : bool
        Show the impurity, show the node's index, and show fractions in place of counts.
    rounded : bool
        Round the boxes' corners.
    special_characters : bool
        Write ≤ for <=.
    precision : int or None
        The number of decimals. A threshold gets more if needed to keep every training row on its
        side. None writes numbers exactly.
    fontname : str
        The font of all text.

    Examples
    --------
    >>> from jaxcart import DecisionTreeClassifier, export_graphviz
    >>> model = DecisionTreeClassifier().fit([[12], [40]], ["child", "adult"])
    >>> "age <= 26" in export_graphviz(model, feature_names=["age"], filled=True)
    True
    """
    COUNT_OR_NONE.check("max_depth", max_depth, "export_graphviz")
    less_equal = "≤" if special_characters else "<="
    formatter = TreeFormatter(
        decision_tree, feature_names, class_names, precision, show_missing, less_equal
    )
    labeler = NodeLabeler(
        formatter, "export_graphviz", label, filled, fill_colors, impurity, node_ids, proportion
    )
    tree, font = formatter.tree, _quote_string(escape_control_characters(fontname))
    style = "filled,rounded" if rounded else "filled"
    lines = [
        "digraph Tree {",
        f"graph [ordering=out, rankdir={'LR' if rotate else 'TB'}] ;",
        f'node [shape=box, style="{style}", fillcolor="#ffffff", fontname={font}] ;',
        f"edge [fontname={font}] ;",
    ]
    aligned_nodes = []
    for node, is_truncated in zip(*labeler.select_nodes(max_depth)):
        text = _quote_string(labeler.format_node(node, is_truncated))
        colour = f', fillcolor="{labeler.get_colour(node)}"' if filled else ""
        dashes = f', style="{style},dashed"' if is_truncated else ""
        lines.append(f"{node} [label={text}{colour}{dashes}] ;")
        parent = tree.parent.item(node)
        if parent == 0:  # the root's edges are labelled "True" and "False"
            lines.append(f'0 -> {node} [label=" {node == 1} "] ;')
        elif parent > 0:
            lines.append(f"{parent} -> {node} ;")
        if leaves_parallel and (is_truncated or tree.is_leaf[node]):
            aligned_nodes.append(str(node))
    if aligned_nodes:
        lines.append(f"{{rank=same ; {' ; '.join(aligned_nodes)}}} ;")
    source = "\n".join([*lines, "}\n"])

    if out_file is None:
        return source
    if hasattr(out_file, "write"):
        out_file.write(source)
    else:
        Path(out_file).write_text(source, encoding="utf-8")
    return None


def _quote_string(text: str) -> str:
    """Return `text` as a quoted DOT string that Graphviz draws literally."""
    for character, escape in _ESCAPES:
        text = text.replace(character, escape)
    return f'"{text}"'
