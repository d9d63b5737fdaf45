"""The comparison of an ensemble's members with the ensemble's parameters.

Each member is audited against the parameters that it records, so it suffices that those are the
ensemble's. With `warm_start=True`, an earlier fit may have grown a member with other parameters,
and the model does not record which fit grew which member. A difference is then not a violation:
it goes in `Report.unchecked`.
"""

from dataclasses import dataclass, field, fields

from jaxcart.inputs.dataset import Dataset
from jaxcart.protocols import TreeModel
from jaxcart.testing.audit_case import CheckResult, ModelChecks
from jaxcart.testing.readers.parameters import Parameters, read_hyperparameters

_WARM_START_HINT = (
    "The ensemble's current parameters are taken as those of its last fit. If warm starts grew its "
    "members with other parameters, audit it with warm_start=True."
)


@dataclass
class EnsembleChecks:
    """The results of the checks of an ensemble that has these `parameters`."""

    parameters: Parameters
    results: list[CheckResult] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)

    def compare_with_fit(self, result: CheckResult, subject: str) -> None:
        """Record `result`, a check of `subject`, which a warm start may have changed."""
        if result.is_satisfied or not self.parameters["warm_start"]:
            self.results.append(result)
        else:
            self.unchecked.append(f"{subject}: an earlier fit may have differed (warm_start=True)")

    def compare_parameter(
        self, name: str, is_equal: bool, member_name: str, actual: object
    ) -> None:
        """Record whether the `actual` value of a member `is_equal` to the parameter `name`."""
        expected = self.parameters[name]
        message = f"{member_name} has {name}={actual!r}, but the ensemble has {name}={expected!r}"
        self.compare_with_fit(CheckResult("parameters", is_equal, message), name)

    def compare_tree_parameters(self, member: TreeModel, member_name: str, data: Dataset) -> bool:
        """Compare the rules by which `member` grew on `data` with the ensemble's.

        Equivalent values, such as max_features="sqrt" and its count, are equal. Returns whether
        all are.
        """
        member_parameters = member.get_params(deep=False)
        actual, expected = (
            _resolve_tree_parameters(parameters, data)
            for parameters in (member_parameters, self.parameters)
        )
        for name in expected:
            is_equal = actual[name] == expected[name]
            self.compare_parameter(name, is_equal, member_name, member_parameters.get(name))
        return actual == expected

    def to_model_checks(self) -> ModelChecks:
        """Return the results so far."""
        hint = "" if self.parameters["warm_start"] else _WARM_START_HINT
        return ModelChecks(self.results, self.unchecked, hint)


def _resolve_tree_parameters(parameters: Parameters, data: Dataset) -> dict[str, object]:
    """Return the value that each of a tree's `parameters` has on `data`, by parameter name."""
    params = read_hyperparameters(parameters, data.schema, data.n_nonzero_weight_rows)
    resolved = {entry.name: getattr(params, entry.name) for entry in fields(params)}
    resolved |= {"splitter": params.random_splitter, "ccp_alpha": parameters["ccp_alpha"]}
    return {name: value for name, value in resolved.items() if name in parameters}
