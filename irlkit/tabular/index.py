"""Conversion between users' observations and actions and the indices of a TabularMDP."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from gymnasium.spaces import Box, Discrete, Space, Tuple

from irlkit.data.schema import Schema
from irlkit.data.spaces import Leaves, check_values, discrete_space, flatten, unflatten
from irlkit.envs.mdp import Grid, TabularMDP
from irlkit.errors import IrlkitError
from irlkit.models.stored import Arrays


@dataclass(frozen=True, eq=False)
class TabularIndex:
    observation_space: Space
    """A Discrete space of states, a pair of them (state and destination), or the space that `grid` divides."""
    action_space: Discrete
    action_codes: np.ndarray
    """The stored value of each action: (A,), or (S, A) where it differs by state."""
    grid: Grid | None = None

    @classmethod
    def of(cls, mdp: TabularMDP, divided: Space | None = None) -> Self:
        """Index every state and action of a model by its labels. `divided` is the space that its grid divides."""
        labels = mdp.action_labels
        action_space = discrete_space(labels if labels.ndim == 1 else np.unique(labels))
        if mdp.grid is None:
            space: Space = discrete_space(np.arange(mdp.n_states) if mdp.states is None else mdp.states)
        else:
            space = Box(mdp.grid.low, mdp.grid.high, dtype=np.float64) if divided is None else divided
        return cls(space, action_space, flatten(action_space, labels)[""], mdp.grid)

    @property
    def state_space(self) -> Any:
        return state_space_of(self.observation_space)

    @property
    def n_states(self) -> int:
        """The number of observable states. A model may add a terminal state after them."""
        return self.grid.size if self.grid else int(self.state_space.n)

    def with_destinations(self) -> Self:
        return replace(self, observation_space=Tuple([self.state_space] * 2))

    def states(self, observations: Leaves) -> np.ndarray:
        values = observations["" if "" in observations else "/0"]
        check_values(self.state_space, values, "observations")
        return self.grid.cell_of(values) if self.grid else values.astype(np.int64) - self.state_space.start

    def observations(self, states: np.ndarray) -> Leaves:
        """Return the observation of each state. That of a grid cell is its centre."""
        space = self.state_space
        return {"": self.grid.centres[states].astype(space.dtype) if self.grid else states + space.start}

    def action_indices(self, states: np.ndarray, actions: Leaves) -> np.ndarray:
        """Return each action's column in the model's (S, A) tables."""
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

    def actions(self, states: np.ndarray, indices: np.ndarray) -> Leaves:
        codes = self.action_codes
        return {"": codes[indices] if codes.ndim == 1 else codes[states, indices]}

    def by_label(self, states: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """Move (N, A) probabilities from the model's columns to the positions of the action space."""
        codes = self.action_codes if self.action_codes.ndim == 1 else self.action_codes[states]
        result = np.zeros((len(states), self.action_space.n))
        np.add.at(result, (np.arange(len(states))[:, None], codes - self.action_space.start), probabilities)
        return result

    def state_label(self, state: int) -> object:
        space = self.state_space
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


def has_destination(space: Space) -> bool:
    return (
        isinstance(space, Tuple)
        and len(space) == 2
        and isinstance(space[0], Discrete)
        and space[0] == space[1]
    )


def state_space_of(space: Any) -> Space:
    return space[0] if has_destination(space) else space
