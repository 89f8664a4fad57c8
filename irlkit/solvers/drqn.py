"""Deep recurrent Q-learning (Hausknecht and Stone, 2015): DQN with an LSTM, which replays stretches of episodes."""

from pydantic import PositiveFloat, PositiveInt

from irlkit.solvers.dqn import Dqn, DqnOptions


class DrqnOptions(DqnOptions):
    memory_size: PositiveInt = 64
    """The width of the LSTM."""
    batch_size: PositiveInt = 32
    """Stretches in one update."""
    steps_per_update: PositiveFloat = 8.0
    """Environment steps for each gradient update."""


DRQN_DEFAULTS = DrqnOptions().model_dump(include=set(DrqnOptions.__annotations__))
"""Where they differ from DQN's."""


class Drqn(Dqn):
    Options = DrqnOptions
