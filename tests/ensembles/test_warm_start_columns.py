"""A warm start on columns whose properties differ from those of the first fit."""

import numpy as np
import pandas as pd
import pytest

from jaxcart import GradientBoostingRegressor

TIMES = pd.date_range("2024-01-01", periods=4, tz="Asia/Tokyo")
Y = [0.0, 0.0, 8.0, 8.0]


def fit_with_warm_start(first, second):
    """Return a model with one iteration on the column `first`, and one on `second`."""
    model = GradientBoostingRegressor(n_estimators=1, learning_rate=1.0, warm_start=True)
    model.fit(pd.DataFrame({"x": first}), Y)
    return model.set_params(n_estimators=2).fit(pd.DataFrame({"x": second}), Y)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [float, object])
@pytest.mark.parametrize("values", [[1.0, 2.0, 3.0, 4.0], list("abcd"), TIMES])
def test_warm_start_learns_from_column_that_was_all_missing(dtype, values):
    model = fit_with_warm_start(np.full(4, None).astype(dtype), values)
    np.testing.assert_allclose(model.predict(pd.DataFrame({"x": values})), Y)
    with pytest.raises(ValueError, match="Column 'x' of X holds duration values"):
        model.predict(pd.DataFrame({"x": TIMES - TIMES[0]}))


def test_warm_start_time_zone_mismatch_raises():
    with pytest.raises(ValueError, match="Column 'x' of X has no time zone"):
        fit_with_warm_start(TIMES, TIMES.tz_localize(None))
