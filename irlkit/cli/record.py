import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import irlkit
from irlkit.cli.common import NO_TASK_FLAGS, TaskFlags, key_values, one_line


def record(
    env: str,
    /,
    *,
    out: Path,
    expert: str = "builtin",
    episodes: int = 10,
    seed: int | None = None,
    append: bool = False,
    force: bool = False,
    noise: float = 0.0,
    min_return: float | None = None,
    stochastic: bool = False,
    vecnormalize: Annotated[str | None, Parameter(group="SB3 experts")] = None,
    trust: Annotated[bool, Parameter(group="SB3 experts")] = False,
    keys: Annotated[list[str] | None, Parameter(group="Keyboard")] = None,
    speed: Annotated[float, Parameter(group="Keyboard")] = 1.0,
    planner: Annotated[list[str] | None, Parameter(group="Planners")] = None,
    reward: Annotated[Path | None, Parameter(group="Planners")] = None,
    dynamics: Annotated[Path | None, Parameter(group="Planners")] = None,
    task: TaskFlags = NO_TASK_FLAGS,
) -> None:
    """Record an expert's episodes. Each is safe on disk as soon as it ends.

    Args:
        env: A Gymnasium id, or module:Id.
        out: The demonstrations file.
        expert: builtin, random, keyboard, lqr, ilqr, cem, mcts, a run folder, an SB3 .zip, module:function or
            file.py:function.
        episodes: How many to record; with --append, how many more.
        seed: Decides the episodes' seeds. By default 0, or a new one with --append.
        append: Add to the file if it exists.
        force: Replace the file if it exists.
        noise: Gaussian noise of this share of half the actions' range or, for discrete actions, the
            probability of a random one. The expert's own choice is stored too.
        min_return: Record again any episode whose return is lower.
        stochastic: Sample a network's actions rather than taking the likeliest.
        vecnormalize: The model's VecNormalize file, or none.
        trust: Unpickle a zip that cannot be read otherwise. This runs code from the file.
        keys: Key names and actions, like left=0 none=1 right=2.
        speed: The starting speed, as a multiple of real time.
        planner: Its options, like horizon=40.
        reward: A run whose recovered reward to plan for, in place of the environment's.
        dynamics: Demonstrations from which cem learns a network to plan on, in place of the simulator.
    """
    before = out.stat().st_mtime_ns if out.exists() else None
    try:
        demos = irlkit.record(
            task.apply(env) or env,
            expert,
            episodes,
            out=out,
            seed=seed,
            append=append,
            force=force,
            noise=noise,
            min_return=min_return,
            deterministic=not stochastic,
            vecnormalize=vecnormalize,
            trust=trust,
            keys=None if keys is None else key_values(keys),
            speed=speed,
            planner=None if planner is None else key_values(planner),
            reward=reward,
            dynamics=dynamics,
        )
    except BaseException:
        if out.is_file() and out.stat().st_mtime_ns != before:
            print(f"The finished episodes are in {out}. Add more with --append.", file=sys.stderr)
        raise
    print(f"{out}: {one_line(demos)}")
