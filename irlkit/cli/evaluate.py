from pathlib import Path

import irlkit
from irlkit.cli.common import NO_TASK_FLAGS, TaskFlags, as_text, print_fields, print_json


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
    json: bool = False,
    task: TaskFlags = NO_TASK_FLAGS,
) -> None:
    """Play a run's policy and score it, beside the expert and a random policy.

    Args:
        run: The run's folder.
        env: The environment; by default the run's own.
        episodes: How many to play.
        seed: Decides the episodes' starts.
        stochastic: Sample actions rather than taking the likeliest.
        expert_return: The return that scores 1; by default the demonstrations' mean.
        gif: Save an animation of the first episode here.
        force: Replace the GIF if it exists.
        json: Print JSON.
    """
    loaded = irlkit.load_run(run)
    result = irlkit.evaluate(
        loaded,
        task.apply(env, loaded.schema),
        episodes,
        seed=seed,
        deterministic=not stochastic,
        expert_return=expert_return,
        gif=gif,
        force=force,
    )
    if json:
        print_json(result.to_dict())
        return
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
            "episodes": episodes,
            "mean return": as_text(result.mean_return) + interval,
            "expert": result.expert_return,
            "random": result.random_return,
            "normalised score": score,
            "animation": gif,
        }
    )
