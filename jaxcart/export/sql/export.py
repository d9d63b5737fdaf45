"""`export_sql` and the validation of its arguments."""

from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec

import numpy as np

from jaxcart.export.ordered_splits import get_export_tree_sum
from jaxcart.inputs.constraints import NONE, allow_integer, allow_options
from jaxcart.inputs.schema import Schema, resolve_feature_names
from jaxcart.outputs import get_classes_per_output, to_list
from jaxcart.protocols import Model

METHODS = ("predict", "predict_proba", "decision_function")
TIME_UNITS = ("s", "ms", "us", "ns")


def export_sql(
    model: Model,
    dialect: str,
    *,
    method: str = "predict",
    label: object = None,
    output: int | None = None,
    feature_names: Iterable[str] | None = None,
    time_unit: str | Mapping[str, str] | None = None,
) -> str:
    """Return a model's prediction as one SQL expression over the columns of a table.

    NULL, NaN, unseen categories and times are handled as in ``predict``. It needs sqlglot:
    ``pip install 'sqlglot>=30.42'``.

    Parameters
    ----------
    model : fitted jaxcart estimator
        A tree, a CV estimator, a forest, or a boosted model without an ``init`` estimator.
    dialect : {"sqlite", "duckdb", "postgres"}
        The database that will run the expression. "postgresql" is the same as "postgres".
    method : {"predict", "predict_proba", "decision_function"}
        The model's method that the expression computes.
    label : a class, or None
        The class whose probability or score to give. None is the second of two classes.
    output : int or None
        Which output to give, if the model has several.
    feature_names : sequence of str or None
        The table's column for each feature. None takes the names seen in fit, or else
        ``feature_0``, ``feature_1`` and so on.
    time_unit : {"s", "ms", "us", "ns"}, a dict of those by column name, or None
        For SQLite: the unit of datetimes and durations that are stored as numbers. A datetime
        counts from 1970. Without a unit such a number fails the query, except that a duration
        stored as ``REAL`` is in seconds.

    Examples
    --------
    >>> import sqlite3
    >>> from jaxcart import DecisionTreeClassifier, export_sql
    >>> model = DecisionTreeClassifier().fit([[12], [40]], ["child", "adult"])
    >>> group = export_sql(model, "sqlite", feature_names=["age"])
    >>> database = sqlite3.connect(":memory:")
    >>> database.execute(f"SELECT {group} FROM (SELECT 35 AS age)").fetchall()
    [('adult',)]
    >>> database.close()
    """
    if find_spec("sqlglot") is None:
        raise ImportError("export_sql needs sqlglot: pip install 'sqlglot>=30.42'.")
    from jaxcart.export.sql.dialects import DIALECTS
    from jaxcart.export.sql.features import FeatureExpressions
    from jaxcart.export.sql.predictions import PredictionBuilder

    tree_sum = get_export_tree_sum(model)
    allow_options(DIALECTS).check("dialect", dialect, "export_sql")
    methods = [name for name in METHODS if hasattr(model, name)]
    allow_options(methods).check("method", method, "export_sql")
    output = _resolve_output(output, tree_sum.n_outputs)
    names = resolve_feature_names(feature_names, model.schema_)
    classes = get_classes_per_output(model)
    labels = to_list(np.asarray(classes[output])) if classes else None
    if method == "predict" and label is not None:
        raise ValueError(f"label={label!r} needs method='predict_proba' or 'decision_function'.")
    database = DIALECTS[dialect]()
    if time_unit is not None and database.has_time_types:
        raise ValueError(
            f"time_unit is only for SQLite; got dialect={dialect!r}. Convert the column to a "
            "timestamp or an interval in the query."
        )
    time_units = _resolve_time_units(time_unit, model.schema_, names)
    features = FeatureExpressions(model.schema_, names, time_units, tree_sum.trees, database)
    builder = PredictionBuilder(tree_sum, output, features, database)
    if labels is None:
        return builder.to_sql(builder.create_value())
    if method == "predict":
        return builder.to_sql(builder.create_label(labels))
    class_index = _resolve_class_index(label, labels)
    if method == "predict_proba":
        return builder.to_sql(builder.create_probability(class_index))
    if len(labels) == 2 and class_index == 0:
        raise ValueError(
            f"label must be {labels[1]!r}, since the decision_function of two classes is the score "
            f"of the second; got {label!r}."
        )
    return builder.to_sql(builder.create_score(class_index))


def _resolve_time_units(
    time_unit: str | Mapping[str, str] | None, schema: Schema, names: Sequence[str]
) -> dict[int, str]:
    """Return the unit that `time_unit` gives to each time feature, by the feature's index."""
    if time_unit is None:
        return {}
    features = [k for k, kind in enumerate(schema.kinds) if kind in ("datetime", "duration")]
    columns = [names[feature] for feature in features]
    for unit in time_unit.values() if isinstance(time_unit, Mapping) else [time_unit]:
        allow_options(TIME_UNITS).check("time_unit", unit, "export_sql")
    if not isinstance(time_unit, Mapping):
        return dict.fromkeys(features, time_unit)
    if unknown := [name for name in time_unit if name not in columns]:
        raise ValueError(f"time_unit must name time columns, which are {columns}; got {unknown}.")
    return {k: time_unit[name] for k, name in zip(features, columns) if name in time_unit}


def _resolve_output(output: int | None, n_outputs: int) -> int:
    """Return the index of the output to export. `output` may be None only if there is one."""
    (NONE | allow_integer(0)).check("output", output, "export_sql")
    if n_outputs > 1 if output is None else output >= n_outputs:
        raise ValueError(f"output must be from 0 to {n_outputs - 1} for this model; got {output}.")
    return output or 0


def _resolve_class_index(label: object, labels: list[object]) -> int:
    """Return the index of `label` in `labels`. None selects the second of two classes."""
    if label is None and len(labels) == 2:
        return 1
    if np.ndim(np.asarray(label, object)) or label not in labels:
        raise ValueError(f"label must be one of the classes {labels}; got {label!r}.")
    return labels.index(label)
