"""Trivial policies, which need no skill. Whatever they achieve is no credit to a learned one."""

import numpy as np
from gymnasium.spaces import Box, Discrete

from irlkit.data.spaces import Leaves, clipped, leaves, row_count, scalar_count
from irlkit.data.transitions import Transitions
from irlkit.models.policy import ConstantPolicy, Policy, usual_action

CONSTANT, ZERO, HOLD_STILL = "constant action", "zero action", "holding still"

_MAX_CONSTANTS, _MAX_COLUMNS, _SAMPLE = 6, 1000, 2000


class HoldStill(ConstantPolicy):
    """For actions that are target positions: asks for the position that is observed. Other actions stay constant."""

    def __init__(self, steps: Transitions) -> None:
        super().__init__(steps, usual_action(steps))
        steps = steps[:: max(1, len(steps) // _SAMPLE)]
        positions, actions = self._positions(steps.obs), steps.clipped_acts
        moves = self._positions(steps.next_obs) - positions
        self._columns = {
            path: np.array(
                [_position_of(each, positions, moves) for each in actions[path].reshape(len(steps), -1).T]
            )
            for path, leaf in leaves(self.action_space).items()
            if isinstance(leaf, Box) and positions.size
        }

    @property
    def applies(self) -> bool:
        return any((columns >= 0).any() for columns in self._columns.values())

    def act(self, obs: Leaves, state: object, starts: np.ndarray, deterministic: bool) -> tuple[Leaves, None]:
        (actions, _), positions = super().act(obs, state, starts, deterministic), self._positions(obs)
        for path, columns in self._columns.items():
            actions[path].reshape(len(positions), -1)[:, columns >= 0] = positions[:, columns[columns >= 0]]
        return clipped(self.action_space, actions), None

    def _positions(self, obs: Leaves) -> np.ndarray:
        vectors = [
            obs[path].reshape(len(obs[path]), -1)
            for path, leaf in leaves(self.observation_space).items()
            if isinstance(leaf, Box) and scalar_count(leaf) <= _MAX_COLUMNS
        ]
        return np.hstack([np.zeros((row_count(obs), 0)), *vectors])


def _position_of(targets: np.ndarray, positions: np.ndarray, moves: np.ndarray) -> int:
    """Return the observed column that an action sets the target of, or −1.

    That column lies near the action and moves towards it. A goal that the action merely copies does not.
    """
    gaps = targets[:, None] - positions
    errors, variance = (gaps**2).mean(0), targets.var(dtype=float)
    follows = (gaps * moves).mean(0) > 0.3 * np.sqrt(errors * (moves**2).mean(0))
    # An action that only ever holds still gives its position nothing to follow.
    is_smooth = ((moves != 0).mean(0) > 0.5) & (moves.var(0) < 0.5 * variance)
    for fits in (
        follows & (errors < 0.5 * variance),
        (is_smooth | ~moves.any()) & (errors < 0.05 * variance),
    ):
        if fits.any():
            return int(np.where(fits, errors, np.inf).argmin())
    return -1


def trivial_policies(steps: Transitions) -> dict[str, Policy]:
    """Build the constant policies and holding still, as far as they apply, from a sample of sensible behaviour."""
    space = steps.demos.action_space
    if isinstance(space, Discrete):
        counts = np.bincount(steps.expert_acts[""] - space.start, minlength=int(space.n))
        commonest = np.argsort(-counts, kind="stable")[:_MAX_CONSTANTS] + space.start
        return {f"{CONSTANT} {each}": ConstantPolicy(steps, {"": np.array([each])}) for each in commonest}
    usual = usual_action(steps)
    policies: dict[str, Policy] = {CONSTANT: ConstantPolicy(steps, usual)}
    zero = {path: np.zeros_like(values) for path, values in usual.items()}
    if all(leaf.contains(zero[path][0].astype(leaf.dtype)) for path, leaf in leaves(space).items()):
        policies[ZERO] = ConstantPolicy(steps, zero)
    if (hold_still := HoldStill(steps)).applies:
        policies[HOLD_STILL] = hold_still
    return policies
