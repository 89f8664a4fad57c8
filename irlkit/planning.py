"""Models, planners and temporal-difference methods, for direct use."""

from irlkit.envs.discretise import discretise
from irlkit.envs.env_table import read_table
from irlkit.envs.estimate import estimate_mdp
from irlkit.envs.mdp_sources import read_mdp
from irlkit.models.state_index import TabularIndex
from irlkit.models.tabular_policy import TabularPolicy
from irlkit.solvers.planning import (
    Plan,
    backward_induction,
    occupancy,
    policy_iteration,
    policy_values,
    value_iteration,
)
from irlkit.solvers.td import TemporalDifferenceSolver, linear_td, td0

__all__ = [
    "Plan",
    "TabularIndex",
    "TabularPolicy",
    "TemporalDifferenceSolver",
    "backward_induction",
    "discretise",
    "estimate_mdp",
    "linear_td",
    "occupancy",
    "policy_iteration",
    "policy_values",
    "read_mdp",
    "read_table",
    "td0",
    "value_iteration",
]
