"""Episodes of mixed quality, from a simulator or a model, for rewards to be compared on."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from irlkit.data.batch import Batch
from irlkit.data.demos import Demos
from irlkit.data.episode import Episode
from irlkit.data.schema import Schema
from irlkit.data.spaces import Leaves, scalar_count, unflatten
from irlkit.envs.task import Task, longest_episode
from irlkit.models.policy import Policy, RandomPolicy
from irlkit.models.reward import Reward, relabel
from irlkit.progress import progress_bar
from irlkit.rollout import episode_seeds, opened, run_in_waves
from irlkit.tabular.fitted_model import FittedModel
from irlkit.tabular.policy import TabularPolicy, choose

_STEPS_A_KIND, _NUMBERS_A_KIND = 6000, 2**24
_FEWEST, _MOST = 6, 40
_AT_ONCE = 10
_NUMBERS_AT_ONCE = 2**22


@dataclass(frozen=True)
class Disturbance:
    chance: float
    """That the action is a random one."""
    held_for: int = 1
    """Steps for which that is kept up."""


NONE = Disturbance(0)
PERTURBED = {"slightly perturbed": Disturbance(0.2), "perturbed": Disturbance(0.5)}
AIMLESS = {"random": Disturbance(1), "persistently random": Disturbance(1, held_for=25)}


class Disturbed(Policy):
    def __init__(self, policy: Policy, disturbance: Disturbance) -> None:
        super().__init__(policy.observation_space, policy.action_space)
        self._policy, self._disturbance = policy, disturbance
        self._random = RandomPolicy(policy.observation_space, policy.action_space)

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self._policy.seed(seed)
        self._random.seed(seed)

    def act(
        self, observations: Leaves, state: Any, starts: np.ndarray, deterministic: bool
    ) -> tuple[Leaves, Any]:
        wild: Leaves
        inner, time, wild = state or (None, 0, {})
        if time % self._disturbance.held_for == 0:
            wild, _ = self._random.act(observations, None, starts, False)
        if self._disturbance.chance == 1:
            return wild, (None, time + 1, wild)
        actions, inner = self._policy.act(observations, inner, starts, deterministic)
        rows = self.rng.random(len(starts)) < self._disturbance.chance
        for path, array in actions.items():
            array[rows] = wild[path][rows]
        return actions, (inner, time + 1, wild)


class Stage(ABC):
    """Plays one episode against each of `shown`: from the same start where that can be had, and no longer."""

    def __init__(self, shown: Demos | None, schema: Schema, longest: int, seed: int) -> None:
        self.schema, self._seed = schema, seed
        usual = longest if shown is None else max(shown.lengths.mean(), min(longest, 200))
        count = int(np.clip(_STEPS_A_KIND // usual, _FEWEST, _MOST))
        longest = min(
            longest, _STEPS_A_KIND // 3, _NUMBERS_A_KIND // scalar_count(schema.observation_space) // count
        )
        self.horizons = np.full(count, max(longest, 2))
        self.shown = shown and shown[np.arange(count) % len(shown)]
        if self.shown:
            cut_off = ~self.shown.table["terminated"]
            self.horizons[cut_off] = np.minimum(self.horizons, self.shown.lengths)[cut_off]

    @abstractmethod
    def play(
        self, policy: Policy | None, disturbance: Disturbance = NONE, deterministic: bool = True
    ) -> Demos:
        """None is a random policy."""

    def mixed(self, policy: Policy | None) -> dict[str, Demos]:
        """From the policy as it is, down to no skill at all."""
        kinds = AIMLESS if policy is None else {"unperturbed": NONE} | PERTURBED | AIMLESS
        played = {}
        with progress_bar("Playing rivals", len(kinds)) as advance:
            for kind, disturbance in kinds.items():
                played[kind] = self.play(policy, disturbance)
                advance()
        return played


class Simulator(Stage):
    def __init__(self, task: Task, shown: Demos | None, seed: int) -> None:
        with task.make() as env:
            super().__init__(
                shown, Schema(env.observation_space, env.action_space), longest_episode(env), seed
            )
        self._task, self._seeds = task, list(islice(episode_seeds(seed, "evaluate"), len(self.horizons)))
        if self.shown and self.shown.table["has_seed"].all():
            self._seeds = self.shown.table["seed"].tolist()

    def play(
        self, policy: Policy | None, disturbance: Disturbance = NONE, deterministic: bool = True
    ) -> Demos:
        policy = policy or RandomPolicy(self.schema.observation_space, self.schema.action_space)
        with opened(self._task, min(_AT_ONCE, len(self._seeds))) as envs:
            episodes = run_in_waves(
                envs,
                Disturbed(policy, disturbance) if disturbance.chance else policy,
                self._seeds,
                deterministic=deterministic,
                step_limit=int(self.horizons.max()),
            )
            usable = [each.without_unusable_rewards() for each in episodes]
        return Demos.from_episodes(usable, self.schema)


class ModelRollouts(Stage):
    """Where there is a model and no simulator. It plays tables only."""

    def __init__(self, model: FittedModel, shown: Demos, seed: int) -> None:
        index, self._model = model.index, model
        super().__init__(
            shown, Schema(index.observation_space, index.action_space), 4 * shown.lengths.max(), seed
        )
        assert self.shown
        steps = self.shown.transitions()
        self._starts = index.states(steps[steps.time == 0].obs)

    def play(
        self, policy: Policy | None, disturbance: Disturbance = NONE, deterministic: bool = True
    ) -> Demos:
        assert isinstance(policy, TabularPolicy | None)
        uniform, rng = self._model.mdp.uniform_policy, np.random.default_rng(self._seed)
        table = uniform if policy is None else policy.probabilities
        if policy is not None and deterministic:
            table = np.eye(uniform.shape[1])[policy.greedy]
        table = ((1 - disturbance.chance) * table + disturbance.chance * uniform).reshape(-1, *uniform.shape)
        episodes = [
            self._episode(table, *each, rng) for each in zip(self._starts, self.horizons, strict=True)
        ]
        return Demos.from_episodes(episodes, self.schema)

    def _episode(self, table: np.ndarray, start: int, horizon: int, rng: np.random.Generator) -> Episode:
        mdp, index, matrix = self._model.mdp, self._model.index, self._model.mdp.transitions
        slots: list[int] = []
        states, ended = [start], False
        while len(slots) < horizon and not ended:
            now = min(len(slots), len(table) - 1)
            slots.append(choose(table[now][states[-1:]], rng)[0])
            entries = slice(*matrix.indptr[states[-1] * mdp.n_actions + slots[-1] :][:2])
            state = states[-1]
            if entries.stop > entries.start:
                state = matrix.indices[entries][choose(matrix.data[None, entries], rng)[0]]
            ended = bool(mdp.is_terminal[state])
            states.append(state if state < index.n_states else states[-1])
        visited = np.array(states)
        return Episode(
            unflatten(index.observation_space, index.observations(visited)),
            unflatten(index.action_space, index.actions(visited[:-1], np.array(slots))),
            terminated=ended,
            truncated=not ended,
        )


def in_batches(demos: Demos) -> list[Batch]:
    """Its steps, in pieces that are small enough for a network."""
    steps, size = (
        demos.transitions(),
        max(1, _NUMBERS_AT_ONCE // max(64, scalar_count(demos.observation_space))),
    )
    return [steps[start : start + size].batch() for start in range(0, len(steps), size)]


def rewards_on(reward: Reward, batches: list[Batch]) -> np.ndarray:
    """For each step, with nothing for how episodes end."""
    return np.concatenate([relabel(batch, reward, discount=0) for batch in batches])
