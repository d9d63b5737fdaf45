"""Fitting a tree's boxes into matplotlib axes, and drawing them. All sizes are in points."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxcart.display.layout import TreeLayout, compute_layout
from jaxcart.display.node_labels import NodeLabeler

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.text import Text

POINTS_PER_INCH = 72
MIN_LEGIBLE_FONT_SIZE, DEFAULT_FONT_SIZE, MAX_FONT_SIZE = 5.0, 10.0, 14.0
MAX_FIGURE_SIZE = np.array([22.0, 14.0]) * POINTS_PER_INCH
# A tree with no more nodes than a complete one of depth 4 is truncated only by `max_depth`.
MAX_UNTRUNCATED_NODES = 31
MAX_STRETCH = 1.5  # how far the boxes are spread apart to fill larger axes

# In font sizes.
PADDING = 0.4  # between a text and its frame
MARGINS = np.array([1.6, 3.4])  # the width and the height added to a text, including its frame

# Keyword arguments that keep matplotlib from interpreting "$" and TeX in feature and class names.
_LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


class Drawing(NamedTuple):
    """The measured boxes of a tree, ready to be drawn. The lists have an entry for each box."""

    nodes: list[int]
    is_truncated: list[bool]
    texts: list[str]
    text_sizes: NDArray[np.float64]  # shape (n_boxes, 2)
    layout: TreeLayout
    font_size: float


def get_size_in_points(artist: "Axes | Text", ax: "Axes") -> NDArray[np.float64]:
    """Return the width and the height of `artist`, which is in the figure of `ax`."""
    return np.asarray(artist.get_window_extent().size) * POINTS_PER_INCH / ax.figure.dpi


def fit_drawing(
    labeler: NodeLabeler,
    ax: "Axes",
    available_size: NDArray[np.float64],
    max_depth: int | None,
    font_size: float | None,
    max_font_size: float,
) -> Drawing:
    """Return the drawing of the tree of `labeler`, with text measured in `ax`.

    If `max_depth` is None, a large tree gets the most levels that fit `available_size` legibly. If
    `font_size` is None, the text gets the largest size up to `max_font_size` at which they fit.
    """
    tree = labeler.formatter.tree

    def measure_drawing(depth: int | None, size: float) -> Drawing:
        nodes, is_truncated = labeler.select_nodes(depth)
        texts = list(map(labeler.format_node, nodes, is_truncated))
        text_sizes = np.empty((len(nodes), 2))
        artist = ax.text(0, 0, "", fontsize=size, **_LITERAL_TEXT)
        for box, text in enumerate(texts):
            artist.set_text(text)
            text_sizes[box] = get_size_in_points(artist, ax)
        artist.remove()
        layout = compute_layout(tree, nodes, text_sizes + size * MARGINS)
        return Drawing(nodes, is_truncated, texts, text_sizes, layout, size)

    def get_max_scale(drawing: Drawing) -> float:
        """Return the largest factor by which `drawing` could be scaled and still fit."""
        return float((available_size / drawing.layout.extent).min())

    if max_depth is None and tree.node_count > MAX_UNTRUNCATED_NODES:
        max_depth, min_font_size = 1, font_size or MIN_LEGIBLE_FONT_SIZE
        while (
            max_depth < tree.max_depth
            and get_max_scale(measure_drawing(max_depth + 1, min_font_size)) >= 1
        ):
            max_depth += 1
    drawing = measure_drawing(max_depth, font_size or max_font_size)
    # Glyphs snap to pixels, so text does not shrink quite in proportion, and is measured again.
    while font_size is None and get_max_scale(drawing) < 1 and drawing.font_size > 1:
        scale = min(get_max_scale(drawing), 0.97)
        drawing = measure_drawing(max_depth, max(1, drawing.font_size * scale))
    return drawing


def draw_tree(labeler: NodeLabeler, ax: "Axes", drawing: Drawing, box_style: str) -> "list[Text]":
    """Draw the boxes and the edges of `drawing`, centred in `ax`, and return the boxes.

    `box_style` is matplotlib's name for the shape of a frame.
    """
    nodes, is_truncated, texts, text_sizes, (centres, extent), font_size = drawing
    axes_size = get_size_in_points(ax, ax)
    stretch = np.minimum(axes_size / extent, MAX_STRETCH)
    # In axes coordinates, which go from 0 to 1, and upwards.
    positions = 0.5 + (centres - extent / 2) * stretch / axes_size * [1, -1]
    offsets_to_top = (text_sizes / 2 + PADDING * font_size) / axes_size * [0, 1]
    text_style = {"transform": ax.transAxes, "fontsize": font_size, "va": "center", **_LITERAL_TEXT}
    line_width = min(1, font_size / 10)
    box_by_node = {node: box for box, node in enumerate(nodes)}
    artists = []
    for box, node in enumerate(nodes):
        frame = {
            "boxstyle": f"{box_style},pad={PADDING}",
            "facecolor": labeler.get_colour(node),
            "edgecolor": "0.25",
            "linestyle": "--" if is_truncated[box] else "-",
            "linewidth": line_width,
        }
        x, y = positions[box]
        artists.append(
            ax.text(x, y, texts[box], ha="center", color="black", bbox=frame, **text_style)
        )
        if box == 0:
            continue
        parent = box_by_node[labeler.formatter.tree.parent.item(node)]
        edge = np.array(
            [positions[parent] - offsets_to_top[parent], positions[box] + offsets_to_top[box]]
        )
        ax.plot(*edge.T, color="0.45", linewidth=line_width, transform=ax.transAxes)
        if parent == 0:  # the root's edges are labelled "True" and "False"
            is_left = box == 1
            x, y = edge.mean(axis=0) + np.array([0, 0.7 * font_size / axes_size[1]])
            ax.text(x, y, f" {is_left} ", ha="right" if is_left else "left", **text_style)
    return artists
