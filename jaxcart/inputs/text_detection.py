"""Detecting text columns that hold unparsed numbers or dates, and not categories."""

import re
from collections.abc import Sequence

from jaxcart.inputs.columns import Category

# Up to this many values, such as ratings, months or days of the month, are plausible categories.
MAX_UNCHECKED_CATEGORIES = 32
# A column is rejected if at least this fraction of its distinct values match one pattern.
MIN_MATCHING_FRACTION = 0.9

_NUMBER = r"[-+−(]?[$€£¥₩₹]?\s?[-+−]?[.,]?\d+([.,'_\s]\d+)*\.?(e[-+]?\d+)?\s?[%$€£)]?"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d\d?(st|nd|rd|th)?"
_DATES = (
    r"\d{4}[-/.]\d\d?([-/.]\d\d?)?|\d{8}",
    r"(\d\d?[-/.]){1,2}\d{4}|(\d\d?[-/.]){2}\d\d",
    r"\d{4}[-\s]?[qw]\d\d?",
    rf"([a-z]+,?\s)?({_DAY}[-\s]?)?{_MONTH}[-\s]?({_DAY},?\s)?(\d\d){{1,2}}",
)
_ZONE = r"\s?(z|utc|gmt|[a-z]{2,3}t)?\s?([-+]\d\d:?(\d\d)?)?"
_CLOCK = rf"\d{{1,3}}:\d\d(:\d\d([.,]\d+)?)?(\s?[ap]m)?{_ZONE}"
_TIMES = (
    rf"({'|'.join(_DATES)})((,?[\st:]{_CLOCK})|t\d{{6}}{_ZONE})?",
    rf"[a-z]+\s{_MONTH}\s+{_DAY}\s{_CLOCK}\s\d{{4}}",  # as C's ctime writes
    rf"(-?\d+\sdays?,?\s\+?)?{_CLOCK}",  # a time of day, or a duration
    r"p(\d+d)?t(\d+(\.\d+)?[hms])+",  # a duration in ISO 8601
)
_PATTERNS = {"numbers": _NUMBER, "dates or times": "|".join(_TIMES)}


def reject_unparsed_text(label: str, categories: Sequence[Category]) -> None:
    """Raise ValueError if the `categories` of the column `label` look like numbers or times.

    As categories, such values would lose their order, and each unseen one would be missing.
    """
    if len(categories) <= MAX_UNCHECKED_CATEGORIES:
        return
    for description, pattern in _PATTERNS.items():
        matches = re.compile(pattern, re.IGNORECASE).fullmatch
        mismatches = [category for category in categories if not matches(str(category).strip())]
        if len(mismatches) <= (1 - MIN_MATCHING_FRACTION) * len(categories):
            exceptions = (
                f", except for {', '.join(map(repr, mismatches[:3]))}" if mismatches else ""
            )
            raise ValueError(
                f"{label} holds {len(categories):,} distinct values as text that look like "
                f"{description}{exceptions}{' and more' * (len(mismatches) > 3)}. Convert it, as "
                "with pandas.to_numeric or to_datetime. If they are categories, give it a "
                "categorical dtype or list it in categorical_features."
            )
