"""SQL follows surrogate splits on numeric, categorical and ordered columns."""

from numpy.testing import assert_allclose

from jaxcart import DecisionTreeRegressor, export_sql
from tests.export.databases import evaluate_sql
from tests.export.models import make_correlated_dataset


def test_sql_follows_surrogates(dialect, connection):
    model = DecisionTreeRegressor(max_surrogates=3).fit(*make_correlated_dataset(0))
    rows, _ = make_correlated_dataset(1, missing_fraction=0.4)
    actual = evaluate_sql(dialect, connection, export_sql(model, dialect), rows)
    assert_allclose(actual, model.predict(rows))
