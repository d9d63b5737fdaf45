"""The text and the fill colour of each node's box, for both `export_graphviz` and `plot_tree`."""

import colorsys
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from jaxcart.display.formatter import COUNT_OR_NONE, TreeFormatter, format_list
from jaxcart.export.conditions import CategorySubset
from jaxcart.inputs.constraints import allow_options

# A matplotlib colour: a name, a hex string, or RGB or RGBA fractions.
type Colour = str | tuple[float, float, float] | tuple[float, float, float, float]

# A box lists this many items, and counts the rest.
MAX_CATEGORIES = 8  # of a categorical split
MAX_VALUES = 20  # of a node's class weights or outputs
LINE_WIDTH = 30  # the number of characters at which those lists wrap

# The palette of Okabe and Ito, whose colours stay distinct for colour-blind readers.
_PALETTE = (0xE69F00, 0x009E73, 0x56B4E9, 0xCC79A7, 0xF0E442, 0xD55E00, 0x0072B2)
_MAX_OPACITY = 0.75  # of a default colour over white, so that black text stays legible on it


@dataclass(frozen=True, eq=False)
class NodeLabeler:
    """Gives the text and the colour of a tree's nodes.

    `caller` is the function that error messages name. The fields after it are the parameters of
    `export_graphviz` with the same names.
    """

    formatter: TreeFormatter
    caller: str
    label: str
    filled: bool
    fill_colors: Sequence[Colour] | None
    impurity: bool
    node_ids: bool
    proportion: bool

    def __post_init__(self) -> None:
        allow_options(["all", "root", "none"]).check("label", self.label, self.caller)
        COUNT_OR_NONE.check("precision", self.formatter.decimals, self.caller)

    def select_nodes(self, max_depth: int | None) -> tuple[list[int], list[bool]]:
        """Return the nodes down to `max_depth`, and for each whether its subtree is truncated."""
        tree = self.formatter.tree
        depth = tree.max_depth if max_depth is None else min(max_depth, tree.max_depth)
        nodes = np.flatnonzero(tree.depth <= depth)
        is_truncated = (tree.depth[nodes] == depth) & ~tree.is_leaf[nodes]
        return nodes.tolist(), is_truncated.tolist()

    def format_node(self, node: int, is_truncated: bool) -> str:
        """Return the lines of the box of `node`: the condition for going left, then statistics.

        If `is_truncated`, the box has no condition, and counts the nodes that it stands for.
        """
        formatter, tree = self.formatter, self.formatter.tree
        has_labels = self.label == "all" or (self.label == "root" and node == 0)

        def format_line(name: str, value: str) -> str:
            return f"{name} = {value}" if has_labels else value

        lines = [f"{'node ' * has_labels}#{node}"] if self.node_ids else []
        if not (is_truncated or tree.is_leaf[node]):
            lines.append(self._format_split(node))
        if self.impurity:
            criterion = formatter.model.criterion
            name = criterion if isinstance(criterion, str) else "impurity"
            lines.append(format_line(name, formatter.format_number(tree.impurity.item(node))))
        n_rows = tree.n_node_samples.item(node)
        samples = f"{n_rows / tree.n_node_samples.item(0):.1%}" if self.proportion else str(n_rows)
        lines.append(format_line("samples", samples))
        value_name = "weighted value" if self._is_weighted else "value"
        if formatter.class_names is not None:
            for weights in formatter.format_class_weights(node, as_fractions=self.proportion):
                lines.append(_wrap_line(format_line(value_name, _format_values(weights))))
            lines.append(format_line("class", formatter.format_prediction(node)))
        elif tree.n_outputs == 1:
            lines.append(format_line(value_name, formatter.format_prediction(node)))
        else:
            values = _format_values(formatter.format_predictions(node))
            lines.append(_wrap_line(format_line(value_name, values)))
        if is_truncated:
            lines.append(f"… {tree.subtree_end[node] - node - 1:,} more nodes")
        return "\n".join(lines)

    def _format_split(self, node: int) -> str:
        """Return the condition for going left at `node`, with a long set of categories wrapped."""
        formatter = self.formatter
        condition = formatter.get_branch_condition(node, 0)
        text = formatter.format_condition(condition, MAX_CATEGORIES)
        if isinstance(condition, CategorySubset) and len(text) > LINE_WIDTH and text.endswith("}"):
            name_length = len(formatter.printable_feature_names[condition.feature])
            set_start = text.index("{", name_length)
            text = f"{text[: set_start - 1]}\n{_wrap_line(text[set_start:])}"
        return f"{text}\nor missing" if formatter.should_show_missing(condition) else text

    @cached_property
    def _is_weighted(self) -> bool:
        """Whether any node's weight differs from its number of rows."""
        tree = self.formatter.tree
        return not np.array_equal(tree.weighted_n_node_samples, tree.n_node_samples)

    def get_colour(self, node: int) -> str:
        """Return the fill colour of `node` as "#rrggbb"."""
        return f"#{self._colours.item(node):06x}" if self.filled else "#ffffff"

    @cached_property
    def _colours(self) -> NDArray[np.int64]:
        """Each node's colour as 0xRRGGBB: a colour of the palette, blended with white.

        In a classifier the colour is that of the predicted class, and its opacity that class's
        margin over the second. In a regressor the opacity follows the prediction. With several
        outputs it follows the purity.
        """
        tree = self.formatter.tree
        palette_indices = np.zeros(tree.node_count, np.intp)
        if tree.n_outputs > 1:
            opacity = 1 - _scale_to_unit_range(tree.impurity)
        elif self.formatter.class_names is None:
            opacity = _scale_to_unit_range(tree.value[:, 0, 0])
        else:
            palette_indices = self.formatter.predicted_classes[:, 0]
            probabilities = np.pad(tree.value[:, 0], [(0, 0), (1, 0)])  # a second class of 0
            second, first = np.sort(probabilities)[:, -2:].T
            opacity = (first - second) / (1 - second)
        palette = self._create_palette(tree.max_n_classes if tree.n_outputs == 1 else 1)
        blended = 1 - opacity * (1 - palette[palette_indices].T)
        red, green, blue = np.rint(255 * blended).astype(np.int64)
        return red << 16 | green << 8 | blue

    def _create_palette(self, n_colours: int) -> NDArray[np.float64]:
        """Return RGB fractions of shape (`n_colours`, 3), from `fill_colors` or the defaults."""
        if self.fill_colors is not None:
            from matplotlib.colors import to_rgb

            if isinstance(self.fill_colors, str) or len(self.fill_colors) != n_colours:
                raise ValueError(
                    f"fill_colors must be a sequence of {n_colours} colours; "
                    f"got {self.fill_colors!r}."
                )
            return np.array([to_rgb(colour) for colour in self.fill_colors])
        if n_colours <= len(_PALETTE):
            colours = (np.array(_PALETTE)[:, None] >> [16, 8, 0] & 255) / 255
        else:
            hues = (index / n_colours for index in range(n_colours))
            colours = np.array([colorsys.hsv_to_rgb(hue, 0.7, 0.9) for hue in hues])
        return 1 - _MAX_OPACITY * (1 - colours)


def _scale_to_unit_range(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return `values` mapped linearly so that their minimum is 0 and their maximum is 1."""
    halves = np.nan_to_num(values) / 2  # whose differences cannot overflow
    return (halves - halves.min()) / (np.ptp(halves) or 1)


def _format_values(texts: list[str]) -> str:
    """Return the first `MAX_VALUES` of `texts` as a list, with a count of any others."""
    n_omitted = len(texts) - MAX_VALUES
    return format_list([*texts[:MAX_VALUES], f"… {n_omitted:,} more"] if n_omitted > 0 else texts)


def _wrap_line(text: str) -> str:
    """Return `text` wrapped at `LINE_WIDTH`. A list that fits on one line is kept on one."""
    if len(text) <= LINE_WIDTH:
        return text
    label, separator, values = text.partition(" [")
    if separator and len(values) < LINE_WIDTH and "{" not in label:
        return f"{label}\n[{values}"
    return textwrap.fill(text, LINE_WIDTH, break_long_words=False, break_on_hyphens=False)
