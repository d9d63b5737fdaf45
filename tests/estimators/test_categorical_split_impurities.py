"""`split_impurities` on categorical and ordered features."""

import numpy as np
import pandas as pd
import pytest

from jaxcart import DecisionTreeClassifier, entropy, split_impurities

# The weather table of Quinlan (1986).
OUTLOOK = [{"s": "sunny", "o": "overcast", "r": "rain"}[key] for key in "ssorrrossrsoor"]
IS_WINDY = [key == "1" for key in "01000110001101"]
PLAY = list("nnyyynynyyyyyn")


def test_categorical_feature_lists_every_split():
    splits, J = split_impurities(pd.DataFrame({"outlook": OUTLOOK, "windy": IS_WINDY}), PLAY)
    assert splits.shape == J.shape == (2, 13)
    assert splits[0, :4].tolist() == [("overcast",), ("rain",), ("overcast", "rain"), None]
    assert J[0, :4] == pytest.approx([5 / 14, 16 / 35, 124 / 315, np.inf])
    assert (splits[1, J[1].argmin()], J[1].min()) == (0.5, pytest.approx(3 / 7))


@pytest.mark.slow
def test_entropy_gain_matches_textbook_value():
    X = pd.DataFrame({"windy": IS_WINDY})
    _, J = split_impurities(X, PLAY, "entropy", categorical_features=["windy"])
    assert entropy([9, 5]) - J.min() == pytest.approx(0.048, abs=5e-4)


def test_ordered_feature_lists_last_left_category():
    order = ["sunny", "overcast", "rain"]
    splits, J = split_impurities(pd.DataFrame({"x": pd.Categorical(OUTLOOK, order, True)}), PLAY)
    assert splits[np.inf > J].tolist() == ["sunny", "overcast"]
    assert J[np.inf > J] == pytest.approx([124 / 315, 16 / 35])


def test_more_splits_than_rows_widen_result_and_missing_is_category():
    splits, J = split_impurities([["a"], ["b"], ["c"], [None]], [0, 1, 1, 0])
    assert J.shape == (1, 7) and splits[0, J.argmin()] == ("b", "c") and J.min() == 0


def test_single_category_has_no_split():
    assert split_impurities([["a"], ["a"]], [0, 1])[1].tolist() == [[np.inf]]


@pytest.mark.slow
def test_many_categories_list_split_of_fit():
    rng = np.random.default_rng(0)
    X, y = rng.choice([*"abcdefghijklmnopqrst", None], (200, 1)), rng.integers(2, size=200)
    weight = rng.integers(4, size=200)
    _, J = split_impurities(X, y, sample_weight=weight)
    tree = DecisionTreeClassifier(max_depth=1).fit(X, y, weight).tree_
    assert J[np.inf > J] == pytest.approx([tree.impurity[0] - tree.impurity_decrease[0]])
