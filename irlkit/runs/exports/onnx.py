"""A network as ONNX: raw observations in, the likeliest actions out, for batches of any size."""

import logging
import warnings
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import torch
from torch import Tensor, nn

from irlkit.data.spaces import leaves, shape_of
from irlkit.errors import missing_extra
from irlkit.models.neural_policy import PolicyNetwork


class _Flat(nn.Module):
    def __init__(self, network: PolicyNetwork) -> None:
        super().__init__()
        self.network = network
        self._paths = list(leaves(network.observation_space))
        self._forms = [(shape_of(leaf), _zeros(leaf).dtype) for leaf in leaves(network.action_space).values()]

    def forward(self, observations: list[Tensor]) -> list[Tensor]:
        actions = self.network(dict(zip(self._paths, observations, strict=True))).values()
        return [
            each.reshape(-1, *shape).to(dtype)
            for each, (shape, dtype) in zip(actions, self._forms, strict=True)
        ]


def write_onnx(network: PolicyNetwork, path: Path) -> None:
    if not find_spec("onnxscript"):
        raise missing_extra("Writing ONNX", "onnx")
    inputs, batch = leaves(network.observation_space), torch.export.Dim("batch")
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)  # It lists the optional packages that it did without.
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Flat(network).eval(),
                ([_zeros(leaf) for leaf in inputs.values()],),
                input_names=[_name("obs", path) for path in inputs],
                output_names=[_name("action", path) for path in leaves(network.action_space)],
                dynamic_shapes=([{0: batch}] * len(inputs),),
                verbose=False,
            )
    finally:
        log.setLevel(level)
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # Stack traces, with the paths of this machine.
    program.save(path, external_data=False)


def _zeros(leaf: object) -> Tensor:
    return torch.from_numpy(np.zeros((2, *leaf.shape), leaf.dtype))  # type: ignore[attr-defined]


def _name(prefix: str, path: str) -> str:
    return prefix + unquote(path.replace("/", "."))
