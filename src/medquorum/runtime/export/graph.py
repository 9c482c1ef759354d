"""An ONNX graph, written a node at a time."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

OPSET, IR_VERSION = 20, 9
"""Text can be compared from opset 19, and Gelu is one node from 20. ONNX Runtime reads both since 1.17."""

# A column names its input, and no column that is read from a table has two spaces in a row.
INNER = "mq  "


@dataclass
class Graph:
    inputs: list[ValueInfoProto] = field(default_factory=list)
    nodes: list[NodeProto] = field(default_factory=list)
    constants: list[TensorProto] = field(default_factory=list)

    def input(self, name: str, kind: int, shape: tuple[int, ...] = ()) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, kind, ["rows", *shape]))
        return name

    def __call__(self, operator: str, *operands: str | NDArray[Any], **attributes: Any) -> str:
        """Add a node, and give the name of its output. An array is a constant."""
        names = [each if isinstance(each, str) else self._constant(each) for each in operands]
        output = f"{INNER}{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def _constant(self, values: NDArray[Any]) -> str:
        name = f"{INNER}constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values), name))
        return name
