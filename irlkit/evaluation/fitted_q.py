"""Fitted Q evaluation (Le et al., 2019): a policy's mean return, estimated from logs of other behaviour.

    Q_h(s, a) = E[ r + Q_{h−1}(s′, π(s′)) ],  Q_0 = 0        the return is E[ Q_H(s₀, π(s₀)) ]

Q_h is the plain sum of the next h rewards, and H the length of the longest logged episode. So the estimate is in the
units of a played return, and no discount has to be chosen. One network gives Q at a few evenly spaced horizons, and is
linear between them. Fitting again to resampled episodes (Hao et al., 2021) shows the noise, but not the network's
small errors, which all the fits share and which add up over the horizon. So episodes that are stitched from the log
check the estimate. Where their steps prove nearly exact they replace it, and elsewhere they widen its interval.
"""

import copy
import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from gymnasium.spaces import Box
from scipy import stats
from torch import Tensor
from torch.nn import functional

from irlkit.algorithms.offline import ValueScale, action_inputs, ending_values, reward_for, with_rewards
from irlkit.data.demos import Demos
from irlkit.data.spaces import Leaves, leaves
from irlkit.data.transitions import Transitions
from irlkit.errors import IrlkitError, spell_options
from irlkit.evaluation.candidates import PolicyLike
from irlkit.evaluation.context import open_context
from irlkit.evaluation.stitching import Log, Stitcher
from irlkit.files import PathLike
from irlkit.models.chunks import ChunkedPolicy
from irlkit.models.encoder import Encoder, as_tensors, has_images
from irlkit.models.network_options import NetworkOptions
from irlkit.models.networks import mlp, move_towards, seeded, threads_for
from irlkit.models.neural_policy import PolicyNetwork
from irlkit.models.policy import Policy
from irlkit.models.reward import Reward
from irlkit.progress import progress_bar
from irlkit.training.adam import Adam

MAX_HORIZON, MIN_EPISODES, MAX_INPUTS = 1000, 10, 1000
MAX_UNSUPPORTED_STEPS, MAX_UNSUPPORTED_STARTS, MAX_STRAYED = 0.1, 0.5, 0.1
_FITS, _HORIZONS, _BATCH_SIZE, _LEARNING_RATE = 4, 16, 256, 3e-3
_FEWEST_UPDATES = 400
_MOST_NUMBERS = 2**26
_NEIGHBOURS, _QUERIES, _REFERENCES = 50, 500, 40_000
_NEAR = 0.5
"""Continuous actions within this many standard deviations of each other always count as alike."""


@dataclass(frozen=True)
class ReturnEstimate:
    """What `estimate_return` gives. Where the logs cannot support an estimate, `reason` says why."""

    value: float | None = None
    """The estimated mean return over `horizon` steps."""
    interval: tuple[float, float] | None = None
    """A 95% interval for `value`."""
    logged_return: float | None = None
    """The logged behaviour's own mean return over as many steps."""
    gain_interval: tuple[float, float] | None = None
    """The same interval for `value` less `logged_return`."""
    horizon: int | None = None
    unsupported_share: float | None = None
    """The share of logged states where no nearby state has a logged action like the policy's."""
    reason: str | None = None
    fitted_q: float | None = None
    """The estimate by fitted Q evaluation. It is `value`, unless the stitched steps are nearly exact."""
    stitched: float | None = None
    """The mean return of episodes that were stitched from the logged steps."""


def estimate_return(
    policy: PolicyLike, demos: Demos | PathLike | None = None, *, reward: object = None, seed: int = 0
) -> ReturnEstimate:
    """Estimate a policy's mean return from logs, with no simulator, by fitted Q evaluation.

    Args:
        policy: A run or its folder; or a policy, as `evaluate` takes it. It takes its likeliest actions.
        demos: The logs. By default those that the run was fitted to.
        reward: A run, its folder or a `Reward`, in place of the logged rewards.
        seed: Decides the resampling and the networks' first weights.
    """
    context = open_context(policy, demos, seed=seed)
    if context.policy is None or (logs := context.test_demos) is None:
        raise IrlkitError("Estimating a return takes a policy and logs. Give the logs as `demos`.")
    return fitted_q_evaluation(context.policy, logs, reward_for(logs, reward), seed)


def fitted_q_evaluation(policy: Policy, demos: Demos, reward: Reward | None, seed: int) -> ReturnEstimate:
    if reason := _obstacle(policy, demos, has_reward=reward is not None):
        return ReturnEstimate(reason=spell_options(reason))
    if reward is None:
        demos = demos[demos.table["has_rewards"]]
    demos = demos[:: math.ceil(demos.steps * Encoder(demos.observation_space).size / _MOST_NUMBERS)]
    steps, rewards, rewards_after = _undiscounted(demos.transitions(), reward)
    known = steps.has_next | steps.terminated
    if (count := np.sum(known & (steps.time == 0))) < MIN_EPISODES:
        return ReturnEstimate(
            reason=f"An estimate needs {MIN_EPISODES} logged episodes with rewards, and there are {count}."
        )
    rng, horizon = np.random.default_rng(seed), min(int(steps.time.max()) + 1, MAX_HORIZON)
    with seeded(seed), threads_for(heavy=False), progress_bar("Fitted Q evaluation", None):
        units = PolicyNetwork.for_demos(steps, NetworkOptions(), rng)

        def encode(obs: Leaves, actions: Leaves) -> Tensor:
            return torch.cat(
                [units.encoder.standardise(as_tensors(obs)), action_inputs(units, actions, obs)], 1
            )

        log = Log(steps[known], rewards[known], rewards_after[known], encode)
        fitted_q = _FittedQ(log, policy, horizon)
        share, reason = _support(log.steps, fitted_q.pairs, fitted_q.own_pairs, units.encoder.size, rng)
        if reason:
            return ReturnEstimate(horizon=horizon, unsupported_share=share, reason=reason)
        # The Bayesian bootstrap: random weights in place of counts, so that no state is left out.
        weights = rng.exponential(size=(_FITS, len(demos)))[:, steps.episode]
        stitcher = Stitcher(log, rng)
        plays = [stitcher.play(policy, weights[0, known], horizon)]
        if is_exact := plays[0].is_exact:
            plays += [stitcher.play(policy, each[known], horizon) for each in weights[1:]]
        q_values = np.array([fitted_q.fit(each[known], rng) for each in weights[: 1 if is_exact else None]])

    stitched = np.array([each.mean_return for each in plays])
    estimate = ReturnEstimate(
        horizon=horizon,
        unsupported_share=share,
        fitted_q=float(q_values.mean()),
        stitched=float(stitched.mean()),
    )
    if is_exact and (strayed := np.mean([each.strayed for each in plays])) > MAX_STRAYED:
        return replace(
            estimate,
            reason=_unsupported(f"In {strayed:.0%} of its episodes, the policy goes where the logs never do"),
        )
    totals = rewards + rewards_after * (horizon - 1 - steps.time)
    own, *logged = (logged_return(steps, totals, each, horizon) for each in (np.ones(len(steps)), *weights))
    values = stitched if is_exact else q_values
    centres, rounding = np.array([values.mean(), stitched.mean()]), 1e-4 * abs(float(values.mean()))
    return replace(
        estimate,
        value=float(values.mean()),
        interval=_interval(centres, values, rounding),
        logged_return=own,
        gain_interval=_interval(centres - own, values - logged, rounding),
    )


def _undiscounted(steps: Transitions, reward: Reward | None) -> tuple[Transitions, np.ndarray, np.ndarray]:
    """Return the steps that have a reward, their rewards, and the reward of each step after a termination.

    A termination's value is lump + flow / (1 − γ), which γ = 0 and ½ solve for. The flow lasts until the horizon.
    """
    rewarded, rewards = with_rewards(steps, reward, 0.0)
    flows = np.zeros(len(rewards))
    if reward and steps.terminated.any():
        at_once, at_a_half = (
            ending_values(steps[steps.terminated], reward, discount) for discount in (0, 0.5)
        )
        flows[steps.terminated] = at_a_half - at_once
        rewards[steps.terminated] += 2 * at_once - at_a_half
    return rewarded, rewards, flows


class _FittedQ:
    def __init__(self, log: Log, policy: Policy, horizon: int) -> None:
        batch, self.horizon = log.steps.batch(), horizon
        self.pairs = log.encode(batch.obs, batch.actions)
        self.own_pairs, self.next_pairs = (
            log.encode(obs, policy.decide(obs, None, np.ones(len(batch), bool), True)[0])
            for obs in (batch.obs, batch.next_obs)
        )
        """(s, π(s)) and (s′, π(s′))"""
        self.is_start, self.continues = log.steps.time == 0, torch.tensor(~batch.terminated)[:, None]
        horizons = np.linspace(0, horizon, 1 + min(_HORIZONS, horizon))[1:]
        rewards = log.rewards[:, None] + log.rewards_after[:, None] * (horizons - 1)
        scales = [
            ValueScale.of(log.steps, each, 1 - 1 / h) for each, h in zip(rewards.T, horizons, strict=True)
        ]
        self.rewards = torch.tensor(rewards).float()
        self.centre, self.spread = (
            torch.tensor([(each.centre, each.spread or 1e-6) for each in scales]).float().T
        )

    def fit(self, weights: np.ndarray, rng: np.random.Generator) -> float:
        """Fit Q to steps that are drawn by their weights, and return the mean of Q_H at the starts."""
        centre, spread = self.centre, self.spread
        network = mlp(self.pairs.shape[1], (64, 64), len(centre), "relu", layer_norm=True)
        target, optimizer = copy.deepcopy(network).requires_grad_(False), Adam(network, 0.0)
        updates = round(max(_FEWEST_UPDATES, 100 * math.sqrt(self.horizon), 5 * math.sqrt(len(weights))))
        # The target network has to catch up once for each step of the horizon, and does so about twice.
        target_rate = float(np.clip(2 * self.horizon / updates, 0.15, 1))
        draws = torch.from_numpy(rng.choice(len(weights), (updates, _BATCH_SIZE), p=weights / weights.sum()))
        columns = (self.pairs, self.rewards, self.continues, self.next_pairs)
        for update, rows in enumerate(draws):
            pairs, rewards, continues, next_pairs = (column.index_select(0, rows) for column in columns)
            targets = td_targets(rewards, continues, centre + spread * target(next_pairs), self.horizon)
            loss = functional.mse_loss(network(pairs), (targets - centre) / spread)
            optimizer.minimize(loss, _LEARNING_RATE * min(1, 2 * (1 - update / updates)))
            move_towards(target, network, target_rate)
        start_values = (centre + spread * target(self.own_pairs[self.is_start]))[:, -1]
        return float(np.average(start_values, weights=weights[self.is_start]))


def td_targets(rewards: Tensor, continues: Tensor, next_q: Tensor, horizon: int) -> Tensor:
    """r + Q_{h−1}(s′, π(s′)) for each h of `next_q`, whose columns are evenly spaced up to `horizon`."""
    shorter = functional.pad(next_q, (1, -1))
    return rewards + continues * torch.lerp(next_q, shorter, next_q.shape[1] / horizon)


def logged_return(steps: Transitions, rewards: np.ndarray, weights: np.ndarray, horizon: int) -> float:
    """The mean return over `horizon` steps. An episode that was cut off sooner is taken to go on like the others."""
    present, reward_sums, ended = (
        np.bincount(steps.time, weights * each)[:horizon] for each in (1, rewards, steps.terminated)
    )
    survival = np.cumprod(np.append(1, 1 - ended / present))[:-1]
    return float(survival @ (reward_sums / present))


def _interval(centres: np.ndarray, replicates: np.ndarray, rounding: float) -> tuple[float, float]:
    """Student's interval by the replicates' spread, around each of the centres and between them."""
    half_width = rounding + float(stats.t.ppf(0.975, len(replicates) - 1) * replicates.std(ddof=1))
    return float(centres.min()) - half_width, float(centres.max()) + half_width


def _obstacle(policy: Policy, demos: Demos, *, has_reward: bool) -> str | None:
    if not demos.has_actions:
        return "An estimate needs logged actions, and these logs hold states only."
    if not (has_reward or demos.table["has_rewards"].any()):
        return "The logs have no rewards. Give a run that has one with --reward."
    if policy.has_memory:
        return "This policy has a memory, so its return from a state depends on more than that state."
    if isinstance(policy, ChunkedPolicy) and policy.parts[2] > 1:
        return "This policy executes chunks of actions, so its return from a state depends on more than that state."
    if has_images(demos.observation_space) or Encoder(demos.observation_space).size > MAX_INPUTS:
        return f"An estimate needs observations with no pictures, and at most {MAX_INPUTS:,} numbers and categories."
    return None


def _support(
    steps: Transitions, pairs: Tensor, own_pairs: Tensor, obs_size: int, rng: np.random.Generator
) -> tuple[float, str | None]:
    """Return the share of states whose nearest neighbours show no action like the policy's, and any objection."""
    inputs, logged, chosen = pairs[:, :obs_size], pairs[:, obs_size:], own_pairs[:, obs_size:]
    references = rng.permutation(len(steps))[:_REFERENCES]
    starts = rng.permutation(np.flatnonzero(steps.time == 0))[:_QUERIES]
    queries = np.concatenate([starts, references[:_QUERIES]])
    distances = torch.cdist(inputs[queries], inputs[references])
    distances[steps.episode[queries, None] == steps.episode[references]] = math.inf
    nearest = distances.topk(min(_NEIGHBOURS, len(references) // 2), largest=False).indices
    nearby = logged[references][nearest]
    logged_gaps, chosen_gaps = (
        (nearby - each[queries, None]).abs().amax(2).amin(1) for each in (logged, chosen)
    )
    is_continuous = any(isinstance(leaf, Box) for leaf in leaves(steps.demos.action_space).values())
    tolerance = max(_NEAR, logged_gaps.quantile(0.95).item()) if is_continuous else 0
    is_unsupported = (
        (chosen_gaps > tolerance) & ((logged - chosen)[queries].abs().amax(1) > tolerance)
    ).numpy()
    at_starts, share = (float(each.mean()) for each in np.split(is_unsupported, [len(starts)]))
    if share <= MAX_UNSUPPORTED_STEPS and at_starts <= MAX_UNSUPPORTED_STARTS:
        return share, None
    where = (
        f"{share:.0%} of the logged states"
        if share > MAX_UNSUPPORTED_STEPS
        else f"{at_starts:.0%} of the starts"
    )
    return share, _unsupported(f"In {where}, the policy takes an action that no similar state shows")


def _unsupported(finding: str) -> str:
    return (
        f"The logs cannot support an estimate. {finding}, so nothing says what follows. Log more varied actions, or "
        "try the policy itself."
    )
