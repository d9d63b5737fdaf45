"""Verify a fitted model, any implementation of CART, a criterion or your own code by properties.

`audit` and `audit_tree` have no further dependency. `check_tree_builder`, `check_criterion` and the
module `strategies` need hypothesis: ``pip install hypothesis``.
"""

from importlib import import_module
from types import ModuleType

from jaxcart.testing.auditing import audit
from jaxcart.testing.builder_check import check_tree_builder
from jaxcart.testing.criterion_check import check_criterion
from jaxcart.testing.report import Report
from jaxcart.testing.tree_audit import audit_tree

__all__ = ["Report", "audit", "audit_tree", "check_criterion", "check_tree_builder"]


def __getattr__(name: str) -> ModuleType:
    """Import `strategies` on first use, since it needs hypothesis."""
    if name == "strategies":
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
