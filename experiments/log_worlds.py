"""Simulated logs with known rewards. Each expert is solved exactly, by code that the estimators do not share."""

from functools import cache

import numpy as np
import pandas as pd
from scipy.interpolate import RegularGridInterpolator
from scipy.special import expit, logsumexp, ndtr, softmax

import irlkit


def panel(observations: np.ndarray, actions: np.ndarray, names: list[str]) -> irlkit.Demos:
    """From (episodes, steps, columns) and (episodes, steps). No episode's last outcome is known."""
    episodes, steps = actions.shape
    table = pd.DataFrame(observations.reshape(-1, len(names)), columns=names, copy=False)
    table = table.assign(episode=np.repeat(np.arange(episodes), steps), action=actions.ravel())
    return irlkit.Demos.from_dataframe(table, episode="episode", obs=names, action="action")


def draw(probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (probabilities.cumsum(1)[:, :-1] < rng.random((len(probabilities), 1))).sum(1)


def tauchen(points: np.ndarray, means: np.ndarray, noise: float) -> np.ndarray:
    """The chance that each mean, plus normal noise, lands nearest to each point."""
    edges = np.concatenate([[-np.inf], (points[1:] + points[:-1]) / 2, [np.inf]])
    return np.diff(ndtr((edges - means[:, None]) / noise))


# Adusumilli and Eckardt's firm entry.
FIRM_WEIGHTS = {"vp0": 0.5, "vp1": 1.0, "vp2": -1.0, "fc0": 1.5, "fc1": 1.0, "ec0": 1.0, "ec1": 1.0}
FIRM_DISCOUNT = 0.95


def firm_features(state, enters):
    z1, z2, z3, z4, omega, was_in = state
    size, is_new = np.exp(omega), 1 - was_in
    values = size, z1 * size, z2 * size, -1, -z3, -is_new, -z4 * is_new
    return dict(zip(FIRM_WEIGHTS, values, strict=True)) if enters else {}


@cache
def _firm_solution(width: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each variable has six points, to `width` standard deviations. They share one transition matrix."""
    points = np.linspace(-1, 1, 6) * width / np.sqrt(1 - 0.6**2)
    chain, axes = tauchen(points, 0.6 * points, 1.0), np.array([points] * 4 + [points + 0.2 / 0.4])
    features = firm_features(np.meshgrid(*axes, [0, 1], indexing="ij"), enters=True)
    reward, values = sum(FIRM_WEIGHTS[name] * features[name] for name in features), np.zeros((6,) * 5 + (2,))
    for _ in range(400):
        for axis in range(5):
            values = np.moveaxis(np.tensordot(chain, values, (1, axis)), 0, axis)
        out, enter = FIRM_DISCOUNT * values[..., :1], reward + FIRM_DISCOUNT * values[..., 1:]
        values = np.logaddexp(out, enter)
    return axes, chain, expit(enter - out)


def firms(seed: int, count: int = 3000, periods: int = 2, width: float = 3.0) -> irlkit.Demos:
    (axes, chain, entering), rng = _firm_solution(width), np.random.default_rng(seed)
    cells, action, rows = rng.integers(6, size=(5, count)), np.zeros(count, int), []
    for _ in range(30 + periods):  # The first 30 reach the stationary distribution.
        cells = draw(chain[cells.ravel()], rng).reshape(5, count)
        state = np.column_stack([*np.take_along_axis(axes, cells, 1), action])
        action = 1 * (rng.random(count) < entering[(*cells, action)])
        rows.append((state, action))
    states, actions = (np.stack(each, 1) for each in zip(*rows[-periods:], strict=True))
    return panel(states, actions, ["z1", "z2", "z3", "z4", "omega", "was_in"])


# A plant that idles, runs or is serviced. Half of its columns are the wear of parts, and half are prices.
PLANT_ACTIONS = np.array(["idle", "run", "service"])
PLANT_WEIGHTS = {"output": 2.0, "price": 1.0, "wear while running": -0.5, "service": -3.0}
PLANT_DISCOUNT = 0.95
_KEEPS, _ADDS, _WEAR_NOISE, _PRICE_KEEPS = np.array([0.98, 0.98, 0.2]), np.array([0.0, 0.5, 0.0]), 0.3, 0.8


def plant_features(state, action):
    if action != "run":
        return {"service": 1.0 * (action == "service")}
    half = len(state) // 2
    return {
        "output": 1.0,
        "price": state[half:].sum() / half,
        "wear while running": state[:half].sum() / half,
    }


@cache
def _plant_solution() -> RegularGridInterpolator:
    """The mean wear and the mean price are a Markov state, so a fine grid over them gives Q."""
    wear, price = np.linspace(-4, 12, 161), np.linspace(-5, 5, 101)
    wears = np.array([tauchen(wear, k * wear + a, _WEAR_NOISE) for k, a in zip(_KEEPS, _ADDS, strict=True)])
    prices = tauchen(price, _PRICE_KEEPS * price, 0.6)
    output, per_price, per_wear, service = PLANT_WEIGHTS.values()
    running = output + per_price * price + per_wear * wear[:, None]
    q = reward = np.stack([0 * running, running, 0 * running + service])
    for _ in range(300):
        q = reward + PLANT_DISCOUNT * wears @ (logsumexp(q, 0) @ prices.T)
    return RegularGridInterpolator((wear, price), np.moveaxis(q, 0, 2), bounds_error=False, fill_value=None)


def plant(seed: int, episodes: int = 600, steps: int = 100, columns: int = 24) -> irlkit.Demos:
    q, rng, half = _plant_solution(), np.random.default_rng(seed), columns // 2
    wear, price = np.zeros((2, episodes, half))
    states, actions = np.empty((episodes, steps, columns), np.float32), np.empty((episodes, steps), int)
    for t in range(-10, steps):
        action = draw(softmax(q(np.column_stack([wear.mean(1), price.mean(1)])), 1), rng)
        states[:, max(t, 0)], actions[:, max(t, 0)] = np.hstack([wear, price]), action
        noise = np.sqrt(half) * rng.standard_normal((2, episodes, half))
        wear = _KEEPS[action, None] * wear + _ADDS[action, None] + _WEAR_NOISE * noise[0]
        price = _PRICE_KEEPS * price + 0.6 * noise[1]
    names = [f"{kind}_{j}" for kind in ("wear", "price") for j in range(half)]
    return panel(states, PLANT_ACTIONS[actions], names)


def small_bus_reward(mileage: np.ndarray, actions: np.ndarray) -> np.ndarray:
    return np.where(actions == "replace", -5.0, -mileage)


def small_buses(seed: int, buses: int = 1000, irrelevant: int = 20, steps: int = 100) -> irlkit.Demos:
    """Kang, Yoganarasimhan and Jain's bus: mileages 1 to 20, and columns of noise from −10 to 10."""
    rng, miles, values = np.random.default_rng(seed), np.arange(1, 21), np.zeros(21)
    for _ in range(400):
        keep = -miles + 0.95 * values[np.minimum(miles[:, None] + np.arange(1, 5), 20)].mean(1)
        replace = -5 + 0.95 * values[1]
        values[1:] = np.logaddexp(keep, replace)
    states, actions = rng.integers(-10, 11, (buses, steps, 1 + irrelevant)), np.empty((buses, steps), bool)
    mileage = np.ones(buses, int)
    for t in range(steps):
        states[:, t, 0], actions[:, t] = mileage, rng.random(buses) < expit(replace - keep)[mileage - 1]
        mileage = np.where(actions[:, t], 1, np.minimum(mileage + rng.integers(1, 5, buses), 20))
    names = ["mileage", *(f"noise_{j}" for j in range(irrelevant))]
    return panel(states, np.where(actions, "replace", "keep"), names)


def orders(seed: int, count: int = 5000, skew: float = 1.5) -> pd.DataFrame:
    """A plain logit on three log-normal columns."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.lognormal(0, skew, (count, 3)), columns=["price", "size", "delay"])
    accepts = rng.random(count) < expit(0.5 + table.to_numpy() @ [-1.4, 1.7, -0.3])
    return table.assign(episode=np.arange(count) // 10, action=np.where(accepts, "yes", "no"))
