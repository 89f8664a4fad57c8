"""Outcomes in a model: of the soft-optimal policy in a table, and of trips through a graph."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from irlkit.data.tables.plain import PlainTable
from irlkit.envs.mdp import TabularMDP
from irlkit.errors import IrlkitError
from irlkit.models.features import Features
from irlkit.models.reward_forms import Form
from irlkit.scenarios.outcomes import Outcomes, common_labels
from irlkit.tabular.planning import backward_induction, long_run_visits, policy_iteration
from irlkit.tabular.routes import network_of, usable_edges


def state_labels(mdp: TabularMDP) -> pd.Index:
    """Name each state as its user does. A cell of a grid is named by its centre."""
    if mdp.groups:
        labels = mdp.groups.states.tolist()
    elif mdp.grid is None:
        labels = list(range(mdp.n_states)) if mdp.states is None else mdp.states.tolist()
    else:
        centres = mdp.grid.centres.round(9)
        labels = (
            centres[:, 0].tolist()
            if centres.shape[1] == 1
            else [", ".join(map("{:g}".format, each)) for each in centres]
        )
    return pd.Index(labels + ["end"] * (mdp.n_states - len(labels)), name="state")


def group_of(mdp: TabularMDP) -> np.ndarray:
    return mdp.groups.group if mdp.groups else np.zeros(mdp.n_states, int)


def _places(mdp: TabularMDP) -> pd.MultiIndex:
    return pd.MultiIndex.from_arrays([group_of(mdp), state_labels(mdp).astype(str)])


def reindex_counts(counts: np.ndarray, old: TabularMDP, new: TabularMDP) -> np.ndarray:
    """Move counts of states to another model, by the states' labels."""
    moved = pd.Series(counts, _places(old)).reindex(_places(new), fill_value=0).to_numpy(float)
    if not np.isclose(moved.sum(), counts.sum()):
        raise IrlkitError(
            "The changed model lacks states that the logs visit. Give other logs, with --population."
        )
    return moved


@dataclass(frozen=True, eq=False)
class _InModel:
    mdp: TabularMDP
    features: Features
    form: Form

    @cached_property
    def is_choice(self) -> np.ndarray:
        return self.mdp.available & ~self.mdp.is_terminal[:, None]

    @cached_property
    def pairs(self) -> pd.MultiIndex:
        actions = np.broadcast_to(self.mdp.action_labels, self.is_choice.shape)[self.is_choice]
        states = state_labels(self.mdp)[np.nonzero(self.is_choice)[0]]
        return pd.MultiIndex.from_arrays([states, actions], names=["state", "action"])

    def rewards(self, form: Form) -> np.ndarray:
        return self.features.table(form(self.features.matrix))


@dataclass(frozen=True, eq=False)
class TableWorld(_InModel):
    visits: np.ndarray
    """How often the logs were in each state."""
    starts: np.ndarray
    horizon: int | None

    @cached_property
    def labels(self) -> dict[str, pd.Index]:
        actions, pairs = pd.Index(self._actions[1], name="action"), self.pairs
        labels = {"long_run": actions, "states": state_labels(self.mdp)[~self.mdp.is_terminal]}
        if self.horizon:
            pairs = pd.concat(dict.fromkeys(range(self.horizon), pd.Series(0, pairs)), names=["time"]).index
        else:
            labels["shares"] = actions
        return labels | {"probabilities": pairs} | common_labels(self.form)

    def __call__(self, form: Form, discount: float) -> Outcomes:
        mdp, rewards = self.mdp, self.rewards(form)
        if self.horizon:
            plan = backward_induction(mdp, rewards, self.horizon, discount, soft=True)
            frequencies, present, values = np.zeros(mdp.available.shape), self.starts, plan.values[0]
            for policy in plan.policy:
                frequencies += (now := present[:, None] * policy)
                present = mdp.inflow(now)
            outcomes = {}
        else:
            plan = policy_iteration(mdp, rewards, discount, soft=True)
            frequencies = long_run_visits(mdp, plan.policy, self.starts)[:, None] * plan.policy
            values = plan.values
            outcomes = {"shares": self._by_action(self.visits[:, None] * plan.policy)}
        frequencies = frequencies * self.is_choice / frequencies[self.is_choice].sum()
        group_shares = np.bincount(group_of(mdp), self.starts)[group_of(mdp), None]
        return outcomes | {
            "probabilities": (group_shares * plan.policy)[..., self.is_choice].ravel(),
            "long_run": self._by_action(frequencies),
            "states": frequencies.sum(1)[~mdp.is_terminal],
            "means": self.features.totals(frequencies),
            "welfare": np.array([self.starts @ values]),
        }

    @cached_property
    def _actions(self) -> tuple[np.ndarray, pd.Index]:
        return self.pairs.get_level_values("action").factorize()

    def _by_action(self, weights: np.ndarray) -> np.ndarray:
        totals = np.bincount(self._actions[0], weights[self.is_choice])
        return totals / totals.sum()


@dataclass(frozen=True, eq=False)
class RouteWorld(_InModel):
    """Loads trips onto a graph. The flow on an edge is the derivative of Σ trips · log Z by the edge's reward."""

    trips: pd.DataFrame
    """The columns group, origin, destination and trips."""

    @cached_property
    def labels(self) -> dict[str, pd.Index]:
        return {"flows": self.pairs, "states": state_labels(self.mdp)} | common_labels(self.form)

    def __call__(self, form: Form, discount: float) -> Outcomes:
        (origins, destinations), counts = self._ends, self.trips["trips"].to_numpy(float)
        whole = network_of(self._usable, self.rewards(form))
        if whole.factors is None:
            raise IrlkitError("In this scenario some loop has so high a reward that trips would never end.")
        flows, welfare = np.zeros(self.mdp.available.shape), 0.0
        for network, rows, sums, columns in whole.solved(destinations, origins):
            starts, ends = (origins[rows], columns), (destinations[rows], columns)
            if not sums[starts].all():
                lost = self.trips.iloc[rows[sums[starts].argmin()]]
                raise IrlkitError(f"No route leads from {lost['origin']} to {lost['destination']}.")
            # Z also counts the paths that pass their destination and return, which its own entry cancels.
            balance = sparse.coo_array((counts[rows], starts), sums.shape) - sparse.coo_array(
                (counts[rows], ends), sums.shape
            )
            flows += network.flows(network.adjoint(balance.tocoo(), sums), sums)
            shaping = 0 if network.shaping is None else network.shaping[origins[rows]]
            welfare += counts[rows] @ (np.log(sums[starts] / sums[ends]) - shaping)
        flows = flows.clip(0)
        return {
            "flows": flows[self.is_choice],
            "states": flows.sum(1) + np.bincount(destinations, counts, self.mdp.n_states),
            "means": self.features.totals(flows) / counts.sum(),
            "welfare": np.array([welfare / counts.sum()]),
        }

    @cached_property
    def _ends(self) -> list[np.ndarray]:
        places, trips = _places(self.mdp), self.trips
        ends = [
            places.get_indexer(pd.MultiIndex.from_arrays([trips["group"], trips[name].astype(str)]))
            for name in ("origin", "destination")
        ]
        for name, positions in zip(("origin", "destination"), ends, strict=True):
            if (positions < 0).any():
                raise IrlkitError(
                    f"The {name} {self.trips[name].iloc[positions.argmin()]} is not in the model."
                )
        return ends

    @cached_property
    def _usable(self) -> np.ndarray:
        return usable_edges(self.mdp, *self._ends)


def trips_between(
    mdp: TabularMDP, origins: np.ndarray, destinations: np.ndarray, counts: np.ndarray
) -> pd.DataFrame:
    labels = state_labels(mdp)
    columns = {
        "group": group_of(mdp)[origins],
        "origin": labels[origins],
        "destination": labels[destinations],
    }
    return pd.DataFrame(columns | {"trips": counts})


def shared_among_groups(trips: pd.DataFrame, mdp: TabularMDP, starts: np.ndarray) -> pd.DataFrame:
    """Divide each pair's trips among the groups, in the proportions in which those start episodes."""
    shares = np.bincount(group_of(mdp), starts) / starts.sum()
    return pd.concat([trips.assign(group=g, trips=share * trips["trips"]) for g, share in enumerate(shares)])


def read_trips(source: object) -> pd.DataFrame:
    """Read an origin–destination table. Without a column of counts, each row is one trip."""
    table = PlainTable(source)
    ends = {
        name: table.labels(table.required(pattern, name))
        for name, pattern in (
            ("origin", r"origin|from|o|source"),
            ("destination", r"destination|dest|to|d|target"),
        )
    }
    column = table.find(r"trips?|counts?|demand|flow|volume|n")
    if column is None and (others := table.remaining_numbers()):
        raise IrlkitError(
            f"Does the column {next(iter(others))} count the trips? Call it trips, or leave it out."
        )
    trips = pd.DataFrame(ends | {"trips": table.numbers(column) if column else 1.0})
    if (trips["trips"] < 0).any() or not trips["trips"].any():
        raise IrlkitError("The numbers of trips cannot be negative, or all 0.")
    return trips[trips["trips"] > 0]
