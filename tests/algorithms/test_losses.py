"""The cloning loss against numbers worked out by hand. The other losses are tested beside their algorithms."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from irlkit.models.network_options import NetworkOptions
from irlkit.models.neural_policy import PolicyNetwork, cloning_loss


def test_the_cloning_loss_is_the_cross_entropy_plus_the_squared_error():
    actions = spaces.Tuple([spaces.Discrete(2), spaces.Box(-np.inf, np.inf, (1,))])
    network = PolicyNetwork.from_options(spaces.Box(-1, 1, (1,)), actions, NetworkOptions(hidden=(2,)))
    # Whatever it sees, it gives the discrete actions odds of 1 to 3, and the continuous one a mean of 0.5.
    network.layers[-1].weight.data.zero_()
    network.layers[-1].bias.data = torch.tensor([1.0, 3.0, np.exp(0.5)], dtype=torch.float32).log()
    targets = {"/0": torch.tensor([[0], [1]]), "/1": torch.tensor([[1.5], [-1.5]])}
    expected = -(np.log(1 / 4) + np.log(3 / 4)) / 2 + (1**2 + 2**2) / 2
    assert cloning_loss(network, torch.zeros(2, 1), targets).item() == pytest.approx(expected)
