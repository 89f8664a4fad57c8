"""EPIC and STARC in a tabular model, with every available action of every living state counting alike."""

from typing import Any

import numpy as np

from irlkit.errors import IrlkitError
from irlkit.evaluation.candidates import as_reward
from irlkit.evaluation.distances.geometry import Canonical, Metric, deshaped, distance_between
from irlkit.models.reward import Reward
from irlkit.runs.run import Run
from irlkit.tabular.fitted_model import FittedModel
from irlkit.tabular.planning import action_rewards
from irlkit.tabular.resolvent import Resolvent
from irlkit.tabular.reward import Edges, done_for, own_table, seen_by

_NEXT_STATES = 32


class Exact:
    def __init__(self, model: FittedModel, discount: float, states: np.ndarray | None = None) -> None:
        """`states` weights them, where they are not to count alike."""
        self._model, self._mdp, self._discount = model, model.mdp, discount
        self._edges = edges = Edges.of(model.mdp)
        if not len(edges.state):
            raise IrlkitError("Every state of the model is terminal, so rewards have nothing to differ on.")
        living = ~model.mdp.is_terminal * (1 if states is None else states)
        pairs = living[:, None] * model.mdp.uniform_policy
        self._weights = {"starc": pairs.ravel(), "epic": pairs[edges.state, edges.action] * edges.probability}
        self._resolvent = Resolvent(model.mdp, model.mdp.uniform_policy, discount)

    def canonical(self, source: Any, metric: Metric) -> Canonical:
        (paid, means), edges = self._tabulated(source), self._edges
        if metric == "epic":
            before, after = means[edges.state], means[edges.next_state]
            return deshaped(paid, before, after, edges.ends, self._weights[metric], self._discount)
        # The advantage of the uniform policy.
        rewards = edges.expected(paid)
        values = self._resolvent.values((self._mdp.uniform_policy * rewards).sum(1))
        advantages = rewards + self._discount * self._mdp.expected_next(values) - values[:, None]
        return Canonical(advantages.ravel(), float(max(np.abs(paid).max(), np.abs(values).max())))

    def distance(self, one: Canonical, other: Canonical, metric: Metric) -> float:
        return distance_between(one, other, self._weights[metric])

    def interval(self, one: Canonical, other: Canonical, metric: Metric) -> tuple[float, float]:
        return (self.distance(one, other, metric),) * 2

    def _tabulated(self, source: Any) -> tuple[np.ndarray, np.ndarray]:
        """What each edge pays, a terminal state's reward included; and M(s) = E R(s, A, S′)."""
        mdp, index, edges = self._mdp, self._model.index, self._edges
        if isinstance(source, Run) or callable(source):
            reward = as_reward(source, index.observation_space, index.action_space, self._model)
            if (source := own_table(reward, mdp)) is None:
                return edges.paid(reward, index, self._discount), self._means(reward)
        array = np.asarray(source, float)
        if array.shape == (mdp.n_states, mdp.n_actions, mdp.n_states):
            if not np.isfinite(array).all():
                raise IrlkitError("The reward holds a value that is not a finite number.")
            paid, table = array[edges.state, edges.action, edges.next_state], array.mean(2)
            endings = np.einsum("sas->s", array) / mdp.n_actions
        else:
            table = np.where(mdp.available, action_rewards(mdp, array), 0)
            paid, endings = table[edges.state, edges.action], table[:, 0]
        return paid + self._discount * edges.ends * endings[edges.next_state], (
            mdp.uniform_policy * table
        ).sum(1)

    def _means(self, reward: Reward) -> np.ndarray:
        """Shaping cancels exactly whichever next states are taken, so a few will do."""
        mdp, index = self._mdp, self._model.index
        state, action = np.nonzero(mdp.available & ~mdp.is_terminal[:, None])
        seen, done = seen_by(reward, index, state), done_for(reward, index, state, action)
        targets = np.unique(
            np.linspace(0, index.n_states - 1, _NEXT_STATES if "s'" in reward.reads else 1).astype(int)
        )
        paid = [
            reward.evaluate(seen, done, seen_by(reward, index, np.full(len(state), each))) for each in targets
        ]
        return np.bincount(state, mdp.uniform_policy[state, action] * np.mean(paid, 0), mdp.n_states)
