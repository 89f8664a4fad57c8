"""A policy's return, beside the expert's and a random policy's."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from irlkit.data.schema import Schema
from irlkit.envs.task import EnvLike, Task, as_task, check_fits, choose_task
from irlkit.errors import IrlkitError, warn
from irlkit.evaluation.candidates import PolicyLike, loaded, policy_in
from irlkit.evaluation.replay import record_gif
from irlkit.evaluation.rollouts import N_ENVS, n_envs_for
from irlkit.files import PathLike, refuse_overwrite
from irlkit.models.policy import Policy, RandomPolicy
from irlkit.progress import progress_bar
from irlkit.rollout import episode_seeds, opened, run_in_waves
from irlkit.runs.run import Run
from irlkit.versions import SIMULATORS, installed_versions

_RANDOM_STEPS = 50_000  # A random policy can wander for very long.


@dataclass(frozen=True, eq=False)
class Evaluation:
    env: str
    episodes: pd.DataFrame
    """One row an episode: seed, return, length, terminated."""
    random_return: float
    expert_return: float | None
    """The demonstrations' mean return, if they have rewards and are of this task."""

    @property
    def mean_return(self) -> float:
        return float(self.episodes["return"].mean())

    @property
    def interval(self) -> tuple[float, float] | None:
        """Student's 95% interval for the mean."""
        returns = self.episodes["return"]
        if len(returns) < 2:
            return None
        half_width = float(stdtrit(len(returns) - 1, 0.975) * returns.sem())
        return self.mean_return - half_width, self.mean_return + half_width

    @property
    def normalised_score(self) -> float | None:
        """0 for the random policy and 1 for the expert. None unless the expert beats random."""
        if self.expert_return is None or self.expert_return <= self.random_return:
            return None
        return (self.mean_return - self.random_return) / (self.expert_return - self.random_return)

    def to_dict(self) -> dict[str, Any]:
        return {
            "env": self.env,
            "episodes": len(self.episodes),
            "mean_return": self.mean_return,
            "interval": self.interval,
            "mean_length": float(self.episodes["length"].mean()),
            "normalised_score": self.normalised_score,
            "expert_return": self.expert_return,
            "random_return": self.random_return,
        }


def evaluate(
    run: PolicyLike,
    env: EnvLike | None = None,
    episodes: int = 50,
    *,
    seed: int = 0,
    deterministic: bool = True,
    expert_return: float | None = None,
    gif: PathLike | None = None,
    force: bool = False,
) -> Evaluation:
    """Play a run's policy, and a random one from the same starts.

    Args:
        run: A run or its folder, a `Policy`, a Stable-Baselines3 model, or a function of one observation.
        env: The environment; by default the run's own.
        episodes: How many to play.
        seed: Decides the episodes' starts, which are never those that `record` uses.
        deterministic: Take the likeliest action rather than sampling.
        expert_return: The return that scores 1; by default the demonstrations' mean.
        gif: Where to save an animation of the first episode.
        force: Replace the GIF if it exists.
    """
    if episodes < 1:
        raise IrlkitError(f"The number of episodes must be at least 1, not {episodes}.")
    if gif is not None:
        refuse_overwrite(Path(gif), force)
    source = loaded(run)
    fitted = source if isinstance(source, Run) else None
    task = choose_task(env, fitted.schema) if fitted else None if env is None else as_task(env)
    if task is None:
        raise IrlkitError("There is no environment to play in. Name one with --env.")
    seeds = list(islice(episode_seeds(seed, "evaluate"), episodes))
    with opened(task, min(episodes, N_ENVS)) as envs:
        policy = policy_in(source, Schema(envs[0].observation_space, envs[0].action_space))
        check_fits(
            Schema(policy.observation_space, policy.action_space),
            envs[0],
            "the run" if fitted else "the policy",
        )
        if gif is not None:
            record_gif(task, policy, seeds[0], deterministic, Path(gif))
        ours = _play("Evaluating", envs[: n_envs_for(policy)], policy, seeds, deterministic)
        baseline = RandomPolicy(envs[0].observation_space, envs[0].action_space)
        random = _play("Random policy", envs, baseline, seeds, enough_steps=_RANDOM_STEPS)
    if expert_return is None and fitted:
        expert_return = _demonstrated_return(fitted, task)
    return Evaluation(task.id, ours, float(random["return"].mean()), expert_return)


def _play(
    title: str,
    envs: Any,
    policy: Policy,
    seeds: list[int],
    deterministic: bool = True,
    enough_steps: float = np.inf,
) -> pd.DataFrame:
    rows = []
    with progress_bar(title, len(seeds)) as advance:
        for episode in run_in_waves(envs, policy, seeds, deterministic=deterministic):
            rows.append((episode.seed, episode.total_reward, len(episode), episode.terminated))
            advance()
            if len(rows) % len(envs) == 0 and sum(row[2] for row in rows) >= enough_steps:
                break
    return pd.DataFrame(rows, columns=["seed", "return", "length", "terminated"])


def _demonstrated_return(run: Run, task: Task) -> float | None:
    demos = run.manifest.demos
    # What the expert earned in one task says nothing about another.
    if demos is None or run.schema.task not in (None, task.to_json()):
        return None
    for library in SIMULATORS:
        then, now = demos.versions.get(library), installed_versions().get(library)
        if then and now and then.split(".")[:2] != now.split(".")[:2]:
            warn(f"The demonstrations were made with {library} {then} and this is {now}; returns may differ.")
    return demos.mean_return
