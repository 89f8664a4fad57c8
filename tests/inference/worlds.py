"""Small logs with known weights."""

from functools import cache

import numpy as np
import pandas as pd

import irlkit
from irlkit.planning import policy_iteration

MODES = ["bus", "car", "train"]
TASTES = {"time": -1.2, "cost": -0.8, "action: car": 0.5, "action: train": -0.3}
LEVELS = 10
COSTS = np.array([4.0, 0.3])


@cache
def travel(people=300, seed=0):
    """Five choices a person among three modes. A third of the people have no car."""
    rng, rows = np.random.default_rng(seed), 5 * people
    time, cost = rng.lognormal(0, 0.5, (2, rows, 3))
    has_car = np.repeat(rng.random(people) > 1 / 3, 5)
    utility = -1.2 * time - 0.8 * cost + [0, 0.5, -0.3] + rng.gumbel(size=(rows, 3))
    utility[~has_car, 1], time[~has_car, 1] = -np.inf, 0
    log = pd.DataFrame({"person": np.arange(rows) // 5, "mode": np.array(MODES)[utility.argmax(1)]})
    log["income"], log["day"] = np.repeat(rng.uniform(1, 3, people), 5), rng.choice(["week", "weekend"], rows)
    for k, mode in enumerate(MODES):
        log[f"time_{mode}"], log[f"cost_{mode}"] = time[:, k], cost[:, k]
        log[f"av_{mode}"] = 1 * (has_car | (mode != "car"))
    return log


def travel_demos(log):
    obs = ["income", "day", "time_*", "cost_*"]
    return irlkit.Demos.from_dataframe(log, episode="person", obs=obs, action="mode", available="av_*")


@cache
def travel_run(features="action + time + cost"):
    return irlkit.fit("maxent", travel_demos(travel()), features=features, discount=0, holdout=0)


def travel_probabilities(log, weights):
    """The multinomial logit, written out."""
    time, cost, available = (
        log[[f"{stem}_{mode}" for mode in MODES]].to_numpy() for stem in ("time", "cost", "av")
    )
    constants = [0, weights["action: car"], weights["action: train"]]
    odds = available * np.exp(weights["time"] * time + weights["cost"] * cost + constants)
    return odds / odds.sum(1, keepdims=True), np.log(odds.sum(1))


def machines(rate=0.5):
    """Wear rises by a level at this rate, and replacing resets it."""
    transitions, levels = np.zeros((LEVELS, 2, LEVELS)), np.arange(LEVELS)
    transitions[levels, 0, levels] = 1 - rate
    transitions[levels, 0, np.minimum(levels + 1, LEVELS - 1)] += rate
    transitions[:, 1, 0] = 1
    return irlkit.TabularMDP(transitions, actions=["keep", "replace"])


MACHINE_FEATURES = "I(price = -(action == 'replace')) + I(upkeep = -wear * (action == 'keep'))"


def machine_policy(costs=COSTS, discount=0.9, mdp=None):
    reward = -np.column_stack([costs[1] * np.arange(LEVELS), np.full(LEVELS, costs[0])])
    return policy_iteration(mdp or machines(), reward, discount, soft=True)


def replacement_rate(policy, mdp=None):
    shares = np.linalg.matrix_power((mdp or machines()).under(policy).toarray(), 4096)[0]
    return shares @ policy[:, 1]


@cache
def machine_demos(count=100, seed=0, discount=0.9, rate=0.5):
    rng, policy = np.random.default_rng(seed), machine_policy(discount=discount).policy
    wear, rows = np.zeros(count, int), []
    for _ in range(50):
        replaces = rng.random(count) < policy[wear, 1]
        rows.append(
            pd.DataFrame(
                {"episode": range(count), "wear": wear, "action": np.where(replaces, "replace", "keep")}
            )
        )
        wear = np.where(replaces, 0, np.minimum(wear + (rng.random(count) < rate), LEVELS - 1))
    return irlkit.Demos.from_dataframe(pd.concat(rows), obs="wear")


def machine_run(demos=None, **options):
    options = {"mdp": machines(), "features": MACHINE_FEATURES, "discount": 0.9, "holdout": 0} | options
    return irlkit.fit("maxent", machine_demos() if demos is None else demos, **options)
