"""Is it any good? Every check that the data allow, beside controls, and a verdict in plain words."""

from dataclasses import replace
from typing import Any

from irlkit.data.demos import Demos
from irlkit.envs.task import EnvLike, Task, choose_task
from irlkit.errors import IrlkitError
from irlkit.evaluation.candidates import loaded
from irlkit.evaluation.judging.case import open_case
from irlkit.evaluation.judging.inquiry import Inquiry
from irlkit.evaluation.judging.judgement import Judgement
from irlkit.evaluation.returns import Evaluation, evaluate
from irlkit.files import PathLike
from irlkit.runs.run import Run


def judge(
    subject: Any,
    demos: Demos | PathLike | None = None,
    *,
    env: EnvLike | None = None,
    mdp: Any = None,
    truth: bool = True,
    refits: int | None = None,
    retrain: int = 0,
    episodes: int = 50,
    seed: int = 0,
    evaluation: Evaluation | None = None,
) -> Judgement:
    """Judge a run's reward or, if it has none, its policy.

    Args:
        subject: A run or its folder. Or a bare reward: a `Reward`, a `function(obs, action, next_obs)` of batches,
            or an array (S,) or (S, A).
        demos: Held-out demonstrations. Or, if they have been moved, those that the run was fitted to.
        env: By default the run's own. If it differs from that, the reward is also tried in it as a changed world.
        mdp: A model to plan in; by default the run's, or the environment's table.
        truth: Use the environment's reward. Turn this off where it is not what the expert wanted.
        refits: How often to fit again, for held-out figures and for stability. By default 4 for a small table, 1
            for a large one, and 0 for a fit that steps a simulator.
        retrain: Steps for each training afresh, which regret takes where there is no table.
        episodes: How many to score the policy on.
        seed: Decides the episodes, the folds and the untrained controls.
        evaluation: The result of `evaluate`, if you have it already.
    """
    if min(refits or 0, retrain, seed) < 0:
        raise IrlkitError("The refits, the steps to retrain for and the seed cannot be negative.")
    subject = loaded(subject)
    changed = _changed_world(subject, env)
    if changed and not _can_make(Task.from_json(subject.schema.task)):
        subject = replace(subject, schema=replace(subject.schema, task=None))
    case = open_case(subject, demos, None if changed else env, mdp, seed)
    if evaluation is None and case.run and (changed or case.task) and truth:
        evaluation = evaluate(case.run, changed or case.task, episodes, seed=seed)
    inquiry = Inquiry(case, evaluation if truth and not changed else None)
    grade, verdict = (
        inquiry.of_reward(refits, retrain, truth, changed) if case.reward else inquiry.of_policy()
    )
    dossier = inquiry.dossier
    if case.run and case.run.reward and case.run.reward.is_signal:
        dossier.findings.append(
            "Its discriminator is a training signal, not a recovered reward, so only the policy is judged."
        )
    if changed and evaluation and not case.reward:
        dossier.findings.append(
            f"That is in its own environment. In the changed one it returns {evaluation.mean_return:.4g}."
        )
    return Judgement(
        grade,
        verdict,
        dossier.findings,
        dossier.gaps,
        dossier.checks,
        dossier.tables,
        evaluation,
        case,
        inquiry.reproduced,
    )


def _can_make(stored: Task) -> bool:
    """One that names the user's own code cannot be made from a file."""
    try:
        stored.make().close()
    except IrlkitError:
        return False
    return True


def _changed_world(subject: Any, env: EnvLike | None) -> Task | None:
    if env is None or not isinstance(subject, Run) or subject.schema.task is None:
        return None
    task = choose_task(env, subject.schema)
    assert task is not None
    described, stored = task.to_json(), subject.schema.task
    # The user's own object, or the stored id with its module, is the stored task given again.
    same = described is None or (
        described | {"id": ""} == stored | {"id": ""}
        and described["id"].rpartition(":")[2] == stored["id"].rpartition(":")[2]
    )
    return None if same else task
