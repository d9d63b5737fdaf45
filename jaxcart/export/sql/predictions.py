"""A `TreeSum` in SQL: its scores, and the probabilities and labels that follow from them."""

from collections.abc import Sequence

from sqlglot import exp

from jaxcart.export.sql.dialects.base import Dialect, Expression, join_terms, reduce_in_groups
from jaxcart.export.sql.features import FEATURES_ALIAS, FeatureExpressions
from jaxcart.export.sql.trees import create_tree_case
from jaxcart.export.tree_sum import TreeSum, get_log_odds_factor, has_raw_scores
from jaxcart.outputs import get_predicted_classes
from jaxcart.runtime.floats import TOLERANCE
from jaxcart.tree.structure import Tree

MAX_CLASSES = 1600  # PostgreSQL's limit on the columns of a row; SQLite's is 2,000
MAX_EXPONENT = 690.0  # PostgreSQL raises an error where EXP overflows or underflows
MIN_LOG_FLOAT, MAX_LOG_FLOAT = -745.0, 709.78  # the widest range in which it does neither

_SCORES_ALIAS = "s"  # of the record of all the classes' scores
_MAXIMUM_ALIAS = "m"  # of the record that holds the lowest score that ties with the maximum


class PredictionBuilder:
    """Creates the expressions for one output of a model.

    The expressions read the fields of `FeatureExpressions`. `to_sql` binds those fields to the
    table's columns, and returns the SQL text.
    """

    def __init__(
        self, tree_sum: TreeSum, output: int, features: FeatureExpressions, dialect: Dialect
    ) -> None:
        self._tree_sum, self._output = tree_sum, output
        self._features, self._dialect = features, dialect
        self._has_raw_scores = has_raw_scores(tree_sum.link)
        self._n_classes = int(tree_sum.trees[0].n_classes[output])
        if self._has_raw_scores:  # boosting's trees are regressors
            self._n_classes = max(2, tree_sum.n_scores)

    def to_sql(self, expression: Expression) -> str:
        """Return `expression`, from another method of this class, as SQL over the table."""
        if fields := self._features.fields:
            expression = self._dialect.bind_fields(FEATURES_ALIAS, fields, expression)
        return self._dialect.to_sql(expression)

    def create_value(self) -> Expression:
        """Return a regressor's prediction."""
        if self._tree_sum.link != "log":
            return self.create_score()
        return self._dialect.fill_template(
            "EXP(GREATEST(:low, LEAST(:high, :score)))",
            low=self._dialect.create_float(MIN_LOG_FLOAT),
            high=self._dialect.create_float(MAX_LOG_FLOAT),
            score=self.create_score(),
        )

    def create_score(self, class_index: int = 0) -> Expression:
        """Return a regressor's score, or the score of the class `class_index`.

        That is a probability for a tree or a forest, and a raw score for boosting.
        """
        tree_sum, dialect, n_scores = self._tree_sum, self._dialect, self._tree_sum.n_scores
        score_index = class_index % n_scores
        value_index = 0 if self._has_raw_scores else class_index

        def create_term(tree: Tree) -> Expression:
            values = tree.value[:, self._output, value_index].tolist()
            case = create_tree_case(
                tree, self._features, lambda leaf: dialect.create_float(values[leaf])
            )
            return exp.Var(this=dialect.to_sql(case))  # text takes 1% of a syntax tree's memory

        terms = join_terms(exp.Add, list(map(create_term, tree_sum.trees[score_index::n_scores])))
        score: Expression = exp.Cast(this=terms, to=exp.DataType.build("DOUBLE"))
        if tree_sum.divisor != 1:
            divisor = dialect.create_float(float(tree_sum.divisor))
            score = dialect.fill_template(":score / :divisor", score=score, divisor=divisor)
        if tree_sum.rate != 1:
            score = exp.Mul(this=score, expression=dialect.create_float(tree_sum.rate))
        if baseline := tree_sum.baseline.item(score_index):
            score = exp.Add(this=dialect.create_float(baseline), expression=score)
        return exp.Paren(this=score) if isinstance(score, exp.Binary) else score

    def create_probability(self, class_index: int) -> Expression:
        """Return the probability of the class `class_index`.

        For boosting, that is the softmax in the form ``1 / sum(exp(other score - this score))``.
        """
        if not self._has_raw_scores:
            return self.create_score(class_index)
        dialect, scores = self._dialect, self._create_scores()
        odds = [
            dialect.fill_template(
                "EXP(GREATEST(:low, LEAST(:high, :other - :score)))",
                low=dialect.create_float(-MAX_EXPONENT),
                high=dialect.create_float(MAX_EXPONENT),
                other=dialect.get_field(_SCORES_ALIAS, key),
                score=dialect.get_field(_SCORES_ALIAS, str(class_index)),
            )
            for key in scores
        ]
        probability = dialect.fill_template("1 / :odds", odds=join_terms(exp.Add, odds))
        return dialect.bind_fields(_SCORES_ALIAS, scores, probability)

    def create_label(self, labels: Sequence[object]) -> Expression:
        """Return the predicted one of `labels`: the first that ties with the most probable class.

        This is the rule of `find_majority_class`. A single tree may have a loss matrix instead.
        """
        trees, dialect = self._tree_sum.trees, self._dialect
        literals = [_create_label_literal(label, dialect) for label in labels]
        if (len(trees) == 1 and not self._has_raw_scores) or len(labels) == 1:
            class_indices = get_predicted_classes(trees[0])[:, self._output].tolist()
            return create_tree_case(
                trees[0], self._features, lambda leaf: literals[class_indices[leaf]].copy()
            )
        scores = self._create_scores()
        fields = [dialect.get_field(_SCORES_ALIAS, key) for key in scores]
        # A relative tolerance on probabilities is an absolute one on their logarithms.
        min_tied_score = dialect.fill_template(
            ":maximum - :tolerance" if self._has_raw_scores else ":maximum * (1 - :tolerance)",
            maximum=reduce_in_groups(_create_greatest, fields),
            tolerance=dialect.create_float(TOLERANCE),
        )
        whens = [
            exp.If(
                this=exp.GTE(
                    this=dialect.get_field(_SCORES_ALIAS, key),
                    expression=dialect.get_field(_MAXIMUM_ALIAS, "tied"),
                ),
                true=literal,
            )
            for key, literal in zip(scores, literals[:-1])
        ]
        case = exp.Case(ifs=whens, default=literals[-1])
        body = dialect.bind_fields(_MAXIMUM_ALIAS, {"tied": min_tied_score}, case)
        return dialect.bind_fields(_SCORES_ALIAS, scores, body)

    def _create_scores(self) -> dict[str, Expression]:
        """Return each class's probability, keyed by the class index as text.

        For boosting it is the logarithm of the probability, up to a term that all classes share.
        """
        if self._n_classes > MAX_CLASSES:
            raise ValueError(
                f"SQL can compare an ensemble's scores for up to {MAX_CLASSES:,} classes, and this "
                f"model has {self._n_classes:,}."
            )
        if not self._has_raw_scores or self._n_classes > 2:
            return {str(index): self.create_score(index) for index in range(self._n_classes)}
        log_odds = self.create_score()
        if (factor := get_log_odds_factor(self._tree_sum.link)) != 1:
            log_odds = exp.Mul(this=self._dialect.create_float(factor), expression=log_odds)
        return {"0": self._dialect.create_float(0.0), "1": log_odds}


def _create_greatest(terms: Sequence[Expression]) -> Expression:
    """Return the maximum of `terms`."""
    if len(terms) == 1:
        return terms[0]
    return exp.Greatest(this=terms[0], expressions=terms[1:], ignore_nulls=True)


def _create_label_literal(label: object, dialect: Dialect) -> Expression:
    """Return `label` as a literal: a boolean, a number, or else its text."""
    if isinstance(label, bool | int):
        return exp.convert(label)
    if isinstance(label, float):
        return dialect.create_float(label)
    return dialect.create_string(str(label))
