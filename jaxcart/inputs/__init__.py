"""Checking and encoding the features, targets and weights that callers pass.

`matrix` opens any `X`. `arrays` and `frames` read its columns into one `Column` type. At fit,
`features` derives a `Schema` from those, which then encodes every later `X` in the same way.
"""

import os
import warnings

_PACKAGE_PREFIX = os.path.dirname(os.path.dirname(__file__)) + os.sep


def warn_caller(message: str) -> None:
    """Issue a `UserWarning` with `message`, attributed to the nearest caller outside jaxcart."""
    warnings.warn(message, UserWarning, stacklevel=2, skip_file_prefixes=(_PACKAGE_PREFIX,))
