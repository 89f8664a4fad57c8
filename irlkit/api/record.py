"""record: an expert's episodes in an environment."""

import copy
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import gymnasium as gym
import numpy as np
from cyclopts import Parameter
from gymnasium.spaces import Box, Space
from pydantic import Field, NonNegativeInt, PositiveInt

from irlkit.data.demos import Demos
from irlkit.data.episode import Episode
from irlkit.data.schema import Schema
from irlkit.data.spaces import flatten, leaves, unflatten
from irlkit.data.store import Writer, load_demos
from irlkit.envs.task import EnvLike, Task, TaskOptions, as_task, longest_episode
from irlkit.envs.wrappers import with_masks
from irlkit.errors import IrlkitError, warn
from irlkit.experts import ExpertLike, open_expert
from irlkit.files import DEMOS, PathLike, check_output
from irlkit.models.policy import Policy
from irlkit.options import Input, KeyValues, describe_input
from irlkit.progress import progress_bar
from irlkit.rollout import (
    DiscardEpisode,
    Intervention,
    StopRecording,
    episode_seeds,
    run_episodes,
)
from irlkit.runs.run import AGGREGATED
from irlkit.training.algorithm import ExpertOptions

MAX_REJECTIONS = 200
"""Episodes in a row below the minimum return before giving up."""


class RecordOptions(TaskOptions, ExpertOptions):
    """The options of `record`, in Python and on the command line."""

    expert: Input = "builtin"
    """builtin, random, keyboard, a planner (lqr, ilqr, collocation, cem, mcts), a run folder, an SB3 .zip,
    module:name or file.py:name."""
    keys: Annotated[KeyValues, Parameter(group="Keyboard")] = None
    """The keyboard's key map, like left=0 none=1 right=2."""
    planner: Annotated[KeyValues, Parameter(group="Planners")] = None
    """A planner's options, like horizon=40."""
    episodes: PositiveInt = 10
    """How many to record; with --append, how many more."""
    seed: NonNegativeInt | None = None
    """The seed from which the episodes' seeds are drawn. By default 0, or a new one with --append."""
    append: bool = False
    """Add to the file if it exists."""
    force: bool = False
    """Replace the file if it exists."""
    noise: float = Field(default=0.0, ge=0, le=1)
    """Gaussian noise of this share of half the actions' range or, for discrete actions, the probability of a
    random one. The expert's own choice is stored too."""
    min_return: float | None = Field(default=None, allow_inf_nan=True)
    """Record again any episode whose return is lower."""
    stochastic: bool = False
    """Sample a network's actions rather than taking the likeliest."""


def record(
    env: EnvLike,
    expert: ExpertLike = "builtin",
    episodes: int = 10,
    *,
    out: PathLike | None = None,
    deterministic: bool = True,
    **options: object,
) -> Demos:
    """Record an expert. With `out`, each episode is safe on disk as it ends, and the whole file is returned.

    Args:
        env: A Gymnasium id, a `Task` or an environment.
        expert: builtin, random, keyboard, a planner (lqr, ilqr, collocation, cem, mcts), a run folder, an SB3 .zip,
            module:function or file.py:function. Also a function, a run, or anything with SB3's `predict`.
        episodes: How many to record; with append, how many more.
        out: The demonstrations file.
        deterministic: False is the same as `stochastic=True`, in the words of `predict`.
        options: The flags of `irlkit record --help`, with underscores. `env_kwargs`, `keys` and `planner` are dicts.
            `reward` may also be a run or a `Reward`, and `dynamics` a `Demos`.
    """
    settings = RecordOptions.checked(
        {"expert": expert, "episodes": episodes, "stochastic": not deterministic} | options
    )
    if settings.append and out is None:
        raise IrlkitError("There is no file to append to. Give `out`.")
    if out and not settings.append:
        # A run that is read brings its own demonstrations.
        reads = [each for path in settings.input_paths() if path for each in (path, path / AGGREGATED)]
        check_output(out, DEMOS, force=True, reads=reads)
    task = as_task(settings.apply(env) or env)
    recorded: list[Demos] = []
    with ExitStack() as stack:
        simulator = stack.enter_context(_env_for(task, settings))
        schema = Schema(simulator.observation_space, simulator.action_space, task.to_json())
        store = recorded.append
        if out:
            store = stack.enter_context(Writer(out, schema, append=settings.append, force=settings.force)).add
        policy = stack.enter_context(open_expert(simulator, settings))
        attempts = _attempts(
            simulator, policy, _new_seeds(settings, out), settings.noise, not settings.stochastic
        )
        advance = stack.enter_context(progress_bar("Recording", settings.episodes))
        name, count = describe_input(expert) or "", 0
        for episode in islice(_good_enough(attempts, settings.min_return), settings.episodes):
            demos = Demos.from_episodes([replace(episode, expert=name)], schema)
            store(demos)
            count += 1
            advance(1, f"return {demos.mean_return:.1f}")
    if not count:
        raise IrlkitError("The recording stopped before an episode was finished, so nothing was written.")
    return load_demos(out) if out else Demos.concatenate(recorded)


@contextmanager
def expert_session(task: Task, options: ExpertOptions) -> Iterator[tuple[gym.Env, Policy]]:
    """Open an environment of the task, and the expert for it."""
    with _env_for(task, options) as env, open_expert(env, options) as expert:
        yield env, expert


def _env_for(task: Task, options: ExpertOptions) -> gym.Env:
    return with_masks(task.make("rgb_array" if options.expert == "keyboard" else None))


def record_steps(task: Task, options: ExpertOptions, steps: int, seed: int, ceiling: int) -> Demos:
    """Record whole episodes until there are `steps` steps. An episode is cut short only at `ceiling` steps in all."""
    name = describe_input(options.expert) or ""
    seeds = episode_seeds(seed, "record")
    episodes, taken = [], 0
    with expert_session(task, options) as (env, expert), progress_bar("Recording", steps) as advance:
        schema = Schema(env.observation_space, env.action_space, task.to_json())
        while taken < steps:
            limit = min(ceiling - taken, longest_episode(env))
            if (episode := next(_attempts(env, expert, seeds, 0, True, limit), None)) is None:
                break
            episodes.append(
                replace(episode.without_unusable_rewards(), expert=name, expert_actions=episode.actions)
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
        disturb = _action_noise(env.action_space, noise, seed)
        try:
            (episode,) = run_episodes(
                [env],
                policy,
                [seed],
                deterministic=deterministic,
                intervene=disturb,
                strict=True,
                step_limit=limit,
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


def _new_seeds(options: RecordOptions, out: PathLike | None) -> Iterator[int]:
    """Yield episode seeds, skipping those already in a file that is appended to."""
    used = set()
    if options.append and out and Path(out).exists():
        table = load_demos(out).table
        used = set(table["seed"][table["has_seed"]].tolist())
    default = secrets.randbits(32) if options.append else 0
    seeds = episode_seeds(default if options.seed is None else options.seed, "record")
    return (seed for seed in seeds if seed not in used)


def _action_noise(space: Space, level: float, seed: int) -> Intervention | None:
    """Disturb actions, so that the demonstrations show how the expert recovers. An unbounded range counts as 2."""
    if level == 0:
        return None
    rng = np.random.default_rng([seed, 1])
    sampler = copy.deepcopy(space)
    sampler.seed(int(rng.integers(2**31)))

    def disturb(action: object) -> Any:
        arrays, random = flatten(space, action), flatten(space, sampler.sample())
        for path, leaf in leaves(space).items():
            if isinstance(leaf, Box) and leaf.low.dtype.kind == "f":
                half_range = np.where(
                    leaf.bounded_below & leaf.bounded_above, leaf.high / 2 - leaf.low / 2, 1.0
                )
                arrays[path] = np.clip(arrays[path] + rng.normal(0, level * half_range), leaf.low, leaf.high)
            elif rng.random() < level:
                arrays[path] = random[path]
        return unflatten(space, arrays)

    return disturb
