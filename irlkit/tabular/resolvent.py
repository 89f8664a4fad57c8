# TEMPORARY
from irlkit.tabular.planning import Resolvent  # noqa: F401
