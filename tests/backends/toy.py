"""A back end as a third party would write it, from the public protocol alone."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np

from lanewise.backends import Backend, Support

FUNCTIONS = {"negative": np.negative, "add": np.add}


class ListTensor:
    def __init__(self, type):
        self.type, self.items = type, None

    def write(self, data):
        self.items = np.ravel(data).tolist()

    def read(self):
        return np.array(self.items, self.type.dtype).reshape(self.type.shape)


@dataclass
class ToyBackend(Backend):
    name = "toy"
    executed: list = field(default_factory=list)

    def supports(self, node):
        return Support("" if node.op in FUNCTIONS else "it only adds and negates")

    def create_tensor(self, type):
        return ListTensor(type)

    def create_workload(self, nodes, inputs, outputs):
        def execute():
            known = {value: tensor.read() for value, tensor in inputs.items()}
            for node in nodes:
                known[node.outputs[0]] = FUNCTIONS[node.op](*(known.get(value, value.data) for value in node.inputs))
            for value, tensor in outputs.items():
                tensor.write(known[value])
            self.executed.append([node.op for node in nodes])

        return SimpleNamespace(execute=execute)
