"""Answers that need no person: those of a scripted teacher, and the ranking of a clone under rising noise."""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from irlkit.data.batch import Batch
from irlkit.data.comparisons import ANSWERS, Comparisons
from irlkit.data.demos import Demos
from irlkit.data.episode import Episode
from irlkit.data.schema import Schema
from irlkit.data.spaces import Leaves, concatenate, row_count, take, unflatten
from irlkit.envs.user_code import import_object
from irlkit.errors import IrlkitError, user_code_errors
from irlkit.models.policy import ActionNoise, NoisyPolicy, Policy
from irlkit.rl.collector import Collector
from irlkit.rollout import episode_seeds

Teacher = Callable[[Episode, Episode], str]

NOISE_LEVELS = (0.0, 0.25, 0.5, 0.75, 1.0)
_MOST_EPISODES = 20
"""At each level."""


def by_true_reward(a: Episode, b: Episode) -> str:
    if not np.isfinite(lead := a.total_reward - b.total_reward):
        raise IrlkitError(
            "--teacher reward answers from the environment's reward, and that is not a finite number."
        )
    return "tie" if lead == 0 else "a" if lead > 0 else "b"


def find_teacher(source: Any) -> Teacher:
    teacher = import_object(source) if isinstance(source, str) and ":" in source else source
    if source != "reward" and not callable(teacher):
        raise IrlkitError(
            f"There is no teacher {source!r:.60}. Give reward, or file.py:function. To answer yourself, use "
            "`irlkit compare`."
        )
    return by_true_reward if source == "reward" else teacher


def ask(
    teacher: Teacher, demos: Demos, pairs: Comparisons, errors: float, rng: np.random.Generator
) -> Comparisons:
    """Return the pairs with the teacher's answers, of which a share `errors` is flipped."""
    steps, preferred = demos.transitions(), []
    for firsts, lengths in zip(demos.step_offsets[pairs.episodes] + pairs.starts, pairs.lengths, strict=True):
        a, b = (
            _as_episode(steps[first : first + length].batch(), demos.schema)
            for first, length in zip(firsts, lengths, strict=True)
        )
        with user_code_errors("the teacher"):
            answer = teacher(a, b)
        if not isinstance(answer, str) or answer not in ANSWERS:
            raise IrlkitError(f'The teacher must return "a", "b" or "tie", not {answer!r:.60}.')
        preferred.append(ANSWERS[answer])
    is_mistaken = rng.random(len(pairs)) < errors
    return replace(pairs, preferred=np.where(is_mistaken, 1 - np.array(preferred), preferred))


def with_endings_held(
    batch: Batch, schema: Schema, actions: Leaves, steps: int, rng: np.random.Generator
) -> Demos:
    """Return a batch's episodes. One that terminates goes on for `steps` in its final state, with no reward.

    So a segment that reaches an ending is as long as any other, and the answer says what that ending is worth.
    """
    order, episodes = np.argsort(batch.episodes, kind="stable"), []
    for rows in np.split(order, np.flatnonzero(np.diff(batch.episodes[order])) + 1):
        own = batch[rows]
        if own.terminated[-1]:
            held = own[np.full(steps, -1)]
            idle = take(actions, rng.integers(row_count(actions), size=steps))
            held = replace(held, obs=held.next_obs, actions=idle, rewards=np.zeros(steps))
            own = Batch.concatenate([own, held])
        episodes.append(_as_episode(own, schema))
    return Demos.from_episodes(episodes, schema)


def _as_episode(batch: Batch, schema: Schema) -> Episode:
    obs = concatenate([batch.obs, take(batch.next_obs, [-1])])
    return Episode(
        unflatten(schema.observation_space, obs),
        unflatten(schema.action_space, batch.actions),
        batch.rewards,
        terminated=bool(batch.terminated[-1]),
    ).without_unusable_rewards()


def ranked_by_noise(clone: Policy, collector: Collector, steps: int, seed: int) -> tuple[Demos, np.ndarray]:
    """Play the clone under rising noise for about so many steps, and score each episode by how little noise it had."""
    if (steps_a_level := steps // len(NOISE_LEVELS)) < collector.cost(1, 1):
        raise IrlkitError("There are too few steps to play the clone at each level of noise. Raise --steps.")
    seeds = episode_seeds(seed, "train")
    episodes: list[Episode] = []
    scores: list[float] = []
    for level in NOISE_LEVELS:
        played = collector.play(
            NoisyPolicy(clone, ActionNoise(level)), islice(seeds, _MOST_EPISODES), steps_a_level
        )
        episodes += map(Episode.without_rewards, played)
        scores += [-level] * len(played)
    return Demos.from_episodes(episodes, collector.schema), np.array(scores)
