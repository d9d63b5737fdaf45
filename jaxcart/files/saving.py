"""`save` and `load`: a fitted estimator in a file that holds only data."""

import os
import warnings
from pathlib import Path
from typing import Any

from jaxcart.files.container import FormatError, read_container, write_container
from jaxcart.files.model_codec import ESTIMATOR_CLASSES, ModelDecoder, ModelEncoder
from jaxcart.protocols import Model, check_fitted
from jaxcart.runtime.devices import DeviceSpec, resolve_devices
from jaxcart.validation import create_model_type_error

# The exceptions that decoding raises when the document does not have the expected structure.
_MALFORMED_DOCUMENT_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)


def save(model: Model, path: str | os.PathLike[str], *, strict: bool = True) -> None:
    """Write a fitted estimator to a file that holds only data, and no code.

    Parameters
    ----------
    model : fitted jaxcart estimator
        One of jaxcart's own classes. Use pickle for a pipeline or a subclass.
    path : str or path
        The file is replaced atomically: it holds either its old content or all of the new.
    strict : bool
        Whether a parameter that is code, such as a ``Criterion`` or a callable scorer, raises
        ``TypeError``. Otherwise it is left out and loads as its default, which changes no
        prediction.

    Examples
    --------
    >>> from jaxcart import DecisionTreeRegressor, save
    >>> save(DecisionTreeRegressor().fit([[0], [1]], [2, 6]), "model.jaxcart")
    """
    if type(model) not in ESTIMATOR_CLASSES.values():
        error = create_model_type_error(model, "one of jaxcart's own estimators, then a path")
        raise TypeError(f"{error} To save a pipeline, a subclass or any other model, use pickle.")
    check_fitted(model)
    encoder = ModelEncoder(strict)
    write_container(Path(path), encoder.encode_document(model), encoder.buffers)


def load(path: str | os.PathLike[str], *, device: DeviceSpec = None) -> Any:
    """Return the estimator that :func:`save` wrote to a file. No code from the file is run.

    Parameters
    ----------
    path : str or path
        A damaged file, or one of another type, raises ``ValueError``.
    device : str, jax.Device, a sequence of them, or None
        Replaces the saved parameter of that name. None keeps the saved one or, with a warning,
        resets it to None if this machine lacks it.

    Examples
    --------
    >>> from jaxcart import DecisionTreeRegressor, load, save
    >>> save(DecisionTreeRegressor().fit([[0], [1]], [2, 6]), "model.jaxcart")
    >>> load("model.jaxcart").predict([[1]])
    array([6.])
    """
    file = Path(path)
    if device is not None:
        resolve_devices(device)
    decoder = None
    try:
        version, document, buffer = read_container(file)
        decoder = ModelDecoder(buffer, version)
        model = decoder.decode_document(document)
    except FormatError as error:
        raise ValueError(f"{file} {error}.") from None
    except _MALFORMED_DOCUMENT_ERRORS as error:
        location = f" at {decoder.location:.200}" if decoder and decoder.location else ""
        problem = f"the key {error} is missing" if isinstance(error, KeyError) else str(error)
        raise ValueError(f"{file} is inconsistent{location}: {problem.rstrip('.')}.") from error

    unavailable_devices = set()
    for estimator in decoder.estimators:
        if device is not None:
            estimator.device = device
        elif estimator.device is not None and not _is_available(estimator.device):
            unavailable_devices.add(repr(estimator.device))
            estimator.device = None
    if unavailable_devices:
        warnings.warn(
            f"{file} was saved with device={' and '.join(sorted(unavailable_devices))}, which is "
            "not available here, so it is loaded with device=None. Pass a device to load to choose "
            "another.",
            UserWarning,
            stacklevel=2,
        )
    return model


def _is_available(device: DeviceSpec) -> bool:
    """Return whether every device that `device` names exists on this machine."""
    try:
        resolve_devices(device)
    except (ValueError, TypeError):
        return False
    return True
