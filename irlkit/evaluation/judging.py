"""What `judge` returns, as data, as text and in a notebook."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from irlkit.data.demos import Demos
from irlkit.envs.task import EnvLike, Task, choose_task
from irlkit.errors import IrlkitError
from irlkit.evaluation.candidates import PolicyLike, RewardLike, loaded
from irlkit.evaluation.checks import CheckResults, CheckScore
from irlkit.evaluation.checks.actions import Prediction, can_clone, check_actions, clone_of, is_clone
from irlkit.evaluation.checks.choices import check_choices
from irlkit.evaluation.checks.inputs import check_inputs
from irlkit.evaluation.checks.ranking import RankingTest, ScoredRewards, check_correlation, check_ranking
from irlkit.evaluation.checks.reproduction import check_counts, check_coverage, check_trajectory_distance
from irlkit.evaluation.checks.stability import can_refit, check_stability, usual_refits
from irlkit.evaluation.checks.truth import check_distances, check_regret, regrets, true_table
from irlkit.evaluation.context import EvalContext, open_context
from irlkit.evaluation.returns import Evaluation, evaluate
from irlkit.evaluation.rollouts import ModelRollouts, Rollouts, SimulatorRollouts
from irlkit.evaluation.verdict import GOOD, Grade, Verdict, on_policy, on_reward
from irlkit.files import PathLike
from irlkit.models.linear_reward import LinearReward
from irlkit.models.policy import Policy
from irlkit.runs.run import Run
from irlkit.tabular.index import has_destination
from irlkit.tabular.planning import policy_iteration
from irlkit.tabular.policy import TabularPolicy, always_best
from irlkit.tabular.reward import reward_table


@dataclass(frozen=True, eq=False, repr=False)
class Judgement:
    grade: Grade
    """good, partial, length, no-better, backwards or unknown."""
    verdict: str
    findings: list[str]
    not_checked: list[str]
    checks: pd.DataFrame
    """A row for each: its value, with an interval where it is sampled, beside the controls' and the baselines'."""
    tables: dict[str, pd.DataFrame]
    """Whichever apply of "feature counts", "visits", "inputs" and "unreached"."""
    evaluation: Evaluation | None
    """The policy's returns, where there is a policy and an environment."""
    context: EvalContext = field(repr=False)
    reproduced: Demos | None = None
    """The policy's episodes, from the demonstrations' starts where those are known."""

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
            "findings": self.findings,
            "not_checked": self.not_checked,
            "checks": {
                name: {key: each for key, each in row.items() if each is not None or key == "value"}
                for name, row in checks.items()
            },
        }

    def __repr__(self) -> str:
        table = [self.figures.to_string(index_names=False)] if len(self.checks) else []
        gaps = (
            ["Not checked:\n" + "\n".join(f"- {gap}" for gap in self.not_checked)] if self.not_checked else []
        )
        return "\n\n".join(["\n".join([self.verdict, *self.findings]), *table, *gaps])

    def _repr_html_(self) -> str:
        remarks = [*self.findings, *(f"Not checked: {gap}" for gap in self.not_checked)]
        items = "".join(f"<li>{escape(each)}</li>" for each in remarks)
        return (
            f"<p><b>{escape(self.verdict)}</b></p><ul>{items}</ul>{self.figures.to_html(index_names=False)}"
        )


_LIKE_RANDOM = 0.35
"""A distance from the demonstrations that two samples of one behaviour can show."""


class Checks:
    def __init__(self, context: EvalContext, played: Evaluation | None) -> None:
        self.context, self.results, self._played = context, CheckResults(), played
        if (
            context.demos is None
            and context.run
            and context.run.manifest.demos
            and "subsample" in context.config
        ):
            self.results.gaps.append(
                "Whatever needs the demonstrations, which were not found. Give their file: --demos."
            )

    def of_policy(self) -> Verdict:
        prediction = self._prediction
        return on_policy(self._played, self._compare_behaviour(), prediction)

    def of_reward(self, refits: int | None, retrain: int, truth: bool, changed: Task | None) -> Verdict:
        context, results = self.context, self.results
        if isinstance(context.reward, LinearReward) and not (
            context.reward.features.named or context.reward.features.function
        ):
            results.gaps.append(
                "The reward, whose feature function a run does not store. Judge `run.reward.with_features(function)`."
            )
            return self.of_policy()
        refits = (usual_refits(context) if refits is None else refits) * can_refit(context)
        if context.choices:
            check_choices(context, results, refits)
        correlation = self._rank(truth)
        table = true_table(context, context.task) if truth and context.task else None
        trained = False
        if context.task and (table or correlation):
            check_distances(context, results, table or Demos.concatenate(list(self._rivals.values())))
            lost = regrets(context, context.task, table, retrain)
            results.by_truth = (None if lost is None else check_regret(results, lost)) or correlation
            trained = table is None and results.by_truth is not correlation
            if lost is None:
                results.gaps.append(
                    "Regret, which takes training afresh on the reward. Allow steps for it: --retrain 150000."
                )
        else:
            lack = "are not defined for routes" if context.is_routing else "need a true reward"
            results.gaps.append(f"Distance, correlation and regret, which {lack}.")
        if changed and truth:
            self._carry_over(changed, retrain)
        distances = self._compare_behaviour()
        if not context.choices and results.is_in_sample and distances.get("chance", 1) < _LIKE_RANDOM:
            results.demos_look_random = self._prediction is None or self._prediction.clone_skill < 0.1
        if refits:
            check_stability(context, results, refits)
        elif context.n_fitted:
            results.gaps.append(
                "Stability over seeds and resampled episodes, which takes fitting again: --refits 2."
            )
        if results.is_in_sample:
            results.findings.append(
                "No episode was held out, which flatters the reward. Give some that it has not seen: --demos."
            )
        episodes = (
            context.demos
            if context.choices or not self._rivals
            else Demos.concatenate(list(self._rivals.values()))
        )
        if episodes:
            check_inputs(context, results, episodes.transitions())
        return on_reward(results, self._episodes_can_end, trained)

    @cached_property
    def reproduced(self) -> Demos | None:
        """The policy's episodes. That of maxent or apprenticeship errs as often as it believes the expert does."""
        context = self.context
        policy = context.policy or self._planned_policy
        if self._rollouts is None or policy is None:
            return None
        return self._rollouts.play(policy, deterministic=not isinstance(policy, TabularPolicy))

    def _rank(self, truth: bool) -> CheckScore | None:
        """Returns the standing by correlation with the true returns, if there are any."""
        context, results, rollouts = self.context, self.results, self._rollouts
        if rollouts is None or not self._rivals or context.reward is None:
            return None
        if rollouts.demos and not rollouts.demos.has_actions and "a" in context.reward.reads:
            results.gaps.append("Ranking, since the reward reads actions and the demonstrations have none.")
            return None
        test = RankingTest(context, rollouts, self._rivals)
        scored = ScoredRewards.of(context, test)
        results.is_constant |= scored.ours.is_constant
        if context.demos:
            is_held_out = context.n_fitted < len(context.demos)
            standing = check_ranking(
                test, scored, results, "a held-out episode" if is_held_out else "a demonstration"
            )
            if results.by_demos is None:
                results.by_demos, results.is_in_sample = standing, not is_held_out
        returns = test.true_returns() if truth else None
        return None if returns is None else check_correlation(returns, scored, results)

    def _carry_over(self, changed: Task, retrain: int) -> None:
        lost = regrets(self.context, changed, true_table(self.context, changed), retrain)
        if lost is None:
            self.results.gaps.append(
                "Regret in the changed world, which takes training afresh: --retrain 150000."
            )
        elif standing := check_regret(self.results, lost, " in the changed world"):
            verb = "carries" if standing.score >= GOOD else "does not carry"
            self.results.findings.append(
                f"It {verb} over to the changed world, where acting on it scores {standing.score:.2f}."
            )

    def _compare_behaviour(self) -> dict[str, float]:
        """Returns the distances from the demonstrations."""
        context, rollouts, reproduced = self.context, self._rollouts, self.reproduced
        if context.demos is None:
            return {}
        check_coverage(context, self.results, reproduced)
        if rollouts is None or rollouts.demos is None:
            return {}
        if reproduced:
            check_counts(context, self.results, rollouts.demos, reproduced, rollouts.horizons)
        if context.reward:
            others = {
                "cloning": self._rivals.get("unperturbed") if self._clone else None,
                "chance": self._rivals.get("random"),
            }
        else:
            others = {
                "cloning": rollouts.play(self._clone) if self._clone and not is_clone(context) else None,
                "chance": rollouts.play(None),
            }
        played = {name: demos for name, demos in ({"value": reproduced} | others).items() if demos}
        return check_trajectory_distance(context, self.results, int(rollouts.horizons.max()), played)

    @cached_property
    def _rollouts(self) -> Rollouts | None:
        context = self.context
        shown = context.test_demos
        if context.task and (not context.is_routing or (shown and has_destination(shown.observation_space))):
            return SimulatorRollouts(context.task, shown, context.seed)
        if (
            context.model
            and shown
            and context.choices
            and not context.is_routing
            and shown.observation_space == context.model.index.observation_space
        ):
            return ModelRollouts(context.model, shown, context.seed)
        return None

    @cached_property
    def _rivals(self) -> dict[str, Demos]:
        context = self.context
        if self._rollouts is None or context.is_routing:
            return {}
        return self._rollouts.mixed(self._clone or (context.policy or self._planned_policy))

    @cached_property
    def _prediction(self) -> Prediction | None:
        return (
            check_actions(self.context, self.results)
            if can_clone(self.context) and not self.context.choices
            else None
        )

    @cached_property
    def _clone(self) -> Policy | None:
        """A stand-in for the expert, which owes nothing to the reward."""
        context = self.context
        if not (context.model and context.choices):
            return self._prediction.clone if self._prediction else None
        if context.is_routing:
            return None
        if context.model.index.grid and context.task and can_clone(context):
            return clone_of(context.choices.view, context)
        available = context.model.mdp.available
        counts = np.zeros(available.shape)
        np.add.at(counts, (context.choices.state, context.choices.action), 1)
        scores = np.where(available, counts + counts.sum(0) / (counts.sum() + 1), -1)
        return TabularPolicy(context.model.index, always_best(scores))

    @cached_property
    def _planned_policy(self) -> Policy | None:
        context = self.context
        if context.model is None or context.reward is None:
            return None
        table = reward_table(context.reward, context.model.mdp, context.model.index, context.discount)
        return TabularPolicy(
            context.model.index, policy_iteration(context.model.mdp, table, context.discount).policy
        )

    @property
    def _episodes_can_end(self) -> bool:
        if self.context.model:
            return bool(self.context.model.mdp.is_terminal.any())
        return any(
            demos.table["terminated"].any()
            for demos in filter(None, [self.context.demos, *self._rivals.values()])
        )


def judge(
    subject: RewardLike | PolicyLike,
    demos: Demos | PathLike | None = None,
    *,
    env: EnvLike | None = None,
    mdp: object = None,
    truth: bool = True,
    refits: int | None = None,
    retrain: int = 0,
    episodes: int = 50,
    seed: int = 0,
    evaluation: Evaluation | None = None,
) -> Judgement:
    """Judge a run's reward or, if it has none, its policy.

    Args:
        subject: A run or its folder. Or a policy, as `evaluate` takes it. Or a bare reward: a `Reward`,
            a `function(obs, action, next_obs)` of batches, or an array (S,) or (S, A).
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
    source = loaded(subject)
    changed = _changed_world(source, env)
    if changed and not _can_make(Task.from_json(source.schema.task)):
        source = replace(source, schema=replace(source.schema, task=None))
    context = open_context(source, demos, None if changed else env, mdp, seed)
    if evaluation is None and context.policy and (changed or context.task) and truth:
        evaluation = evaluate(context.run or context.policy, changed or context.task, episodes, seed=seed)
    checks = Checks(context, evaluation if truth and not changed else None)
    grade, verdict = (
        checks.of_reward(refits, retrain, truth, changed) if context.reward else checks.of_policy()
    )
    results = checks.results
    if context.run and context.run.reward and context.run.reward.is_signal:
        results.findings.append(
            "Its discriminator is a training signal, not a recovered reward, so only the policy is judged."
        )
    if changed and evaluation and not context.reward:
        results.findings.append(
            f"That is in its own environment. In the changed one it returns {evaluation.mean_return:.4g}."
        )
    return Judgement(
        grade,
        verdict,
        results.findings,
        results.gaps,
        results.checks,
        results.tables,
        evaluation,
        context,
        checks.reproduced,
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
