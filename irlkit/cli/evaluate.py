from pathlib import Path

import pandas as pd

import irlkit
from irlkit.cli.common import (
    NO_JUDGING_FLAGS,
    NO_TASK_FLAGS,
    JudgingFlags,
    TaskFlags,
    print_fields,
    print_json,
)
from irlkit.data.review import as_text
from irlkit.errors import IrlkitError
from irlkit.evaluation.checks.estimate import aims_above_its_logs
from irlkit.evaluation.context import find_demos
from irlkit.evaluation.returns import Evaluation


def evaluate(
    run: Path,
    /,
    *,
    env: str | None = None,
    episodes: int = 50,
    seed: int = 0,
    stochastic: bool = False,
    expert_return: float | None = None,
    gif: Path | None = None,
    force: bool = False,
    quick: bool = False,
    json: bool = False,
    judging: JudgingFlags = NO_JUDGING_FLAGS,
    task: TaskFlags = NO_TASK_FLAGS,
) -> None:
    """Score a run's policy beside the expert and trivial policies, and judge its reward beside controls.

    With no environment, the policy's return is estimated from the logs, by fitted Q evaluation.

    Args:
        run: The run's folder.
        env: The environment; by default the run's own.
        episodes: How many to play.
        seed: The seed of the episodes' starts.
        stochastic: Sample actions rather than taking the likeliest.
        expert_return: The return that scores 1; by default the demonstrations' mean.
        gif: Save an animation of the first episode here.
        force: Replace the GIF if it exists.
        quick: Only play the policy, beside the trivial ones, and give no verdict.
        json: Print JSON.
    """
    loaded = irlkit.load_run(run)
    chosen, result = task.apply(env, loaded.schema), None
    can_play = chosen or loaded.schema.task
    if not (can_play or loaded.reward or judging.demos or judging.reward or _may_estimate_return(loaded)):
        raise IrlkitError(
            "This run has no environment to play in. Name one with --env, or judge its actions with --demos FILE."
        )
    if (can_play and loaded.policy) or quick or gif:
        result = irlkit.evaluate(
            loaded,
            chosen,
            episodes,
            seed=seed,
            deterministic=not stochastic,
            expert_return=expert_return,
            success=judging.success,
            measures=judging.measures,
            demos=None if loaded.manifest.demos else judging.demos,
            gif=gif,
            force=force,
        )
    if result and not json:
        _print_returns(result, gif)
    judgement = None
    if not quick:
        judgement = irlkit.judge(loaded, env=chosen, seed=seed, evaluation=result, **vars(judging))
    if json:
        played = result.to_dict() if result else {"mean_return": None, "episodes": 0, "success_rate": None}
        print_json(
            played
            | {"finished": loaded.manifest.finished}
            | (judgement.to_dict() if judgement else {"grade": None})
        )
    elif judgement:
        print("\n" * bool(result) + repr(judgement))


def _may_estimate_return(run: irlkit.Run) -> bool:
    """Whether the run's logs have rewards, or it learned from another reward that the user could name."""
    logs, _ = find_demos(run, None, None)
    return aims_above_its_logs(run) or bool(logs and logs.table["has_rewards"].any())


def _print_returns(result: Evaluation, gif: Path | None) -> None:
    if result.normalised_score is not None:
        scale = f"0 is random, 1 is the expert, and the best trivial policy gets {result.trivial_score:.2f}"
        score = f"{result.normalised_score:.2f}  ({scale})"
    elif result.expert_return is None:
        score = "none: the expert's return in this task is unknown. Give it with --expert-return."
    else:
        score = f"none: {result.unlike_horizons or 'the expert does no better than a random policy'}."
    figures = result.to_dict()
    fields = {"env": result.env, "episodes": len(result.episodes)}
    if result.success_rate is not None:
        beside = figures["expert_success_rate"], figures["trivial_success_rate"]
        fields["success rate"] = _with_interval(result.success_rate, result.success_interval, *beside)
    for name, (mean, low, high, expert, trivial) in result.measures.iterrows():
        fields[str(name)] = _with_interval(mean, (low, high), expert, trivial)
    fields |= {
        "mean return": _with_interval(result.mean_return, result.interval),
        "expert": result.expert_return,
        "random": result.random_return,
        "best trivial": f"{as_text(result.trivial_return)}  ({result.trivial_policy})",
        "normalised score": score,
        "animation": gif,
    }
    print_fields(fields)


def _with_interval(
    value: float,
    interval: tuple[float, float] | None,
    expert: float | None = None,
    trivial: float | None = None,
) -> str:
    notes = (
        [f"95% interval {' to '.join(map(as_text, interval))}"] if interval and pd.notna(interval[0]) else []
    )
    notes += [
        f"{name} {as_text(each)}"
        for name, each in (("expert", expert), ("trivial", trivial))
        if pd.notna(each)
    ]
    return as_text(value) + f"  ({'; '.join(notes)})" * bool(notes)
