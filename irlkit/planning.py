"""Models, planners and temporal-difference methods, for direct use."""

from irlkit.envs.env_table import read_table
from irlkit.rl.td import TemporalDifferenceSolver, linear_td, td0
from irlkit.tabular.discretise import discretise
from irlkit.tabular.estimate import estimate_mdp
from irlkit.tabular.index import TabularIndex
from irlkit.tabular.mdp_sources import read_mdp
from irlkit.tabular.planning import (
    Plan,
    backward_induction,
    occupancy,
    policy_iteration,
    policy_values,
    value_iteration,
)
from irlkit.tabular.policy import TabularPolicy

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
