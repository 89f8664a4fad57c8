"""The crossing between users' observations and actions and a TabularMDP's indices."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from gymnasium.spaces import Box, Discrete, Space

from irlkit.data.schema import Schema
from irlkit.data.spaces import Leaves, check_values, discrete_space, flatten, unflatten
from irlkit.envs.grid import Grid
from irlkit.envs.mdp import TabularMDP
from irlkit.errors import IrlkitError
from irlkit.models.stored import Arrays


@dataclass(frozen=True, eq=False)
class TabularIndex:
    observation_space: Space
    """Discrete, with the states in order; or a Box, with `grid`."""
    action_space: Discrete
    action_codes: np.ndarray
    """The stored value of each action: (A,), or (S, A) where it differs by state."""
    grid: Grid | None = None

    @classmethod
    def of(cls, mdp: TabularMDP, box: Space | None = None) -> Self:
        """Spaces that cover the whole model, in its own labels. `box` is the space that its grid divides."""
        labels = np.arange(mdp.n_actions) if mdp.actions is None else mdp.actions
        action_space = discrete_space(labels if labels.ndim == 1 else np.unique(labels))
        if mdp.grid is None:
            observation_space: Space = discrete_space(
                np.arange(mdp.n_states) if mdp.states is None else mdp.states
            )
        else:
            observation_space = box or Box(mdp.grid.low, mdp.grid.high, dtype=np.float64)
        return cls(observation_space, action_space, flatten(action_space, labels)[""], mdp.grid)

    def states(self, observations: Leaves) -> np.ndarray:
        check_values(self.observation_space, observations[""], "observations")
        if self.grid is not None:
            return self.grid.cell_of(observations[""])
        assert isinstance(self.observation_space, Discrete)
        return observations[""].astype(np.int64) - self.observation_space.start

    def slots(self, states: np.ndarray, actions: Leaves) -> np.ndarray:
        """Each action's column in the model's tables."""
        check_values(self.action_space, actions[""], "actions")
        if self.action_codes.ndim == 1:
            return actions[""].astype(np.int64) - self.action_space.start
        matches = self.action_codes[states] == actions[""][:, None]
        if (missing := np.flatnonzero(~matches.any(1))).size:
            row = missing[0]
            raise IrlkitError(
                f"The model has no action {unflatten(self.action_space, actions)[row]} in state "
                f"{self.state_label(states[row])}."
            )
        return matches.argmax(1)

    def actions(self, states: np.ndarray, slots: np.ndarray) -> Leaves:
        codes = self.action_codes
        return {"": codes[slots] if codes.ndim == 1 else codes[states, slots]}

    def state_label(self, state: int) -> object:
        space = self.observation_space
        return unflatten(space, {"": state + space.start}) if isinstance(space, Discrete) else f"cell {state}"

    def describe(self) -> Arrays:
        arrays = {"action_codes": self.action_codes}
        if self.grid is not None:
            arrays |= {"low": self.grid.low, "high": self.grid.high, "bins": np.array(self.grid.bins)}
        return arrays

    @classmethod
    def restore(cls, schema: Schema, arrays: Arrays) -> Self:
        grid = (
            Grid(arrays["low"], arrays["high"], tuple(arrays["bins"].tolist())) if "bins" in arrays else None
        )
        assert isinstance(schema.action_space, Discrete)
        return cls(schema.observation_space, schema.action_space, arrays["action_codes"], grid)
