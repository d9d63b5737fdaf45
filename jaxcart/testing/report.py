"""The results of an audit: the counts of passed checks, and the violations in one tree."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

MAX_VIOLATIONS_SHOWN = 5


@dataclass(repr=False)
class Report:
    """The record of a successful audit. Print it for a summary.

    Attributes
    ----------
    n_trees : int
        The number of trees that were audited.
    checked : Counter
        The number of times that each invariant was checked, by the invariant's name.
    unchecked : set of str
        Each property that the parameters imply and the audit could not check, with the reason.

    Examples
    --------
    >>> from collections import Counter
    >>> from jaxcart.testing import Report
    >>> print(Report(1, Counter({"value": 3, "best split": 1})))
    Audited 1 tree. Checks passed:
      best split: 1
      value: 3
    """

    n_trees: int = 0
    checked: Counter[str] = field(default_factory=Counter)
    unchecked: set[str] = field(default_factory=set)

    def __repr__(self) -> str:
        lines = [f"Audited {self.n_trees:,} tree{'s' * (self.n_trees != 1)}. Checks passed:"]
        lines += [f"  {name}: {count:,}" for name, count in sorted(self.checked.items())]
        if self.unchecked:
            lines += ["Not checked:", *(f"  {note}" for note in sorted(self.unchecked))]
        return "\n".join(lines)


class Violation(NamedTuple):
    """A failed check. `node_index` is None if it concerns the whole tree or model."""

    node_index: int | None
    invariant: str
    message: str


@dataclass
class CheckLog:
    """The violations in one tree. Every check, passed or failed, is counted in `report`."""

    report: Report
    violations: list[Violation] = field(default_factory=list)

    def record_check(
        self,
        node_index: int | None,
        invariant: str,
        is_satisfied: object,
        format_message: Callable[[], str],
    ) -> None:
        """Count a check of `invariant`. Unless `is_satisfied`, record `format_message()`."""
        self.report.checked[invariant] += 1
        if not is_satisfied:
            self.violations.append(Violation(node_index, invariant, format_message()))

    def record_unchecked(self, note: str) -> None:
        """Add `note`, which names a property that cannot be checked, to the report."""
        self.report.unchecked.add(note)

    def raise_violations(self, tree_name: str, hint: str) -> None:
        """Raise AssertionError if there are violations in `tree_name`, and append `hint`."""
        if self.violations:
            raise AssertionError(f"{self.format_violations(tree_name)}\n{hint}".strip())

    def format_violations(self, tree_name: str = "", default_location: str = "model") -> str:
        """Return a line for each of the first violations, which starts with its location.

        That is `tree_name` and the node, or `default_location` if there is neither.
        """
        lines = []
        for node_index, invariant, message in self.violations[:MAX_VIOLATIONS_SHOWN]:
            node_name = "" if node_index is None else f"node {node_index}"
            location = ", ".join(filter(None, [tree_name, node_name])) or default_location
            lines.append(f"{location}: {invariant}: {message}")
        if len(self.violations) > MAX_VIOLATIONS_SHOWN:
            lines.append(f"and {len(self.violations) - MAX_VIOLATIONS_SHOWN} more")
        return "\n".join(lines)
