"""Pictures. Each function draws on the matplotlib axes `ax`, or on new ones, and returns them."""

from irlkit.plots.behaviour import feature_counts, performance, trajectories
from irlkit.plots.curves import discriminator_curve, learning_curve, scores
from irlkit.plots.maps import policy_map, reward_map, value_map
from irlkit.plots.rewards import distance_matrix, inputs, reward_slice, weights
from irlkit.plots.scenarios import what_if_curve
from irlkit.plots.types import types

__all__ = [
    "discriminator_curve",
    "distance_matrix",
    "feature_counts",
    "inputs",
    "learning_curve",
    "performance",
    "policy_map",
    "reward_map",
    "reward_slice",
    "scores",
    "trajectories",
    "types",
    "value_map",
    "weights",
    "what_if_curve",
]
