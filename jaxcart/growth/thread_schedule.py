"""The cost model by which `strategy` divides one tree among threads.

There are two ways, which can be combined:

- Feature blocks. Each thread searches some of the features. The threads synchronize at every level,
  and one of them does all the work that is per row and not per feature.
- Subtree tasks. Each thread grows the nodes whose rows end in one range of the leaves. The threads
  never synchronize, but each has its own copy of the sorted keys and repeats the top levels.

The unit of cost is the time for one sorted key in one level: about 7 ns, measured on two cores.
"""

import math
from typing import NamedTuple

HISTOGRAM_KEY_COST = 0.3  # adding one value to a histogram
ROW_COST = 6  # moving one row, and adding it to its node's statistics
CALL_COST = 2**16  # one kernel call; with n > 1 feature blocks, a level takes n + 1 calls
TASK_COST = 2**18  # setting up a subtree task, and sharing the interpreter with its thread
REPEATED_LEVELS = 2  # the work that every subtree task repeats, in levels


class ThreadLayout(NamedTuple):
    """How one tree is divided. It uses `n_subtree_tasks * n_feature_blocks` threads."""

    n_subtree_tasks: int
    n_feature_blocks: int


def choose_thread_layout(
    n_rows: int, search_cost: int, max_depth: int, limits: ThreadLayout, n_threads: int
) -> ThreadLayout:
    """Return the layout of least cost that is within `limits` and uses at most `n_threads`.

    `search_cost` is the cost of searching all features for one of the `n_rows` rows in one level.
    """
    depth = min(max_depth, 1.3 * math.log2(n_rows + 1))  # the mean leaf depth on real data

    def estimate_cost(layout: tuple[int, int]) -> float:
        n_tasks, n_blocks = layout
        n_levels = min(depth, REPEATED_LEVELS + (depth - REPEATED_LEVELS) / n_tasks)
        n_calls = (n_blocks > 1) * (n_blocks + 1) * (depth + 1)
        level_cost = n_levels * n_rows * (ROW_COST + search_cost / n_blocks)
        return level_cost + CALL_COST * n_calls + TASK_COST * n_tasks

    layouts = (
        (n_tasks, n_blocks)
        for n_tasks in range(1, max(1, min(limits.n_subtree_tasks, n_threads)) + 1)
        for n_blocks in range(1, min(limits.n_feature_blocks, n_threads // n_tasks) + 1)
    )
    return ThreadLayout(*min(layouts, key=estimate_cost))
