"""A builder for ONNX graphs. The optional `onnx` package is imported only when one is created."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

if TYPE_CHECKING:
    import onnx

# The first operator sets whose trees support float64 and sets of categories.
OPSETS = {"": 21, "ai.onnx.ml": 5}


class GraphBuilder:
    """Appends operators to an ONNX graph, in execution order.

    Each method that adds an operator returns the name of its result. As an input, a string names a
    result, and any other value becomes a constant.
    """

    def __init__(self, proto: "onnx.GraphProto | None" = None, prefix: str = "") -> None:
        """Append to the graph `proto`, or to that of a new model. `prefix` starts every name.

        Protobuf messages are filled in place, since each copy of a large model takes gigabytes.
        """
        try:
            from onnx import GraphProto, helper, numpy_helper
        except ImportError as error:
            raise ImportError("export_onnx needs onnx: pip install onnx.") from error
        self._helper, self.create_tensor, self._prefix = helper, numpy_helper.from_array, prefix
        if proto is None:
            opsets = [helper.make_opsetid(*opset) for opset in OPSETS.items()]
            self._model = helper.make_model_gen_version(
                GraphProto(), opset_imports=opsets, producer_name="jaxcart"
            )
            proto = self._model.graph
        self._proto = proto

    def add_operator(
        self, operator: str, *inputs: ArrayLike, domain: str = "", **attributes: object
    ) -> str:
        """Append `operator` of the operator set `domain`, and return the name of its result.

        Of the `attributes`, an array is stored as a list of integers, and None is left out.
        """
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        result = f"{self._prefix}{operator}_{len(self._proto.node)}"
        node = self._proto.node.add(op_type=operator, domain=domain, input=names, output=[result])
        for name, value in attributes.items():
            if isinstance(value, np.ndarray):
                attribute = node.attribute.add(name=name, type="INTS")
                attribute.ints.extend(value.astype(np.int64).tolist())
            elif value is not None:
                node.attribute.add().CopyFrom(self._helper.make_attribute(name, value))
        return result

    def add_map(self, blocks: str, add_body: Callable[["GraphBuilder", str], str]) -> str:
        """Append a loop over axis 0 of the float64 tensor `blocks`, and return its stacked results.

        `add_body` gets the builder of the loop body and the name of one block, and returns the name
        of that block's result.
        """
        result = self.add_operator("Scan", blocks, num_scan_inputs=1)
        proto = self._proto.node[-1].attribute.add(name="body", type="GRAPH").g
        proto.name, block = result, f"{result}_block"
        output = add_body(GraphBuilder(proto, f"{result}_"), block)
        proto.input.append(self._create_value_info(block, np.float64, None))
        proto.output.append(self._create_value_info(output, np.float64, None))
        return result

    def add_cast(self, value: str, dtype: DTypeLike) -> str:
        """Append a conversion of `value` to `dtype`, and return the name of its result."""
        return self.add_operator(
            "Cast", value, to=self._helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        )

    def add_output(self, name: str, value: str, dtype: DTypeLike, *row_shape: int) -> None:
        """Make `value` the graph output `name`, of `dtype` and shape (rows, *row_shape)."""
        self._proto.node.add(op_type="Identity", input=[value], output=[name])
        self._proto.output.append(self._create_value_info(name, dtype, ["rows", *row_shape]))

    def build_model(self, name: str, n_features: int) -> "onnx.ModelProto":
        """Declare the input `X` with `n_features` columns, and return the model, called `name`."""
        self._proto.name = name
        self._proto.input.append(self._create_value_info("X", np.float64, ["rows", n_features]))
        return self._model

    def _add_constant(self, value: ArrayLike) -> str:
        """Store `value` as an initializer, and return its name."""
        name = f"{self._prefix}constant_{len(self._proto.initializer)}"
        self._proto.initializer.add().CopyFrom(self.create_tensor(np.asarray(value), name))
        return name

    def _create_value_info(
        self, name: str, dtype: DTypeLike, shape: list[str | int] | None
    ) -> "onnx.ValueInfoProto":
        """Return the declaration of the tensor `name`. A `shape` of None is unspecified."""
        element_type = self._helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self._helper.make_tensor_value_info(name, element_type, shape)
