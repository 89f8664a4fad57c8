"""Expert iteration (Anthony et al., 2017), in the form of AlphaZero (Silver et al., 2018).

A tree search that a policy and a value network guide plays better than the policy alone. So the policy learns the
search's visit counts and the value learns its returns, and the next search is better still. The loss is
−π_search · log π + (v − G)². It starts from a clone, as AlphaGo did, or from nothing.
"""

import copy
from contextlib import ExitStack
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch.nn import functional

from irlkit.algorithms.reinforcement import DeepRL
from irlkit.algorithms.warm_start import clone, network_of
from irlkit.data.availability import mask_width, without_mask
from irlkit.data.batch import Batch
from irlkit.data.demos import Demos
from irlkit.data.spaces import Leaves, concatenate, mismatch_either_way, row_count, take
from irlkit.envs.task import Task
from irlkit.envs.vector import FirstCopy
from irlkit.errors import IrlkitError
from irlkit.experts.planners import forked_global_rngs
from irlkit.experts.planners.copies import EnvCopier
from irlkit.experts.planners.guided import EXPLORATION, search
from irlkit.experts.planners.tree import Tree, is_for_two, set_self_play
from irlkit.models.encoder import as_tensors
from irlkit.models.networks import minimize
from irlkit.models.neural_policy import NeuralPolicy, PolicyNetwork
from irlkit.models.policy import Policy
from irlkit.models.policy_value import PolicyValueNetwork, PolicyWithValue
from irlkit.models.reward import Reward, relabel
from irlkit.rl import SOLVERS
from irlkit.rl.collector import Collector
from irlkit.rl.learner import Learner, LearnerOptions, Metrics
from irlkit.stateful import State
from irlkit.training.algorithm import FitOptions, Problem
from irlkit.training.selection import SelectionOptions


class SearchOptions(LearnerOptions):
    hidden: tuple[PositiveInt, ...] = (128, 128)
    """The widths of the hidden layers."""
    learning_rate: PositiveFloat = 2e-3
    """The learning rate at the start."""
    final_rate: float = Field(default=0.2, ge=0, le=1)
    """The share of the learning rate that is left when the steps run out."""
    envs: PositiveInt = 32
    """Copies of the environment that are played, and searched, side by side."""
    simulations: PositiveInt = 24
    """Simulations for each move. They step copies of the environment, which --steps does not count."""
    exploration: NonNegativeFloat = EXPLORATION
    """c, the weight of the policy's priors against values that are scaled from 0 to 1."""
    noise: float = Field(default=0.25, ge=0, le=1)
    """The share of Dirichlet noise in the priors at the root."""
    self_play: bool | None = None
    """Play both sides, and not against the game's own opponent. By default wherever the game has `to_play`."""
    td_lambda: float = Field(default=0.8, ge=0, le=1)
    """λ of the value's targets: 1 takes the rewards that followed, and 0 the next search's estimate."""
    rollout_steps: PositiveInt = 512
    """Steps that are played, over all the copies, between two rounds of updates."""
    window: PositiveInt = 10_000
    """The latest steps that are learned from."""
    batch_size: PositiveInt = 256
    """Steps in one update."""
    steps_per_update: PositiveFloat = 12.0
    """Environment steps for each gradient update."""

    @property
    def steps_per_rollout(self) -> int:
        return self.rollout_steps

    @property
    def steps_per_round(self) -> int:
        return self.rollout_steps

    def plays_itself(self, env: gym.Env) -> bool:
        """Decide on self-play, and refuse what cannot be searched as asked."""
        if self.processes or isinstance(env.unwrapped, FirstCopy):
            raise IrlkitError(
                "The search copies environments, so it takes neither --processes nor a VectorEnv."
            )
        if self.self_play and not is_for_two(env):
            raise IrlkitError(
                "--self-play needs a game for two, whose attribute `to_play` says whose move it is."
            )
        if self.self_play is False and is_for_two(env) and not env.has_wrapper_attr("self_play"):
            raise IrlkitError("This game has no opponent of its own, so leave --self-play on.")
        return is_for_two(env) if self.self_play is None else self.self_play


class AlphaZeroOptions(FitOptions, SearchOptions, SelectionOptions):
    steps: NonNegativeInt = SOLVERS["alphazero"].default_steps
    """A ceiling on environment steps, all of them counted."""

    def check(self, demos: Demos, task: Task | None) -> None:
        assert task
        with task.make() as env:
            self.plays_itself(env)


def value_targets(batch: Batch, rewards: np.ndarray, discount: float, td_lambda: float) -> np.ndarray:
    """Gₜ = rₜ ± γ ((1 − λ) Vₜ₊₁ + λ Gₜ₊₁), where V is the search's value, and the sign is − if the turn passes.

    Where a time limit or the rollout's end cuts an episode off, the search's Q of the last move stands in.
    """
    players, values, q_taken = (batch.extras[name] for name in ("player", "value", "q_taken"))
    targets, following = np.zeros(len(batch)), dict[int, int]()
    for t, episode in reversed(list(enumerate(batch.episodes.tolist()))):
        if (u := following.get(episode)) is None:
            targets[t] = rewards[t] if batch.terminated[t] else q_taken[t]
        else:
            sign = 1 if players[u] == players[t] else -1
            targets[t] = rewards[t] + sign * discount * ((1 - td_lambda) * values[u] + td_lambda * targets[u])
        following[episode] = t
    return targets


class _Window:
    """The latest rows of some columns."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.columns: Leaves = {}

    def add(self, rows: Leaves) -> None:
        self.columns = take(
            concatenate([self.columns, rows] if self.columns else [rows]), slice(-self._size, None)
        )

    def state_dict(self) -> State:
        return self.columns

    def load_state_dict(self, state: State) -> None:
        self.columns = state


class SearchLearner(Learner):
    """Acts by searching from the present state of each of `envs`, and learns from those searches."""

    Options: ClassVar[type[SearchOptions]] = SearchOptions
    options: SearchOptions
    transient = ("network",)  # The guide holds it.

    def __init__(
        self,
        envs: list[gym.Env],
        options: SearchOptions,
        reward: Reward | None,
        self_play: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(envs[0].observation_space, envs[0].action_space, options, **kwargs)
        self._copiers, self._reward = [EnvCopier(env, self.rng) for env in envs], reward
        self.guide = PolicyValueNetwork(self.network, options.discount, self_play).to(self.device)
        self.optimizer = torch.optim.Adam(self.guide.parameters(), fused=True)
        self.follow_schedule(self.optimizer)
        self._obs, self._targets = _Window(options.window), _Window(options.window)

    def act(self, obs: Leaves, starts: np.ndarray) -> tuple[Leaves, Leaves]:
        """Draw each move in proportion to its visits."""
        options = self.options
        trees = [
            Tree(copier, take(without_mask(obs), row), self._reward, self.discount)
            for row, copier in enumerate(self._copiers)
        ]
        with forked_global_rngs(int(self.rng.integers(2**32))):
            search(trees, self.guide, options.simulations, options.exploration, (options.noise, self.rng))
        visits, q_values = np.zeros((2, len(trees), mask_width(self.network.action_space)))
        roots = [tree.root for tree in trees]
        for row, root in enumerate(roots):
            visits[row, root.actions], q_values[row, root.actions] = root.visits, root.q_values
        moves = (visits / self.rng.exponential(size=visits.shape)).argmax(1)
        return self.network.actions({"": torch.from_numpy(moves).to(self.device)}), {
            "visits": (visits / options.simulations).astype(np.float32),
            "value": np.array([root.q_values[root.best] for root in roots]),
            "q_taken": q_values[np.arange(len(moves)), moves],
            "player": np.array([root.player for root in roots]),
        }

    def update(self, batch: Batch, progress: float, reward: Reward | None = None) -> Metrics:
        self.progress, options = progress, self.options
        self.update_obs_statistics(batch.obs)
        rewards = relabel(batch, reward, self.discount)
        new_returns = value_targets(batch, rewards, self.discount, options.td_lambda).astype(np.float32)
        self._obs.add(batch.obs)
        self._targets.add({"visits": batch.extras["visits"], "returns": new_returns})
        targets = as_tensors(self._targets.columns, self.device)
        self.guide.rescale(targets["returns"])
        returns = (targets["returns"] - self.guide.mean) / self.guide.scale
        updates = max(1, round(len(batch) / options.steps_per_update))
        for rows in self.rng.integers(row_count(targets), size=(updates, options.batch_size)):
            logits, values = self.guide(as_tensors(take(self._obs.columns, rows), self.device))
            policy_loss = functional.cross_entropy(logits, targets["visits"][rows])
            value_loss = functional.mse_loss(values, returns[rows])
            minimize(self.optimizer, policy_loss + value_loss)
        return {"policy_loss": policy_loss.item(), "value_loss": value_loss.item()}

    def policy(self) -> PolicyWithValue:
        return PolicyWithValue(copy.deepcopy(self.guide).cpu())


class ExpertIteration(DeepRL):
    learner: SearchLearner

    def __init__(self, task: Task, options: Any, reward: Reward | None, init: Policy | None) -> None:
        collector = Collector(task, options.steps, options.seed, options.envs, local=True)
        self._self_play = options.plays_itself(collector.env)
        start = None if init is None else _network_to_start_from(init, collector)
        learner = SearchLearner(
            collector.local_envs,
            options,
            reward,
            self._self_play,
            seed=options.seed,
            device=options.device,
            start=start,
        )
        if isinstance(init, PolicyWithValue):
            learner.guide.load_state_dict(init.guide.state_dict())
        # Returns say nothing of a player who plays both sides.
        super().__init__(collector, learner, reward, options, "last" if self._self_play else options.keep)

    def step(self) -> Metrics:
        with ExitStack() as switches:  # One of the copies may be the user's own environment.
            for env in self.collector.local_envs:
                if env.has_wrapper_attr("self_play"):
                    switches.callback(set_self_play, env, env.get_wrapper_attr("self_play"))
                    set_self_play(env, self._self_play)
            return super().step()


class AlphaZero(ExpertIteration):
    Options = AlphaZeroOptions

    def __init__(self, problem: Problem, options: AlphaZeroOptions) -> None:
        assert problem.task
        network = clone(problem.transitions, options, "plain", options, problem.resumes)
        super().__init__(problem.task, options, None, NeuralPolicy(network))


def _network_to_start_from(init: Policy, collector: Collector) -> PolicyNetwork:
    network = network_of(init)
    if network is None or init.has_memory or network.style != "plain":
        raise IrlkitError("--init needs a policy network without a memory, as from bc, ppo or alphazero.")
    for own, other in zip((init.observation_space, init.action_space), collector.spaces, strict=True):
        if problem := mismatch_either_way(own, other):
            raise IrlkitError(f"The policy of --init does not fit the environment: {problem}.")
    return copy.deepcopy(network)
