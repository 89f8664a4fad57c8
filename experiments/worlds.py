"""What the reward experiments share. The true reward is read here to judge a fit, and never passed to one."""

import numpy as np
import pandas as pd

import irlkit
from irlkit.planning import policy_values, read_table


def true_model(task: irlkit.Task) -> tuple[irlkit.TabularMDP, np.ndarray]:
    with task.make() as env:
        return read_table(env)


def value(mdp: irlkit.TabularMDP, policy: np.ndarray, reward: np.ndarray, discount: float) -> float:
    """Of (S, A) probabilities, or of an action for each state."""
    policy = np.eye(mdp.n_actions)[policy] if policy.ndim == 1 else policy
    return float(mdp.initial @ policy_values(mdp, policy, reward, discount))


def sample(mdp: irlkit.TabularMDP, policy: np.ndarray, episodes: int, steps: int, seed: int) -> irlkit.Demos:
    """Episodes without rewards, all stepped at once. The policy is (S, A), or (T, S, A)."""
    rng, matrix = np.random.default_rng(seed), mdp.transitions
    totals = np.concatenate([[0], matrix.data.cumsum()])
    alive, state, rows = np.arange(episodes), rng.choice(mdp.n_states, episodes, p=mdp.initial), []
    for t in range(steps):
        chances = (policy[t] if policy.ndim == 3 else policy)[state]
        action = (chances.cumsum(1) > rng.random((len(state), 1))).argmax(1)
        start = totals[matrix.indptr[state * mdp.n_actions + action]]
        following = matrix.indices[
            np.searchsorted(totals, start + rng.uniform(1e-7, 1 - 1e-7, len(state))) - 1
        ].astype(int)
        ended = mdp.is_terminal[following]
        rows.append(
            pd.DataFrame(
                {
                    "episode": alive,
                    "state": state,
                    "action": action,
                    "next_state": following,
                    "terminated": ended,
                }
            )
        )
        alive, state = alive[~ended], following[~ended]
    return irlkit.Demos.from_dataframe(pd.concat(rows))
