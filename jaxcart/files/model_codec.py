"""Conversion of estimators, with their trees, schemas and parameters, to and from JSON.

Decoding constructs only the classes that are listed here, so loading a file runs no code from it.
"""

import inspect
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np
import sklearn
from numpy.typing import NDArray
from sklearn.base import BaseEstimator

from jaxcart.ensembles.boosting_classifier import GradientBoostingClassifier
from jaxcart.ensembles.boosting_regressor import GradientBoostingRegressor
from jaxcart.ensembles.extra_trees import ExtraTreesClassifier, ExtraTreesRegressor
from jaxcart.ensembles.forest_classifier import RandomForestClassifier
from jaxcart.ensembles.forest_regressor import RandomForestRegressor
from jaxcart.estimators.base import get_device_names
from jaxcart.estimators.classifier import DecisionTreeClassifier
from jaxcart.estimators.regressor import DecisionTreeRegressor
from jaxcart.estimators.trees_cv import DecisionTreeClassifierCV, DecisionTreeRegressorCV
from jaxcart.files.field_checks import check_array, check_field, raise_field_error
from jaxcart.files.model_checks import check_estimator, check_schema
from jaxcart.files.value_codec import Json, SerializationError, ValueDecoder, ValueEncoder
from jaxcart.inputs.schema import Schema
from jaxcart.migration import migrate_estimator_state, migrate_schema_state
from jaxcart.protocols import Model, is_model
from jaxcart.tree.leaf_targets import LeafTargets
from jaxcart.tree.structure import Tree
from jaxcart.tree.surrogates import Surrogates

ESTIMATOR_CLASSES: dict[str, type] = {
    estimator_class.__name__: estimator_class
    for estimator_class in (
        DecisionTreeClassifier,
        DecisionTreeClassifierCV,
        DecisionTreeRegressor,
        DecisionTreeRegressorCV,
        ExtraTreesClassifier,
        ExtraTreesRegressor,
        GradientBoostingClassifier,
        GradientBoostingRegressor,
        RandomForestClassifier,
        RandomForestRegressor,
    )
}
# The classes of `sklearn.model_selection` that a `cv` parameter may hold.
CV_SPLITTER_NAMES = (
    *("KFold", "GroupKFold", "StratifiedKFold", "StratifiedGroupKFold"),
    *("RepeatedKFold", "RepeatedStratifiedKFold", "PredefinedSplit", "TimeSeriesSplit"),
    *("ShuffleSplit", "GroupShuffleSplit", "StratifiedShuffleSplit"),
    *("LeaveOneOut", "LeavePOut", "LeaveOneGroupOut", "LeavePGroupsOut"),
)
_ROUTED_METHODS = ("fit", "score")  # those that have metadata routing requests
_MT19937_STATE_WORDS = 624


def _get_cv_splitter_classes() -> dict[str, type]:
    """Return the splitter classes by name. Their module takes 0.3 s to import, on first use."""
    return {name: getattr(sklearn.model_selection, name) for name in CV_SPLITTER_NAMES}


class ModelEncoder(ValueEncoder):
    """Converts an estimator to a JSON document.

    A parameter that cannot be stored raises TypeError if `strict`, and is otherwise left out.
    Schemas and sampling weights, which an ensemble shares with its members, are stored once and
    referred to by index.
    """

    def __init__(self, strict: bool) -> None:
        super().__init__()
        self._strict = strict
        self._schemas: list[Schema] = []
        self._weights: list[NDArray[np.float64]] = []

    def encode_document(self, model: Model) -> dict[str, Json]:
        """Return the document of a file that holds `model`."""
        encoded_model = self.encode(model)
        schemas = list(map(self._encode_dataclass, self._schemas))
        return {"schemas": schemas, "weights": self.encode(self._weights), "model": encoded_model}

    def encode(self, value: Any) -> Json:
        """Return `value` as JSON. Raises `SerializationError` for an unsupported type."""
        value_type, name = type(value), type(value).__name__
        if value_type is Tree:
            return {"tree": self._encode_dataclass(value)}
        if value_type is Surrogates:
            return {"surrogates": self._encode_dataclass(value)}
        if value_type is LeafTargets:
            return {"leaf_targets": self._encode_dataclass(value)}
        if value_type is Schema:
            if value not in self._schemas:
                self._schemas.append(value)
            return {"schema": self._schemas.index(value)}
        if value_type is ESTIMATOR_CLASSES.get(name):
            return {"estimator": self._encode_estimator(value)}
        if name in CV_SPLITTER_NAMES and value_type is _get_cv_splitter_classes()[name]:
            # A repeated splitter keeps some of its parameters in `cvargs`.
            state = vars(value) | getattr(value, "cvargs", {})
            parameters = {key: state[key] for key in inspect.signature(value_type).parameters}
            return {"splitter": {"class": name, "parameters": self._encode_fields(parameters)}}
        if value_type is np.random.RandomState:
            if value.get_state(legacy=False)["bit_generator"] != "MT19937":
                raise SerializationError("a RandomState that is not a Mersenne Twister")
            return {"random_state": self.encode(list(value.get_state()[1:]))}
        return super().encode(value)

    def _encode_fields(self, values: Mapping[str, object]) -> dict[str, Json]:
        """Return `values` as a JSON object with the same keys."""
        return {name: self.encode(value) for name, value in values.items()}

    def _encode_dataclass(
        self, record: Tree | Surrogates | LeafTargets | Schema
    ) -> dict[str, Json]:
        """Return the fields of `record` as a JSON object."""
        return {field.name: self.encode(getattr(record, field.name)) for field in fields(record)}

    def _encode_attribute(self, name: str, value: Any) -> Json:
        """Return the fitted attribute `name` as JSON. Sampling weights become a reference."""
        if name != "draw_weight_" or value is None:
            return self.encode(value)
        for index, stored in enumerate(self._weights):
            if stored is value or np.array_equal(stored, value):
                return {"weight": index}
        self._weights.append(value)
        return {"weight": len(self._weights) - 1}

    def _encode_estimator(self, model: BaseEstimator) -> dict[str, Json]:
        """Return the class name, parameters, fitted attributes and routing requests of `model`."""
        class_name = type(model).__name__
        content: dict[str, Json] = {"class": class_name, "parameters": {}, "state": {}}
        parameters = model.get_params(deep=False) | {"device": get_device_names(model.device)}
        for name, value in parameters.items():
            try:
                content["parameters"][name] = self.encode(value)
            except SerializationError as error:
                if self._strict:
                    raise TypeError(
                        f"The {name!r} parameter of {class_name} holds {error}, which a file "
                        "cannot restore without running code. Pass strict=False to save the model "
                        "with that parameter at its default, or use pickle."
                    ) from None
        for name in filter(_is_fitted_attribute, vars(model)):
            try:
                content["state"][name] = self._encode_attribute(name, getattr(model, name))
            except SerializationError as error:
                raise TypeError(
                    f"The {name} attribute of {class_name} holds {error}, which a file cannot "
                    "restore without running code. Use pickle for this model."
                ) from None
        if "_metadata_request" in vars(model):
            routing = model.get_metadata_routing()
            content["requests"] = {
                method: getattr(routing, method).requests for method in _ROUTED_METHODS
            }
        check_estimator(model)  # so that what is saved will load
        return content


class ModelDecoder(ValueDecoder):
    """Converts a document of format `version` to a validated estimator of the current format.

    `estimators` lists every estimator that was decoded, including members.
    """

    def __init__(self, buffer: memoryview, version: int) -> None:
        super().__init__(buffer)
        self._version = version
        self._weights: list[object] = []
        self._schemas: list[Schema] = []
        self.estimators: list[Model] = []

    def decode_document(self, document: Json) -> Model:
        """Return the fitted estimator in `document`."""
        check_field("the document", document, isinstance(document, dict), "a JSON object")
        for index, content in enumerate(document["schemas"]):
            self._path = ["schemas", index]
            self._schemas.append(Schema(**migrate_schema_state(self._decode_fields(content))))
            check_schema(self._schemas[index])
        self._path = []
        self._weights = list(self._decode_child("weights", document.get("weights", [])))
        model = self._decode_child("model", document["model"])
        if not (is_model(model) and model.__sklearn_is_fitted__()):
            raise_field_error("model", model, "a fitted estimator")
        return model

    def _decode_tagged(self, tag: str, content: Json) -> Any:
        """Return the value that ``{tag: content}`` encodes."""
        if tag == "tree":
            return Tree(**self._decode_fields(content))
        if tag == "surrogates":
            return Surrogates(**self._decode_fields(content))
        if tag == "leaf_targets":
            return LeafTargets(**self._decode_fields(content))
        if tag == "schema":
            return _resolve_reference("schema", content, self._schemas)
        if tag == "weight":
            return _resolve_reference("weight", content, self._weights)
        if tag == "estimator":
            return self._decode_estimator(content)
        if tag == "splitter":
            return self._construct_instance(_get_cv_splitter_classes(), content)
        if tag == "random_state":
            return _create_random_state(*self.decode(content))
        return super()._decode_tagged(tag, content)

    def _decode_fields(self, content: Mapping[str, Json]) -> dict[str, Any]:
        """Return the JSON object `content` with its values decoded."""
        return {name: self._decode_child(name, item) for name, item in content.items()}

    def _construct_instance(self, classes: Mapping[str, type], content: Json) -> Any:
        """Call the one of `classes` that `content` names, with the parameters in `content`."""
        if (name := content["class"]) not in classes:
            raise_field_error("class", name, f"one of {', '.join(classes)}")
        return classes[name](**self._decode_fields(content["parameters"]))

    def _decode_estimator(self, content: Json) -> Model:
        """Return the estimator that `content` describes, migrated and validated."""
        model = self._construct_instance(ESTIMATOR_CLASSES, content)
        for name, value in self._decode_fields(content["state"]).items():
            # A file may not set a parameter, or override a method or a property, this way.
            is_valid = _is_fitted_attribute(name) and not hasattr(type(model), name)
            check_field("a key of state", name, is_valid, "the name of a fitted attribute")
            setattr(model, name, value)
        migrate_estimator_state(vars(model), self._version)
        if "requests" in content:
            with sklearn.config_context(enable_metadata_routing=True):
                for method in _ROUTED_METHODS:
                    getattr(model, f"set_{method}_request")(**content["requests"][method])
        check_estimator(model)
        self.estimators.append(model)
        return model


def _is_fitted_attribute(name: str) -> bool:
    """Return whether `name` follows scikit-learn's convention for a public fitted attribute."""
    return name.endswith("_") and not name.startswith("_")


def _resolve_reference[T](tag: str, index: Json, values: list[T]) -> T:
    """Return ``values[index]``, for a reference with this `tag`, after checking `index`."""
    is_valid = type(index) is int and 0 <= index < len(values)
    check_field(f"the {tag} index", index, is_valid, f"in [0, {len(values)})")
    return values[index]


def _create_random_state(
    words: NDArray[np.uint32], position: int, has_gaussian: int, cached_gaussian: float
) -> np.random.RandomState:
    """Return the RandomState with the state that `RandomState.get_state` gave as these items."""
    n_words = _MT19937_STATE_WORDS
    check_array("a RandomState's key", words, np.uint32, (n_words,))
    check_field("a RandomState's pos", position, 0 <= position <= n_words, f"in [0, {n_words}]")
    generator = np.random.RandomState(0)
    generator.set_state(("MT19937", words, position, has_gaussian, cached_gaussian))
    return generator
