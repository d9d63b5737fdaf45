"""Seeded hypothesis searches. They use no database and no deadline, so they are reproducible."""

from collections.abc import Callable

from jaxcart.testing.strategies import st  # its import error says how to install hypothesis

# isort: split
import hypothesis


def find_minimal_failure[T, F](
    examples: st.SearchStrategy[T], find_failure: Callable[[T], F | None], max_examples: int
) -> F | None:
    """Return the result of `find_failure` on a shrunk example on which that is truthy.

    Returns None if there is no failure among `max_examples` draws from `examples`.
    """
    settings = hypothesis.settings(
        max_examples=max_examples,
        derandomize=True,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    try:
        minimal = hypothesis.find(examples, lambda x: bool(find_failure(x)), settings=settings)
    except hypothesis.errors.NoSuchExample:
        return None
    return find_failure(minimal)


def draw_examples[T](examples: st.SearchStrategy[T], count: int) -> list[T]:
    """Return `count` draws from `examples`."""
    drawn: list[T] = []
    find_minimal_failure(examples, lambda example: drawn.append(example), count)
    return drawn
