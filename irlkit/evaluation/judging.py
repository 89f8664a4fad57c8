"""judge: ask separate questions of a reward or a policy, answer each or say why not, and grade by the answers."""

import json
from dataclasses import asdict, dataclass, field, replace
from html import escape
from typing import Any

import pandas as pd

from irlkit.data.comparisons import TableLike
from irlkit.data.demos import Demos
from irlkit.data.schema import task_difference
from irlkit.data.store import as_demos
from irlkit.envs.task import EnvLike, Task, choose_task
from irlkit.errors import IrlkitError, spell_options
from irlkit.evaluation.assessment import Assessment
from irlkit.evaluation.candidates import PolicyLike, RewardLike, loaded
from irlkit.evaluation.context import EvalContext, open_context
from irlkit.evaluation.fitted_q import ReturnEstimate
from irlkit.evaluation.returns import Evaluation, Measure, Measures, evaluate
from irlkit.evaluation.verdict import QUESTIONS, Grade, grade_policy, grade_preferences, grade_reward
from irlkit.files import PathLike
from irlkit.models.preference_reward import PreferenceReward
from irlkit.runs.rewards import reward_in
from irlkit.runs.run import Run


@dataclass(frozen=True, eq=False, repr=False)
class Judgement:
    """What `judge` returns. It prints as text, and shows as a table in a notebook."""

    grade: Grade
    """good, partial, untested, length, no-better, backwards or unknown."""
    verdict: str
    answers: pd.DataFrame
    """A row for each question: its answer, which is yes, partly, no or not checked, and the evidence."""
    findings: list[str]
    gaps: list[str] = field(repr=False)
    checks: pd.DataFrame
    """A row for each: its value, with an interval where it is sampled, beside the controls' and the baselines'."""
    tables: dict[str, pd.DataFrame]
    """Whichever apply of "feature counts", "visits", "inputs" and "unreached"."""
    evaluation: Evaluation | None
    """The policy's returns, where there is a policy and an environment."""
    context: EvalContext = field(repr=False)
    reproduced: Demos | None = None
    """The policy's episodes, from the demonstrations' starts where those are known."""
    estimate: ReturnEstimate | None = None
    """The policy's return by fitted Q evaluation, where there are logs with rewards and no environment."""

    @property
    def not_checked(self) -> list[str]:
        """Everything that was not checked, with the reason."""
        unanswered = self.answers[self.answers["answer"] == "not checked"]
        return [*self.gaps, *(unanswered["question"] + " " + unanswered["evidence"])]

    @property
    def figures(self) -> pd.DataFrame:
        """`checks` as text, without the empty columns."""
        numbers = self.checks.drop(columns="meaning")
        text = numbers.map(lambda value: "" if pd.isna(value) else f"{round(value, 3) + 0:.3f}").astype(str)
        interval = (" (" + text["low"] + " to " + text["high"] + ")").where(numbers["low"].notna(), "")
        beside = numbers.drop(columns=["value", "low", "high"]).dropna(axis="columns", how="all")
        return text.assign(value=text["value"].replace("", "none") + interval)[["value", *beside]]

    def to_dict(self) -> dict[str, Any]:
        checks = json.loads(self.checks.drop(columns="meaning").to_json(orient="index"))
        return {
            "grade": self.grade,
            "verdict": self.verdict,
            "answers": self.answers.to_dict("index"),
            "estimate": self.estimate and asdict(self.estimate),
            "findings": self.findings,
            "not_checked": self.not_checked,
            "checks": {
                name: {key: each for key, each in row.items() if each is not None or key == "value"}
                for name, row in checks.items()
            },
        }

    def __repr__(self) -> str:
        answers = [
            f"{question} {answer.capitalize()}.\n  {evidence}"
            for question, answer, evidence in self.answers.to_numpy()
        ]
        parts = [
            "\n".join([self.verdict, *self.findings]),
            "\n".join(answers),
            self.figures.to_string(index_names=False) if len(self.checks) else "",
            "\n- ".join(["Not checked:", *self.gaps]) if self.gaps else "",
        ]
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        answers = "".join(
            f"<li>{escape(question)} <b>{answer.capitalize()}.</b> {escape(evidence)}</li>"
            for question, answer, evidence in self.answers.to_numpy()
        )
        remarks = "".join(
            f"<p>{escape(each)}</p>"
            for each in [*self.findings, *(f"Not checked: {gap}" for gap in self.gaps)]
        )
        figures = self.figures.to_html(index_names=False)
        return f"<p><b>{escape(self.verdict)}</b></p><ul>{answers}</ul>{remarks}{figures}"


def judge(
    subject: RewardLike | PolicyLike,
    demos: Demos | PathLike | None = None,
    *,
    env: EnvLike | None = None,
    mdp: object = None,
    comparisons: TableLike | None = None,
    features: object = None,
    reward: object = None,
    truth: bool = True,
    refits: int | None = None,
    retrain: int = 0,
    episodes: int = 50,
    seed: int = 0,
    success: Measure | None = None,
    measures: Measures = (),
    evaluation: Evaluation | None = None,
    brief: bool = False,
) -> Judgement:
    """Judge a run's reward or, if it has none, its policy.

    Args:
        subject: A run or its folder. Or a policy, as `evaluate` takes it. Or a bare reward: a `Reward`, a
            `function(obs, action, next_obs)` of batches, or an array (S,) or (S, A).
        demos: Held-out demonstrations. Or, if they have been moved, those that the run was fitted to.
        env: By default the run's own. If it differs from that, the reward is also tried in it as a changed world.
        mdp: A model to plan in; by default the run's, or the environment's table.
        comparisons: For a run of preferences: answers about `demos`, or else about the run's own demonstrations. Only
            pairs of episodes that the fit did not compare are used.
        features: The function that the run's reward, or `reward`, was fitted with, if it has no table.
        reward: With no environment: a run whose reward to estimate a policy's return by, in place of the logged one.
        truth: Use the environment's reward. Turn this off where it is not what the expert wanted.
        refits: How often to fit again, for held-out figures and for stability. By default 4 for a small table, 1
            for a large one, and 0 for a fit that steps a simulator.
        retrain: Steps for training a new policy on the reward, which is the test where there is no tabular model.
        episodes: How many to score the policy on.
        seed: Decides the episodes, the folds and the untrained controls.
        success: As for `evaluate`.
        measures: As for `evaluate`.
        evaluation: The result of `evaluate`, if you have it already.
        brief: Leave out the checks that have no part in the grade, which take most of the time in a table.
    """
    if min(refits or 0, retrain, seed) < 0:
        raise IrlkitError("The refits, the steps to retrain for and the seed cannot be negative.")
    source = loaded(subject)
    if features is not None and reward is None and isinstance(source, Run):
        source = replace(source, reward=reward_in(source, features, source.schema))
    changed = _changed_world(source, env)
    if changed and not _can_make(Task.from_json(source.schema.task)):
        source = replace(source, schema=replace(source.schema, task=None))
    context = open_context(source, demos, None if changed else env, mdp, seed)
    run, task = context.run, changed or context.task
    if evaluation is None and context.policy and task and (truth or success or measures):
        expert = None if run and run.manifest.demos else context.demos
        evaluation = evaluate(
            run or context.policy, task, episodes, seed=seed, success=success, measures=measures, demos=expert
        )

    assessment, estimate = Assessment(context, truth, success, brief), None
    if assessment.has_reward and run and isinstance(context.reward, PreferenceReward):
        given = None if demos is None else as_demos(demos)
        grade, verdict = grade_preferences(
            assessment.of_preferences(given, comparisons, evaluation, refits, retrain, changed)
        )
    elif assessment.has_reward:
        grade, verdict = grade_reward(assessment.of_reward(refits, retrain, changed))
    else:
        estimate = assessment.estimate_return(reward, features)
        grade, verdict = grade_policy(assessment.of_policy(evaluation, changed), task is not None)
    if not brief:
        assessment.describe(refits)
    results = assessment.results
    if results.errors and not any(each.is_checked for each in results.answers.values()):
        raise results.errors[0]
    if run and not run.manifest.finished:
        results.findings.insert(0, "This run is unfinished: it is a checkpoint. Continue it with --resume.")
    if comparisons is not None and "preferences" not in results.answers:
        results.gaps.append("The comparisons, which only a run of preferences is judged on.")
    if reward is not None and estimate is None:
        results.gaps.append(
            "The given reward, which serves only to estimate a policy's return from logs alone."
        )
    if run and run.reward and run.reward.is_signal:
        results.findings.append(
            "Its discriminator is a training signal, not a recovered reward, so only the policy is judged."
        )
    rows = {
        name: (text, each.result, spell_options(each.evidence))
        for name, text in QUESTIONS.items()
        if (each := results.answers.get(name))
    }
    answers = pd.DataFrame.from_dict(rows, "index", columns=["question", "answer", "evidence"])
    return Judgement(
        grade,
        spell_options(verdict),
        answers,
        [spell_options(each) for each in results.findings],
        [spell_options(each) for each in results.gaps],
        results.checks,
        results.tables,
        evaluation,
        assessment.context,
        None if brief else assessment.episodes.reproduced,
        estimate,
    )


def _can_make(stored: Task) -> bool:
    """Whether the task can be made. A stored one that names the user's own code cannot."""
    try:
        stored.make().close()
    except IrlkitError:
        return False
    return True


def _changed_world(subject: object, env: EnvLike | None) -> Task | None:
    if env is None or not isinstance(subject, Run) or subject.schema.task is None:
        return None
    task = choose_task(env, subject.schema)
    assert task is not None
    described = task.to_json()  # An object that has no description is the stored task given again.
    return task if described and task_difference(described, subject.schema.task) else None
