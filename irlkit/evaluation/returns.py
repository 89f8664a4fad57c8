"""A policy's success rate and return, beside the expert's and the best trivial policy's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
from scipy.special import betaincinv, stdtrit

from irlkit.data.demos import Demos
from irlkit.data.episode import Episode
from irlkit.data.schema import Schema, task_difference
from irlkit.data.store import as_demos
from irlkit.envs.task import EnvLike, Task, check_fits, choose_task
from irlkit.envs.user_code import import_object
from irlkit.errors import IrlkitError, user_code_errors, warn
from irlkit.evaluation.animation import record_gif
from irlkit.evaluation.baselines import trivial_policies
from irlkit.evaluation.candidates import PolicyLike, loaded, policy_in
from irlkit.evaluation.context import find_demos
from irlkit.evaluation.rollouts import N_ENVS, n_envs_for
from irlkit.files import ANIMATION, PathLike, check_output
from irlkit.models.policy import Policy, RandomPolicy
from irlkit.progress import progress_bar
from irlkit.rollout import episode_seeds, opened, run_in_waves
from irlkit.runs.manifest import DemosRecord
from irlkit.runs.run import Run
from irlkit.versions import SIMULATORS, installed_versions

Measure = Callable[[Episode], float] | str
"""A function of an episode, or its name as `file.py:function`."""
Measures = Mapping[str, Measure] | Sequence[Measure]

RANDOM = "random"
_COLUMNS = ["seed", "return", "length", "terminated", "success"]
_BASELINE_STEPS = 20_000
"""A trivial policy plays no further wave of episodes after this many steps."""
_SCREENING_STEPS, _SAMPLE_EPISODES = 600, 4
_LIKE_HORIZONS = 1.1


@dataclass(frozen=True, eq=False)
class Evaluation:
    """What `evaluate` returns."""

    env: str
    episodes: pd.DataFrame
    """A row for each episode: seed, return, length, terminated, success, and the user's measures."""
    baselines: pd.DataFrame
    """The means of those columns for the random policy and, if another trivial one does better, for that."""
    expert_return: float | None
    """The demonstrations' mean return, if they have rewards and are of this task."""
    expert_measures: dict[str, float] = field(default_factory=dict)
    """The demonstrations' success rate and means of the user's measures, as far as they are known."""
    unlike_horizons: str | None = None
    """Why the expert's return cannot be compared with the policy's, if so."""

    @property
    def mean_return(self) -> float:
        return float(self.episodes["return"].mean())

    @property
    def interval(self) -> tuple[float, float] | None:
        """Student's 95% interval for the mean return."""
        return _mean_interval(self.episodes["return"])

    @property
    def success_rate(self) -> float | None:
        """None if the environment reports no success, and no function was given for it."""
        return _number(self.episodes["success"].mean())

    @property
    def success_interval(self) -> tuple[float, float] | None:
        """Clopper and Pearson's 95% interval for the success rate."""
        if self.success_rate is None:
            return None
        k, n = self.episodes["success"].sum(), len(self.episodes)
        low = betaincinv(k, n - k + 1, 0.025) if k else 0
        return float(low), float(betaincinv(k + 1, n - k, 0.975) if k < n else 1)

    @property
    def measures(self) -> pd.DataFrame:
        """A row for each of the user's measures: its mean and 95% interval, the expert's, and the trivial policy's."""
        rows = {
            name: [
                values.mean(),
                *(_mean_interval(values) or (np.nan, np.nan)),
                self.expert_measures.get(name, np.nan),
                self.baselines[name].iloc[-1],
            ]
            for name, values in self.episodes.drop(columns=_COLUMNS).items()
        }
        return pd.DataFrame.from_dict(rows, "index", float, ["mean", "low", "high", "expert", "trivial"])

    @property
    def random_return(self) -> float:
        return float(self.baselines["return"][RANDOM])

    @property
    def trivial_policy(self) -> str:
        """The name of the trivial policy with the highest return."""
        return str(self.baselines["return"].fillna(-np.inf).idxmax())

    @property
    def trivial_return(self) -> float:
        return float(self.baselines["return"].max())

    @property
    def normalised_score(self) -> float | None:
        """0 for the random policy and 1 for the expert. None unless the expert beats random over a like horizon."""
        return self.score_of(self.mean_return, self.random_return)

    @property
    def trivial_score(self) -> float | None:
        """The normalised score of the best trivial policy."""
        return self.score_of(self.trivial_return, self.random_return)

    def score_of(self, value: float, floor: float) -> float | None:
        """Place a return on the scale where `floor` is 0 and the expert is 1."""
        if self.expert_return is None or self.unlike_horizons or not self.expert_return > floor:
            return None
        return (value - floor) / (self.expert_return - floor)

    def to_dict(self) -> dict[str, Any]:
        return {
            "env": self.env,
            "episodes": len(self.episodes),
            "success_rate": self.success_rate,
            "success_interval": self.success_interval,
            "expert_success_rate": self.expert_measures.get("success"),
            "trivial_success_rate": _number(self.baselines["success"].max()),
            "mean_return": self.mean_return,
            "interval": self.interval,
            "mean_length": float(self.episodes["length"].mean()),
            "normalised_score": self.normalised_score,
            "expert_return": self.expert_return,
            "random_return": self.random_return,
            "trivial_policy": self.trivial_policy,
            "trivial_return": self.trivial_return,
            "trivial_score": self.trivial_score,
            "unlike_horizons": self.unlike_horizons,
            "measures": self.measures.to_dict("index"),
        }


def evaluate(
    run: PolicyLike,
    env: EnvLike | None = None,
    episodes: int = 50,
    *,
    seed: int = 0,
    deterministic: bool = True,
    expert_return: float | None = None,
    success: Measure | None = None,
    measures: Measures = (),
    demos: Demos | PathLike | None = None,
    gif: PathLike | None = None,
    force: bool = False,
) -> Evaluation:
    """Play a policy, and trivial policies from the same starts.

    Args:
        run: A run or its folder, a `Policy`, a Stable-Baselines3 model, or a function of one observation.
        env: The environment; by default that of the run or of `demos`.
        episodes: How many to play.
        seed: Decides the episodes' starts, which are never those that `record` uses.
        deterministic: Take the likeliest action rather than sampling.
        expert_return: The return that scores 1; by default the demonstrations' mean.
        success: A function that says whether an `Episode` succeeded. By default the environment's `info` does.
        measures: Functions from an `Episode` to a number, in a list or by name.
        demos: The expert's episodes, to stand beside the policy's; by default those that the run was fitted to.
        gif: Where to save an animation of the first episode.
        force: Replace the GIF if it exists.
    """
    if episodes < 1:
        raise IrlkitError(f"The number of episodes must be at least 1, not {episodes}.")
    if gif is not None:
        check_output(gif, ANIMATION, force=force)
    functions = named_measures(measures, success)
    source, given = loaded(run), None if demos is None else as_demos(demos)
    fitted = source if isinstance(source, Run) else None
    described = fitted or given
    task = choose_task(env, described.schema if described else None)
    if task is None:
        raise IrlkitError("There is no environment to play in. Name one with --env.")
    if fitted:
        fitted.manifest.warn_if_unfinished()

    seeds = list(islice(episode_seeds(seed, "evaluate"), episodes))
    with opened(task, min(episodes, N_ENVS)) as envs:
        policy = policy_in(source, Schema(envs[0].observation_space, envs[0].action_space))
        spaces = Schema(policy.observation_space, policy.action_space)
        check_fits(spaces, envs[0], "the run" if fitted else "the policy")
        if gif is not None:
            record_gif(task, policy, seeds[0], deterministic, Path(gif), force)
        player = _Player(envs, seeds, functions)
        table, sample = player.play("Evaluating", policy, deterministic=deterministic)
        baselines = player.baselines(sample)
    result = Evaluation(task.id, table, baselines, expert_return)
    return _beside_the_expert(result, fitted, given, task, functions)


def named_measures(
    measures: Measures, success: Measure | None = None
) -> dict[str, Callable[[Episode], float]]:
    """Import the user's functions, and name those in a list by their own names."""

    def function_of(measure: Measure) -> Callable[[Episode], float]:
        function = import_object(measure) if isinstance(measure, str) and ":" in measure else measure
        if not callable(function):
            raise IrlkitError(
                f"A measure is a function of an episode, or file.py:function, not {measure!r:.60}."
            )
        return function

    if isinstance(measures, Mapping):
        named = [(str(name), function_of(each)) for name, each in measures.items()]
    else:
        functions = map(
            function_of, [measures] if isinstance(measures, str) or callable(measures) else measures
        )
        named = [(getattr(each, "__name__", "measure"), each) for each in functions]
    names = [*_COLUMNS, *(name for name, _ in named)]
    if taken := [name for name, _ in named if names.count(name) > 1]:
        raise IrlkitError(f"The name {taken[0]!r} is taken. Give each measure a name of its own.")
    return dict(named) | ({} if success is None else {"success": function_of(success)})


def _measured(episode: Episode, functions: dict[str, Callable[[Episode], float]]) -> dict[str, Any]:
    values = [episode.seed, episode.total_reward, len(episode), episode.terminated, episode.success]
    row = dict(zip(_COLUMNS, values, strict=True))
    for name, function in functions.items():
        with user_code_errors(f"the function for {name}"):
            value = np.asarray(function(episode))
        if value.size != 1 or value.dtype.kind not in "biuf" or (name == "success" and value not in (0, 1)):
            expected = "True or False" if name == "success" else "one number"
            raise IrlkitError(
                f"The function for {name} gave {value!r:.60}, and must give {expected} for an episode."
            )
        row[name] = float(value.item())
    return row


class _Player:
    def __init__(
        self, envs: list[gym.Env], seeds: list[int], functions: dict[str, Callable[[Episode], float]]
    ) -> None:
        self._envs, self._seeds, self._functions = envs, seeds, functions
        self._schema = Schema(envs[0].observation_space, envs[0].action_space)

    def play(
        self,
        title: str,
        policy: Policy,
        count: int | None = None,
        steps: float = np.inf,
        deterministic: bool = True,
    ) -> tuple[pd.DataFrame, list[Episode]]:
        """Return a row for each episode, and the first few episodes themselves."""
        envs, seeds = self._envs[: n_envs_for(policy)], self._seeds[:count]
        rows, sample = [], list[Episode]()
        with progress_bar(title, len(seeds)) as advance:
            for episode in run_in_waves(envs, policy, seeds, deterministic=deterministic):
                rows.append(_measured(episode, self._functions))
                sample += [episode.without_rewards()] * (len(sample) < _SAMPLE_EPISODES)
                advance()
                if len(rows) % len(envs) == 0 and sum(row["length"] for row in rows) >= steps:
                    break
        table = pd.DataFrame(rows)
        table["success"] = table["success"].astype(float)
        # Some environments mention success only when it happens.
        return table.fillna({"success": 0}) if table["success"].count() else table, sample

    def baselines(self, sample: list[Episode]) -> pd.DataFrame:
        """Play the random policy. Try each other trivial one briefly, and play the best of them in full."""
        random = RandomPolicy(self._schema.observation_space, self._schema.action_space)
        tables = {RANDOM: self.play("Random policy", random, steps=_BASELINE_STEPS)[0]}
        trivial = trivial_policies(Demos.from_episodes(sample, self._schema).transitions())
        count = int(np.clip(_SCREENING_STEPS // tables[RANDOM]["length"].mean(), 2, N_ENVS))
        screenings = {name: self.play(name, each, count)[0] for name, each in trivial.items()}
        best = max(screenings, key=lambda name: _success_and_return(screenings[name]))
        if _success_and_return(screenings[best]) >= _success_and_return(tables[RANDOM][:count]):
            table = self.play(best.capitalize(), trivial[best], steps=_BASELINE_STEPS / 2)[0]
            if _success_and_return(table) > _success_and_return(tables[RANDOM]):
                tables[best] = table
        return pd.DataFrame({name: table.drop(columns="seed").mean() for name, table in tables.items()}).T


def _success_and_return(table: pd.DataFrame) -> tuple[float, float]:
    return table["success"].fillna(0).mean(), table["return"].mean()


def _beside_the_expert(
    result: Evaluation,
    run: Run | None,
    demos: Demos | None,
    task: Task,
    functions: dict[str, Callable[[Episode], float]],
) -> Evaluation:
    source, record = (demos, DemosRecord.of(demos)) if demos else (run, run.manifest.demos if run else None)
    if source is None or record is None:
        return result
    if source.schema.task and task_difference(source.schema.task, task.to_json()):
        return result  # What the expert achieved in one task says nothing about another.
    if functions and demos is None:
        demos = find_demos(run, None, task)[0]
    _warn_of_other_simulators(record)
    measures = {"success": record.success_rate}
    for name, function in functions.items():
        measures[name] = _expert_mean(demos, name, function) if demos else None
    result = replace(
        result, expert_measures={name: each for name, each in measures.items() if each is not None}
    )
    if result.expert_return is not None or record.mean_return is None:
        return result
    return replace(result, expert_return=record.mean_return, unlike_horizons=_unlike_horizons(result, record))


def _expert_mean(demos: Demos, name: str, function: Callable[[Episode], float]) -> float | None:
    try:
        return float(np.mean([_measured(episode, {name: function})[name] for episode in demos]))
    except (TypeError, AttributeError, IndexError, ValueError) as error:  # They may lack rewards, for one.
        warn(f"The expert's {name} is unknown, since its function fails on the demonstrations: {error}")
        return None


def _unlike_horizons(result: Evaluation, expert: DemosRecord) -> str | None:
    """Say why the returns are sums over different stretches of time, if they are.

    An episode that terminates has run its course. One that is cut off goes on collecting until the time limit.
    """
    cut_off = result.episodes[~result.episodes["terminated"]]
    if 2 * len(cut_off) <= len(result.episodes):
        return None
    limit, length = cut_off["length"].mean(), expert.horizon or expert.steps / expert.episodes
    # Where even a random policy lasts, an ending is an achievement, and a positive reward favours putting it off.
    rewards_lingering = result.mean_return > 0 and result.baselines["terminated"][RANDOM] < 0.5
    is_longer = limit > _LIKE_HORIZONS * length and (expert.horizon is not None or rewards_lingering)
    if is_longer or limit < length / _LIKE_HORIZONS:
        return f"the policy's episodes run for {limit:,.0f} steps, and the expert's stop after {length:,.0f}"
    return None


def _warn_of_other_simulators(record: DemosRecord) -> None:
    for library in SIMULATORS:
        recorded, installed = record.versions.get(library), installed_versions().get(library)
        if recorded and installed and recorded.split(".")[:2] != installed.split(".")[:2]:
            warn(
                f"The demonstrations were made with {library} {recorded} and this is {installed}; returns may differ."
            )


def _mean_interval(values: pd.Series) -> tuple[float, float] | None:
    if len(values) < 2:
        return None
    half_width = float(stdtrit(len(values) - 1, 0.975) * values.sem())
    return float(values.mean()) - half_width, float(values.mean()) + half_width


def _number(value: float) -> float | None:
    return None if pd.isna(value) else float(value)
