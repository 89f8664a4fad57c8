# TEMPORARY
from irlkit.algorithms.tabular_problem import ModelOptions, as_mdp  # noqa: F401
from irlkit.algorithms.tabular_problem import with_labels as labelled  # noqa: F401
