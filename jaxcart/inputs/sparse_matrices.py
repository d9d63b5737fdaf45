"""Converting the entries of a sparse `X` to floats or codes, and detecting loss of precision."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse

from jaxcart.inputs.floats import MAX_EXACT_INTEGER, to_float64
from jaxcart.runtime.arrays import NumpyArray
from jaxcart.runtime.memory import require_memory

FILLED_ENTRY_BYTES = 48  # for each zero that becomes a stored entry, with the temporary arrays


def convert_entries(X: sparse.csr_array) -> sparse.csr_array:
    """Return the real, canonical `X` in the float dtype that its dense copy would be read as."""
    if X.dtype in (np.float32, np.float64):
        return X
    values = X.data.astype(np.float32) if X.dtype.itemsize <= 2 else to_float64(X.data)
    return sparse.csr_array((values, X.indices, X.indptr), X.shape)


def encode_sparse_columns(
    X: sparse.csr_array,
    features: Sequence[int],
    encode_values: Callable[[int, NumpyArray], NumpyArray | float],
) -> sparse.csr_array:
    """Return the real, canonical `X` in float64, with each of `features` encoded.

    `encode_values(feature, values)` maps a column's values one by one. It gets the stored entries,
    and then one zero if some row has none. If it does not map that zero to 0, all rows get entries.
    """
    n_rows, encoded, fills = X.shape[0], np.array(to_float64(X.data)), []
    columns = sparse.csr_array((np.arange(X.nnz), X.indices, X.indptr), X.shape)[
        :, features
    ].tocsc()
    for feature, start, stop in zip(features, columns.indptr, columns.indptr[1:]):
        entries = columns.data[start:stop]
        values = np.concatenate([X.data[entries], np.zeros(int(len(entries) < n_rows), X.dtype)])
        codes = np.broadcast_to(encode_values(feature, values), len(values))
        encoded[entries] = codes[: len(entries)]
        if len(entries) < n_rows and codes[-1] != 0:
            fills.append((feature, codes[-1], columns.indices[start:stop]))
    result = sparse.csr_array((encoded, X.indices, X.indptr), X.shape)
    return result + _fill_columns(X.shape, fills) if fills else result


def _fill_columns(
    shape: tuple[int, ...], fills: list[tuple[int, float, NumpyArray]]
) -> sparse.csr_array:
    """Return a matrix of `shape` that has, for each (feature, code, rows), `code` in other rows."""
    features, codes, excluded_rows = zip(*fills)
    counts = [shape[0] - len(rows) for rows in excluded_rows]
    require_memory(
        FILLED_ENTRY_BYTES * sum(counts),
        f"the codes of {len(fills):,} categorical features of the sparse X whose lowest category "
        "is not 0",
    )
    rows = np.concatenate([np.delete(np.arange(shape[0]), rows) for rows in excluded_rows])
    return sparse.csr_array((np.repeat(codes, counts), (rows, np.repeat(features, counts))), shape)


def find_colliding_column(X: sparse.csr_array, ignored: Sequence[int]) -> int | None:
    """Return the first column of `X` with distinct values that are equal in float64, or None.

    The columns in `ignored` are never returned.
    """
    if X.dtype.kind in "iu" and X.dtype.itemsize == 8:
        is_candidate = np.abs(to_float64(X.data)) >= MAX_EXACT_INTEGER
        values, columns = X.data[is_candidate], X.indices[is_candidate]
    elif X.dtype.itemsize > 8:  # a long double, which may also round to an implicit zero
        n_stored = np.bincount(X.indices, minlength=X.shape[1])
        columns = np.append(X.indices, np.flatnonzero(n_stored < X.shape[0]))
        values = np.pad(X.data, (0, len(columns) - X.nnz))
    else:
        return None
    order = np.lexsort((values, columns))
    values, columns = values[order], columns[order]
    floats = to_float64(values)
    is_collision = (floats[1:] == floats[:-1]) & (values[1:] != values[:-1])
    colliding_columns = columns[1:][is_collision & (columns[1:] == columns[:-1])]
    colliding_columns = np.setdiff1d(colliding_columns, ignored)
    return int(colliding_columns[0]) if len(colliding_columns) else None
