"""record: an expert's episodes, into memory or a file."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym

from irlkit.data.demos import Demos
from irlkit.data.episode import Episode
from irlkit.data.schema import Schema
from irlkit.data.store import Writer, load_demos
from irlkit.envs.task import EnvLike, Task, as_task, longest_episode
from irlkit.errors import IrlkitError, warn
from irlkit.experts import ExpertLike, open_expert
from irlkit.experts.noise import action_noise
from irlkit.files import PathLike
from irlkit.models.policy import Policy
from irlkit.options import describe_input
from irlkit.progress import progress_bar
from irlkit.rollout import DiscardEpisode, StopRecording, episode_seeds, run_episodes
from irlkit.training.algorithm import ExpertOptions

MAX_REJECTIONS = 200
"""Episodes in a row below the minimum return before giving up."""


def record(
    env: EnvLike,
    expert: ExpertLike = "builtin",
    episodes: int = 10,
    *,
    out: PathLike | None = None,
    seed: int | None = None,
    append: bool = False,
    force: bool = False,
    noise: float = 0.0,
    min_return: float | None = None,
    deterministic: bool = True,
    vecnormalize: PathLike | None = None,
    trust: bool = False,
    keys: Mapping[str, Any] | None = None,
    speed: float = 1.0,
    planner: Mapping[str, Any] | None = None,
    reward: Any = None,
    dynamics: Demos | PathLike | None = None,
) -> Demos:
    """Record an expert. With `out`, each episode is safe on disk as it ends, and the whole file is returned.

    Args:
        env: A Gymnasium id, a `Task` or an environment.
        expert: builtin, random, keyboard, a planner (lqr, ilqr, cem, mcts), a run folder, an SB3 .zip,
            module:function or file.py:function. From Python also a function, a run, or anything with SB3's `predict`.
        episodes: How many to record; with append, how many more.
        out: The demonstrations file.
        seed: Decides the episodes' seeds. By default 0, or a new one when appending.
        append: Add to the file if it exists.
        force: Replace the file if it exists.
        noise: Disturb actions: Gaussian noise of this share of half their range or, where they are
            discrete, a random one with this probability. The expert's own choice is stored too.
        min_return: Record again any episode whose return is lower.
        deterministic: Take a network's likeliest action rather than sampling.
        vecnormalize: An SB3 expert's VecNormalize file, or "none".
        trust: Let SB3 unpickle a zip that cannot be read otherwise. This runs code from the file.
        keys: The keyboard's key map.
        speed: The keyboard's starting speed, as a multiple of real time.
        planner: A planner's options, such as its horizon.
        reward: A run or a `Reward` for the planner to plan for, in place of the environment's.
        dynamics: Demonstrations from which cem learns a network to plan on, in place of the simulator.
    """
    if episodes < 1:
        raise IrlkitError(f"The number of episodes must be at least 1, not {episodes}.")
    if append and out is None:
        raise IrlkitError("There is no file to append to. Give `out`.")
    if seed is None:
        seed = secrets.randbits(32) if append else 0
    task, name = as_task(env), describe_input(expert) or ""
    given = {"expert": expert, "vecnormalize": vecnormalize, "trust": trust, "keys": keys, "speed": speed}
    options = ExpertOptions.checked(given | {"planner": planner, "reward": reward, "dynamics": dynamics})
    with ExitStack() as stack:
        simulator, policy = stack.enter_context(expert_session(task, options))
        schema = Schema(simulator.observation_space, simulator.action_space, task.to_json())
        kept: list[Demos] = []
        keep = (
            stack.enter_context(Writer(out, schema, append=append, force=force)).add if out else kept.append
        )
        used = _seeds_in(out) if append and out else set()
        seeds = (candidate for candidate in episode_seeds(seed, "record") if candidate not in used)
        attempts = _attempts(simulator, policy, seeds, noise, deterministic)
        advance = stack.enter_context(progress_bar("Recording", episodes))
        count = 0
        for count, episode in enumerate(_good_enough(attempts, min_return), start=1):
            demos = Demos.from_episodes([replace(episode, expert=name)], schema)
            keep(demos)
            advance(1, f"return {demos.mean_return:.1f}")
            if count == episodes:
                break
    if not count:
        raise IrlkitError("The recording stopped before an episode was finished, so nothing was written.")
    return load_demos(out) if out else Demos.concatenate(kept)


@contextmanager
def expert_session(task: Task, options: ExpertOptions) -> Iterator[tuple[gym.Env, Policy]]:
    with (
        task.make("rgb_array" if options.expert == "keyboard" else None) as env,
        open_expert(env, options) as expert,
    ):
        yield env, expert


def record_steps(task: Task, options: ExpertOptions, steps: int, seed: int, ceiling: int) -> Demos:
    """Whole episodes until there are that many steps. Only the ceiling cuts one short."""
    episodes, name, seeds = [], describe_input(options.expert) or "", episode_seeds(seed, "record")
    with expert_session(task, options) as (env, expert), progress_bar("Recording", steps) as advance:
        schema, taken = Schema(env.observation_space, env.action_space, task.to_json()), 0
        while taken < steps:
            limit = min(ceiling - taken, longest_episode(env))
            if (episode := next(_attempts(env, expert, seeds, 0, True, limit), None)) is None:
                break
            episodes.append(
                replace(
                    episode.without_unusable_rewards(),
                    expert=name,
                    expert_actions=episode.actions,
                )
            )
            taken += len(episode)
            advance(len(episode))
    return Demos.from_episodes(episodes, schema)


def _attempts(
    env: gym.Env,
    policy: Policy,
    seeds: Iterator[int],
    noise: float,
    deterministic: bool,
    limit: int | None = None,
) -> Iterator[Episode]:
    for seed in seeds:
        disturb = action_noise(env.action_space, noise, seed)
        try:
            (episode,) = run_episodes(
                [env], policy, [seed], deterministic=deterministic, intervene=disturb, step_limit=limit
            )
        except DiscardEpisode:
            continue
        except StopRecording:
            return
        policy.take_in(episode)
        yield episode


def _good_enough(attempts: Iterator[Episode], min_return: float | None) -> Iterator[Episode]:
    rejected: list[float] = []
    for episode in attempts:
        total = episode.total_reward
        if min_return is None or total >= min_return:
            rejected.clear()
            yield episode
            continue
        warn(f"Episodes that return less than {min_return:g} are being recorded again.")
        rejected.append(total)
        if len(rejected) == MAX_REJECTIONS:
            raise IrlkitError(
                f"{MAX_REJECTIONS} episodes in a row returned less than {min_return:g}; the best was "
                f"{max(rejected):g}. Lower --min-return."
            )


def _seeds_in(path: PathLike) -> set[int]:
    if not Path(path).exists():
        return set()
    table = load_demos(path).table
    return set(table["seed"][table["has_seed"]].tolist())
