"""Outcomes on the rows of a log, with no model."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.linalg import lu_solve
from scipy.special import logsumexp, softmax

from irlkit.data.spaces import Leaves, row_count, take
from irlkit.errors import IrlkitError, unknown
from irlkit.models.expressions import Expression
from irlkit.models.formulas import Variables, families
from irlkit.models.reward_forms import Form, LinearForm
from irlkit.rows.basis import times
from irlkit.rows.dynamics import Dynamics, LoggedDynamics, entropy
from irlkit.rows.inputs import action_labels
from irlkit.rows.logs import Rows
from irlkit.rows.reward import LinearRowReward, RowReward
from irlkit.scenarios.outcomes import Outcomes, common_labels, jackknife_groups, numeric, with_x

_ALMOST_ONE = 1 - 1e-5


class ChangedReward:
    """The reward at some observations, with columns or features changed."""

    def __init__(self, reward: RowReward, obs: Leaves, changes: Mapping[str, Expression], x: float) -> None:
        self.reward, features = reward, reward.features
        columns, variables = features.columns, features.columns.variables(obs)
        labels = [str(label) for label in variables.levels["action"]]
        members, named = (
            families(columns.names, labels),
            features.names if isinstance(reward, LinearRowReward) else [],
        )
        for name in changes.keys() - {*columns.names, *members, *named}:
            raise unknown(
                "column or feature to change called", name, dict.fromkeys([*columns.names, *members, *named])
            )
        variables = Variables(with_x(variables.values, x) if changes else variables.values, variables.levels)
        changed: dict[str, np.ndarray] = {}
        for name in changes.keys() & {*columns.names, *members}:
            values = variables.evaluate(changes[name])
            if name in members:
                values = np.broadcast_to(values, (row_count(obs), len(labels)))
                changed |= {column: values[:, labels.index(label)] for label, column in members[name].items()}
            elif values.shape[-1:] not in ((), (1,)):
                raise IrlkitError(
                    f"The column {name} is shared by all actions, so it cannot change by action."
                )
            else:
                changed[name] = np.broadcast_to(values, (row_count(obs), 1))[:, 0]
        self._obs = columns.with_values(obs, changed)
        self._inputs = features.inputs_of(self._obs)
        self._added = {}
        """What is added to the (S, A) values of each feature that is changed directly."""
        for name in changes.keys() - {*columns.names, *members}:
            read = {
                each: self._feature(named.index(each))
                for each in {name, *changes[name].names}
                if each in named
            }
            values = replace(variables, values=read | dict(variables.values)).evaluate(changes[name])
            self._added[named.index(name)] = numeric(values, name) - read[name]
        if not all(np.isfinite(each).all() for each in self._added.values()):
            raise IrlkitError("A changed feature is not a finite number in every row.")

    def __call__(self, form: Form) -> np.ndarray:
        if not isinstance(form, LinearForm):
            return self.reward.of_actions(self._obs)
        added = sum(form.weights[k] * values for k, values in self._added.items())
        return times(self._inputs, form(self.reward.features.loadings)) + added

    def means(self, policy: np.ndarray) -> np.ndarray:
        """Return the (S, K) mean of the features over the policy's actions."""
        features = range(len(self.reward.features))
        return np.column_stack(
            [(policy * (self._feature(k) + self._added.get(k, 0))).sum(1) for k in features]
        )

    def _feature(self, k: int) -> np.ndarray:
        return times(self._inputs, self.reward.features.loadings[..., k])


@dataclass(frozen=True, eq=False)
class RowWorld:
    """The logged states under a changed reward.

    It plans once. Values are stationary in the policy, so evaluating that plan gives Q to first order in the weights.
    """

    rows: Rows
    rewards: ChangedReward
    form: Form
    future: tuple[LoggedDynamics, ChangedReward] | None
    """The logs that show what follows a choice, and the reward in them. It is None if no one looks ahead."""

    @cached_property
    def labels(self) -> dict[str, pd.Index]:
        actions = pd.Index(action_labels(self.rows.columns.schema), name="action")
        steps = pd.MultiIndex.from_product([range(len(self.rows.state)), actions], names=["step", "action"])
        long_run = {"long_run": actions} if self.future else {}
        return {"shares": actions, "probabilities": steps} | long_run | common_labels(self.form)

    def __call__(self, form: Form, discount: float, left_out: int | None = None) -> Outcomes:
        """`left_out` is a jackknife group, whose steps the regressions of the dynamics then do without."""
        rows, q_values, outcomes = self.rows, self.rewards(form), {}
        if self.future:
            dynamics, planned = _without(self._plan[0], left_out), self._plan[1]
            dynamics.discount, rewards = discount, self.future[1](form)
            w = dynamics.evaluate(planned, (planned * rewards).sum(1) + entropy(planned))
            q_values = q_values + dynamics.continuation(w)(rows.obs, rows.time)
        q_values = rows.restricted(q_values)
        policy, values = softmax(q_values, 1), logsumexp(q_values[rows.state], 1)
        weights = _weights(rows)
        if self.future:
            next_policy = softmax(dynamics.rows.restricted(rewards + dynamics.ahead(w)), 1)
            outcomes = self._long_run(_without(self._undiscounted, left_out), policy, next_policy)
        elif "means" in self.labels:
            outcomes["means"] = np.average(self.rewards.means(policy)[rows.state], 0, weights)
        counted = _is_first(rows) if self.future else slice(None)
        return outcomes | {
            "shares": np.average(policy[rows.state], 0, weights),
            "probabilities": policy[rows.state].ravel(),
            "welfare": np.array([np.average(values[counted], weights=weights[counted])]),
        }

    @cached_property
    def _plan(self) -> tuple[Dynamics, np.ndarray]:
        assert self.future
        logs, rewards = self.future[0], self.future[1](self.form)
        dynamics, w, converged = logs.solve(rewards)
        if not converged:
            raise IrlkitError(
                "Planning on these logs does not converge, as happens far from the logged behaviour. Try a smaller "
                "change, or fit with a model (--mdp)."
            )
        q_values = logs.rows.restricted(rewards + dynamics.ahead(w))
        values = logsumexp(q_values, 1, keepdims=True)
        return dynamics.grown(values, levels=True), softmax(q_values, 1)

    @cached_property
    def _undiscounted(self) -> Dynamics:
        dynamics, policy = self._plan
        return Dynamics(dynamics.rows, dynamics.grown(policy[:, 1:], levels=True).basis, _ALMOST_ONE)

    def _long_run(self, dynamics: Dynamics, policy: np.ndarray, next_policy: np.ndarray) -> Outcomes:
        """Sum each action's probability and each feature over the future, and divide by the number of steps.

        Episodes start as those of `rows` do, under `policy`. `next_policy` is the policy in the logs of the dynamics.
        """
        assert self.future
        rows, actions = self.rows, policy.shape[1]
        first, per_step = (
            np.hstack([each, rewards.means(each)]) if "means" in self.labels else each
            for each, rewards in ((policy, self.rewards), (next_policy, self.future[1]))
        )
        w = lu_solve(
            dynamics.resolvent(next_policy), dynamics.regress(per_step.__getitem__, per_step.shape[1])
        )
        is_first = _is_first(rows)
        starts, weights = rows.state[is_first], _weights(rows)[is_first]
        obs, time = take(rows.obs, starts), None if rows.time is None else rows.time[starts]
        ahead = [(policy[starts] * dynamics.continuation(each)(obs, time)).sum(1) for each in w.T]
        totals = weights @ (first[starts] + np.column_stack(ahead))
        totals /= totals[:actions].sum()
        if (totals[:actions] < -1e-6).any():  # The regressions have extrapolated too far.
            totals *= np.nan
        return {"long_run": totals[:actions].clip(0, 1), "means": totals[actions:]}


@dataclass(frozen=True, eq=False)
class JackknifedWorld:
    """A world that keeps its plan and its basis, and values them without one group of the logged steps."""

    world: RowWorld
    left_out: int

    @property
    def labels(self) -> dict[str, pd.Index]:
        return self.world.labels

    def __call__(self, form: Form, discount: float) -> Outcomes:
        return self.world(form, discount, self.left_out)


def _without(dynamics: Dynamics, group: int | None) -> Dynamics:
    if group is None:
        return copy.copy(dynamics)
    return dynamics.without(jackknife_groups(dynamics.rows.episode) == group)


def _weights(rows: Rows) -> np.ndarray:
    return np.ones(len(rows.state)) if rows.sampling_weight is None else rows.sampling_weight


def _is_first(rows: Rows) -> np.ndarray:
    return np.diff(rows.episode, prepend=-1) != 0
