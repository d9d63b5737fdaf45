"""The internals of gradient boosting.

A model has one *score* per row for regression and for two classes, and otherwise one per class.
The scores' values are the *raw predictions*, of shape (n_scores, n_rows). An *iteration*, which the
user documentation calls a round, adds one tree to each score.

`base.BaseBoosting.fit` holds the loop over iterations, and `booster.Booster` the stages of one.
"""
