"""Completing numpydoc docstrings, so that a shared parameter or attribute is described once."""

import inspect
import re
from collections.abc import Callable, Iterable
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

_HEADING = re.compile(r"^(\w+)\n-{3,}$", re.MULTILINE)
_ENTRY = re.compile(r"^(\w+(?:, \w+)*)(.*(?:\n .*)*)", re.MULTILINE)


class DocstringEntry(NamedTuple):
    """One entry of a numpydoc section: `names : type`, and the indented lines below it."""

    names: tuple[str, ...]
    description: str  # all the text after the names


def inherit_docstring[T](*sources: object) -> Callable[[T], T]:
    """Return a decorator that adds the undocumented parameters of its target to its docstring.

    Each is copied from the first of `sources` that describes it. A source is a docstring, or an
    object that has one. For a class, the docstrings of its base classes take precedence over
    `sources`, their attributes and its properties are listed too, and its public methods are
    completed in the same way.
    """

    def complete_target(target: Any) -> Any:
        if target.__doc__ is None:  # under python -OO
            return target
        texts = [source if isinstance(source, str) else source.__doc__ or "" for source in sources]
        if isinstance(target, type):
            _complete_class(target, texts)
        else:
            _complete_docstring(target, target, texts, {})
        return target

    return complete_target


def get_section_entries(docstring: str, section: str) -> dict[str, DocstringEntry]:
    """Return the entry for each name in the section of `docstring` that is titled `section`."""
    return _parse_entries(_parse_sections(docstring).get(section, ""))


def _complete_class(cls: type, texts: list[str]) -> None:
    """Complete the docstrings of `cls` and of its public methods from the docstrings `texts`."""
    jaxcart_bases = [base for base in cls.__mro__ if base.__module__.startswith("jaxcart.")]
    inherited = [base.__doc__ for base in jaxcart_bases if base.__doc__]
    members = {
        name: member for base in reversed(jaxcart_bases) for name, member in vars(base).items()
    }
    attributes = _merge_entries(inherited, "Attributes")
    for name, member in members.items():
        if name.startswith("_") or not member.__doc__:
            continue
        if isinstance(member, property):
            attributes.setdefault(name, DocstringEntry((name,), f"\n    {member.__doc__}"))
        elif isinstance(member, FunctionType) and member.__module__.startswith("jaxcart."):
            _complete_docstring(member, member, texts, {})
    _complete_docstring(cls, members["__init__"], [*inherited, *texts], attributes)


def _complete_docstring(
    target: Any,
    function: Callable[..., object],
    texts: list[str],
    attributes: dict[str, DocstringEntry],
) -> None:
    """Rewrite the docstring of `target` to list the parameters of `function` and `attributes`.

    A parameter's entry comes from that docstring itself, or else from the docstrings `texts`.
    """
    entry_by_name = _merge_entries([target.__doc__, *texts], "Parameters")
    names = inspect.signature(function).parameters
    sections = _parse_sections(target.__doc__)
    completed = {
        "Parameters": _format_entries(
            {name: entry_by_name[name] for name in names if name in entry_by_name}
        ),
        "Attributes": _format_entries(attributes),
    }
    completed |= {title: text for title, text in sections.items() if title not in completed}
    summary = completed.pop("")
    parts = [f"{title}\n{'-' * len(title)}\n{text}" for title, text in completed.items() if text]
    target.__doc__ = "\n\n".join([summary, *parts])


def _merge_entries(texts: Iterable[str], section: str) -> dict[str, DocstringEntry]:
    """Return the entries of `section` in the docstrings `texts`. The first for a name is used."""
    merged: dict[str, DocstringEntry] = {}
    for text in texts:
        merged |= {
            name: entry
            for name, entry in get_section_entries(text, section).items()
            if name not in merged
        }
    return merged


def _format_entries(entry_by_name: dict[str, DocstringEntry]) -> str:
    """Return the text of a section with the entries in `entry_by_name`.

    An entry of several names appears once, under those of its names that map to it.
    """
    return "\n".join(
        ", ".join(name for name in entry.names if entry_by_name.get(name) == entry)
        + entry.description
        for entry in dict.fromkeys(entry_by_name.values())
    )


@cache
def _parse_sections(docstring: str) -> dict[str, str]:
    """Return the text under each heading of `docstring`. The summary has the heading ""."""
    parts = ["", *_HEADING.split(inspect.cleandoc(docstring))]
    return dict(zip(parts[::2], map(str.strip, parts[1::2])))


@cache
def _parse_entries(text: str) -> dict[str, DocstringEntry]:
    """Return the entry for each name in `text`, the body of one section."""
    entries = [
        DocstringEntry(tuple(names.split(", ")), description)
        for names, description in _ENTRY.findall(text)
    ]
    return {name: entry for entry in entries for name in entry.names}
