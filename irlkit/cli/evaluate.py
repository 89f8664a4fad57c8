from pathlib import Path

import irlkit
from irlkit.cli.common import (
    NO_JUDGING_FLAGS,
    NO_TASK_FLAGS,
    JudgingFlags,
    TaskFlags,
    as_text,
    print_fields,
    print_json,
)
from irlkit.errors import IrlkitError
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
    """Score a run's policy beside the expert and a random one, and judge its reward beside controls.

    Args:
        run: The run's folder.
        env: The environment; by default the run's own.
        episodes: How many to play.
        seed: Decides the episodes' starts.
        stochastic: Sample actions rather than taking the likeliest.
        expert_return: The return that scores 1; by default the demonstrations' mean.
        gif: Save an animation of the first episode here.
        force: Replace the GIF if it exists.
        quick: Only play the policy.
        json: Print JSON.
    """
    loaded = irlkit.load_run(run)
    chosen, result = task.apply(env, loaded.schema), None
    can_play = chosen or loaded.schema.task
    if not (can_play or loaded.reward or judging.demos):
        raise IrlkitError(
            "This run has no environment to play in. Name one with --env, or judge its actions with --demos FILE."
        )
    if can_play or quick or gif:
        how = {"deterministic": not stochastic, "expert_return": expert_return, "gif": gif, "force": force}
        result = irlkit.evaluate(loaded, chosen, episodes, seed=seed, **how)  # type: ignore[arg-type]
    if result and not json:
        _print_returns(result, gif)
    judgement = None
    if not quick:
        judgement = irlkit.judge(loaded, env=chosen, seed=seed, evaluation=result, **vars(judging))
    if json:
        played = result.to_dict() if result else {"mean_return": None, "episodes": 0}
        print_json(played | (judgement.to_dict() if judgement else {}))
    elif judgement:
        print("\n" * bool(result) + repr(judgement))


def _print_returns(result: Evaluation, gif: Path | None) -> None:
    interval = f"  (95% interval {' to '.join(map(as_text, result.interval))})" if result.interval else ""
    if result.normalised_score is not None:
        score = f"{result.normalised_score:.2f}  (0 is random, 1 is the expert)"
    elif result.expert_return is None:
        score = "none: the expert's return in this task is unknown. Give it with --expert-return."
    else:
        score = "none: the expert does no better than a random policy."
    print_fields(
        {
            "env": result.env,
            "episodes": len(result.episodes),
            "mean return": as_text(result.mean_return) + interval,
            "expert": result.expert_return,
            "random": result.random_return,
            "normalised score": score,
            "animation": gif,
        }
    )
