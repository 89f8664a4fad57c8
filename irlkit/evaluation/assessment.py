"""Assessment: which checks answer each question, given what there is to judge by."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from gymnasium.spaces import Discrete

from irlkit.algorithms.offline import reward_for
from irlkit.data.comparisons import TableLike
from irlkit.data.demos import Demos
from irlkit.envs.task import Task
from irlkit.errors import IrlkitError
from irlkit.evaluation.candidates import EnvTable, env_table
from irlkit.evaluation.checks import Answer, CheckResults, Question
from irlkit.evaluation.checks.actions import check_actions
from irlkit.evaluation.checks.behaviour import check_counts, check_coverage, check_likeness
from irlkit.evaluation.checks.choices import RowChoices, TableChoices, check_choices, check_local_likelihood
from irlkit.evaluation.checks.estimate import aims_above_its_logs, check_estimate
from irlkit.evaluation.checks.folds import Fold, make_folds
from irlkit.evaluation.checks.inputs import check_inputs
from irlkit.evaluation.checks.planning import (
    check_regret,
    check_reproduction,
    expert_score,
    goal_rewards,
    start_weights,
)
from irlkit.evaluation.checks.preferences import check_improvement, check_preferences
from irlkit.evaluation.checks.ranking import RankingTest, check_ranking
from irlkit.evaluation.checks.retraining import (
    check_against_true_training,
    check_optimised,
    check_retraining,
    trained,
)
from irlkit.evaluation.checks.returns import check_return, check_success
from irlkit.evaluation.checks.stability import can_refit, check_stability, default_refits
from irlkit.evaluation.checks.transfer import FAILS, check_transfer
from irlkit.evaluation.checks.truth import check_truth
from irlkit.evaluation.checks.types import answers_for_types, check_one_reward
from irlkit.evaluation.context import EvalContext
from irlkit.evaluation.episodes import PlayedEpisodes
from irlkit.evaluation.fitted_q import ReturnEstimate, fitted_q_evaluation
from irlkit.evaluation.regret import RETRAINING_STEPS
from irlkit.evaluation.returns import Evaluation, Measure, evaluate
from irlkit.models.preference_reward import PreferenceReward
from irlkit.models.reward import relabel
from irlkit.runs.mixed import MixedReward

_NO_DEMOS = Answer.unchecked("There are no demonstrations to compare it with. Give some with --demos.")
_NO_TRUTH = Answer.unchecked("The environment's reward was left out.")
_NO_ENV = Answer.unchecked("There is no environment. Name one with --env.")
_NO_DYNAMICS = Answer.unchecked("That needs a model or a simulator. Give --env.")
_RETRAIN = f"That needs a policy trained on the reward. Set --retrain to about {RETRAINING_STEPS}."


class Assessment:
    """Chooses and runs the checks. `of_policy`, `of_reward` and `of_preferences` each answer one set of questions."""

    def __init__(
        self, context: EvalContext, truth: bool = True, success: Measure | None = None, brief: bool = False
    ) -> None:
        self.context, self.results = context, CheckResults(brief)
        self._truth, self._success = truth, success
        # A run that was trained on a recovered reward notes that reward's demonstrations, but was not fitted to them.
        was_fitted = context.run and context.run.manifest.demos and "subsample" in context.config
        if was_fitted and context.demos is None:
            self.results.gaps.append(
                "The checks that need the demonstrations, which were not found. Give their file with --demos."
            )

    @cached_property
    def has_reward(self) -> bool:
        """Whether there is a reward that can be computed. That of a loaded run may lack the user's code."""
        context = self.context
        if context.reward and context.run and context.policy and context.demos and not context.model:
            try:
                relabel(context.demos.transitions()[:2].batch(), context.reward, 0)
            except IrlkitError as error:
                self.results.gaps.append(f"The reward, so only the policy is judged. {error}")
                self.context = replace(context, reward=None)
        return self.context.reward is not None

    @cached_property
    def episodes(self) -> PlayedEpisodes:
        return PlayedEpisodes(self.context)

    def of_policy(self, played: Evaluation | None, changed: Task | None) -> dict[Question, Answer]:
        context, results, answers = self.context, self.results, self.results.answers
        assert context.policy
        if played:
            answers["success"] = check_success(played) if self._truth or self._success else _NO_TRUTH
            answers["return"] = check_return(played) if self._truth else _NO_TRUTH
        else:
            answers["success"] = answers["return"] = _NO_TRUTH if context.task else _NO_ENV
        if changed:
            results.findings.append(
                "Success and return are those in the changed environment, and the rest in its own."
            )

        def superseded(*decided_by: Question) -> Answer | None:
            is_decided = any(answers[each].is_checked for each in decided_by)
            return Answer.unchecked("Playing it gave more direct evidence.") if is_decided else None

        with results.attempt("Comparing its episodes with the expert's", "behaviour"):
            answers["behaviour"] = (
                superseded("success", "return")
                or (_NO_ENV if not context.task else None)
                or (check_likeness(context, results, context.policy) if context.demos else _NO_DEMOS)
            )
        with results.attempt("Predicting held-out actions", "actions"):
            if context.demos is None or not context.demos.has_actions:
                answers["actions"] = Answer.unchecked(
                    "There are no demonstrated actions. Give some with --demos."
                )
            elif aims_above_its_logs(context.run):
                answers["actions"] = Answer.unchecked("It was fitted to earn reward, and not to imitate.")
            else:
                skip = (
                    superseded("success", "return", "behaviour")
                    if context.n_fitted == len(context.demos)
                    else None
                )
                answers["actions"] = skip or check_actions(context, results)
        return answers

    def estimate_return(self, reward: object, features: object) -> ReturnEstimate | None:
        """With no simulator to play in, estimate the return from logs that have rewards, or under `reward`."""
        context, logs = self.context, self.context.test_demos
        if context.task or context.policy is None or logs is None or (reward is None and not self._truth):
            return None
        if reward is None and not (logs.table["has_rewards"].any() or aims_above_its_logs(context.run)):
            return None
        estimate = fitted_q_evaluation(context.policy, logs, reward_for(logs, reward, features), context.seed)
        self.results.answers["estimate"] = check_estimate(estimate, self.results)
        return estimate

    def of_reward(self, refits: int | None, retrain: int, changed: Task | None) -> dict[Question, Answer]:
        context, results, answers = self.context, self.results, self.results.answers
        if context.run and isinstance(context.reward, MixedReward):
            answers |= answers_for_types(context.run, results)
            return answers
        n_folds = self._refits(refits)[0]
        folds: list[Fold] = []
        if not context.choices:
            with results.attempt("Ranking episodes by it", "choices"):
                answers["choices"] = self._ranking()
        with results.attempt("Predicting the choices by it", "choices"):
            if context.choices:
                folds = make_folds(context, results, context.choices.view.episode, n_folds)
                answers["choices"] = check_choices(context, results, TableChoices(context), folds)
            elif context.demos and self._has_row_choices:
                folds = make_folds(context, results, context.demos.transitions().episode, n_folds)
                answers["choices"] = check_choices(context, results, RowChoices(context, folds), folds)
        with results.attempt("Measuring its distance from the true reward", "truth"):
            answers["truth"] = self._distance_from_truth()
        with results.attempt("Optimising it", "objective"):
            answers["objective"] = self._objective(folds, retrain)
        if self._is_constant and answers["objective"].result == "yes":
            answers["choices"] = replace(answers["choices"], diagnosis="length")
        if n_folds:
            with results.attempt("Trying a second reward"):
                check_one_reward(context, results)
        with results.attempt("Optimising it in a changed world", "transfer"):
            answers["transfer"] = self._transfer(changed, retrain)
        return answers

    def of_preferences(
        self,
        given: Demos | None,
        comparisons: TableLike | None,
        played: Evaluation | None,
        refits: int | None,
        retrain: int,
        changed: Task | None,
    ) -> dict[Question, Answer]:
        context, results, answers = self.context, self.results, self.results.answers
        answers["preferences"] = check_preferences(context, results, given, comparisons, refits, self._truth)
        with results.attempt("Optimising it", "improvement"):
            answers["improvement"] = self._improvement(None if changed else played, retrain)
        if changed and self._truth:
            with results.attempt("Optimising it in a changed world", "transfer"):
                answers["transfer"] = self._in_changed_world(changed, retrain)
        with results.attempt("Measuring its distance from the true reward", "truth"):
            answers["truth"] = self._distance_from_truth()
        return answers

    def describe(self, refits: int | None) -> None:
        """Run the checks that say more about the reward or the policy, and have no part in the grade."""
        context, results, rollouts = self.context, self.results, self.episodes.rollouts
        with results.attempt("Describing its behaviour"):
            if context.demos:
                check_coverage(context, results, self.episodes.reproduced)
            if rollouts and rollouts.demos and self.episodes.reproduced:
                check_counts(context, results, rollouts.demos, self.episodes.reproduced, rollouts.horizons)
        if context.reward is None or isinstance(context.reward, MixedReward):
            return
        if not isinstance(context.reward, PreferenceReward):
            self._describe_fit(refits)
        baselines = (
            {} if context.choices or isinstance(context.reward, PreferenceReward) else self.episodes.baselines
        )
        if episodes := Demos.concatenate(list(baselines.values())) if baselines else context.demos:
            with results.attempt("Finding what it depends on"):
                check_inputs(context, results, episodes.transitions())

    def _describe_fit(self, refits: int | None) -> None:
        context, results = self.context, self.results
        if context.choices:
            with results.attempt("Ranking episodes by it"):
                self._ranking()
        if count := self._refits(refits)[1]:
            with results.attempt("Measuring its stability"):
                check_stability(context, results, count)
        elif context.n_fitted:
            results.gaps.append(
                "Stability over seeds and resampled episodes. Set --refits to 2 or more to check it."
            )

    def _refits(self, given: int | None) -> tuple[int, int]:
        if not can_refit(self.context):
            return 0, 0
        return default_refits(self.context) if given is None else (given, given)

    def _ranking(self) -> Answer:
        context, rollouts = self.context, self.episodes.ranking_rollouts
        assert context.reward
        if rollouts is None and context.run and context.run.diagnostics.get("model") == "local":
            return check_local_likelihood(context.run.diagnostics)
        if rollouts is None or not self.episodes.baselines:
            return _NO_DEMOS if context.demos is None else _NO_DYNAMICS
        if rollouts.demos and not rollouts.demos.has_actions and "a" in context.reward.reads:
            return Answer.unchecked("The reward reads actions, and the demonstrations have none.")
        return check_ranking(
            context, self.results, RankingTest(context, rollouts, self.episodes.baselines), self._truth
        )

    def _distance_from_truth(self) -> Answer:
        if self.context.is_routing:
            return Answer.unchecked("The distances are not defined for routes.")
        if self.context.task is None:
            return Answer.unchecked("There is no environment, and so no true reward.")
        return check_truth(self.context, self.results, self._true_table) if self._truth else _NO_TRUTH

    def _objective(self, folds: list[Fold], retrain: int) -> Answer:
        context, results, table = self.context, self.results, self._true_table
        if folds and not context.choices and context.discount == 0:
            evidence = (
                "With a discount of 0, optimising is a single choice, so the previous answer holds here too."
            )
            return replace(results.answers["choices"], evidence=evidence, is_proxy=True)
        if context.task and not (context.is_routing or self._has_exact_model):
            if retrain:
                return check_retraining(context, results, retrain, self._truth, self._success)
            if self.episodes.planned_policy:
                return check_optimised(
                    context, results, self.episodes.planned_policy, self._truth, self._success
                )
            return Answer.unchecked(_RETRAIN)
        choices = results.answers["choices"]
        if folds and context.choices:
            by_likeness = check_reproduction(context, results, folds, choices)
        else:
            by_likeness = _NO_DEMOS if context.model else _NO_DYNAMICS
        if table is None or not (by_truth := check_regret(context, results, table)).is_checked:
            return by_likeness
        if (
            by_truth.result != "yes"
            and by_likeness.result == choices.result == "yes"
            and expert_score(context, table) < FAILS
        ):
            evidence = (
                f"{by_truth.evidence} The expert does badly too. To leave that reward out, give --no-truth."
            )
            results.answers["truth"] = Answer(
                "no", f"{results.answers['truth'].evidence} {evidence}", "other aim"
            )
            return by_likeness
        return by_truth

    def _transfer(self, changed: Task | None, retrain: int) -> Answer:
        context, results = self.context, self.results
        found = []
        if (objective := results.answers["objective"]).result != "no":
            if (table := self._true_table) and not objective.is_proxy:
                mdp = table.model.mdp
                starts = ~mdp.is_terminal if mdp.initial is None else mdp.initial
                found.append(
                    check_transfer(context, results, table.model, table.true_reward, starts, is_true=True)
                )
            elif context.model and self._has_exact_model and (goals := goal_rewards(context)):
                found.append(
                    check_transfer(
                        context, results, context.model, goals[0], start_weights(context), is_true=False
                    )
                )
        if changed and self._truth:
            found.append(self._in_changed_world(changed, retrain))
        if found:
            worst = min(found, key=lambda each: ["no", "partly", "yes", "not checked"].index(each.result))
            return Answer(worst.result, " ".join(each.evidence for each in found))
        if objective.result == "no":
            return Answer.unchecked("It already fails in the unchanged environment.")
        if context.task and self._truth:
            return Answer.unchecked("Give a changed world with --env or --env-kwargs.")
        return Answer.unchecked("Without a true reward, nothing says what the expert would do there.")

    def _in_changed_world(self, changed: Task, retrain: int) -> Answer:
        if table := _usable_table(changed):
            return check_regret(self.context, self.results, table, " in the changed world")
        if retrain:
            return check_against_true_training(self.context, self.results, changed, retrain)
        return Answer.unchecked(_RETRAIN)

    def _improvement(self, played: Evaluation | None, retrain: int) -> Answer:
        context = self.context
        if context.task is None or not self._truth:
            return _NO_TRUTH if context.task else _NO_ENV
        if retrain:
            policy = trained(context, context.task, retrain)
            which = f"A policy was trained for {retrain:,} steps."
        elif context.policy:
            policy, which = context.policy, "The run's own policy was played."
        elif self.episodes.planned_policy:
            policy, which = self.episodes.planned_policy, "A plan for it was played."
        else:
            return Answer.unchecked(_RETRAIN)
        if retrain or played is None:
            played = evaluate(policy, context.task, seed=context.seed, demos=context.demos)
        return check_improvement(context, played, which)

    @cached_property
    def _true_table(self) -> EnvTable | None:
        return _usable_table(self.context.task) if self._truth and self.context.task else None

    @property
    def _has_row_choices(self) -> bool:
        """Whether discrete choices can be scored with no table. In a simulator, ranking is quicker."""
        context = self.context
        is_discrete = context.demos is not None and isinstance(context.demos.action_space, Discrete)
        is_soft = context.policy is not None and context.policy.is_soft
        return is_discrete and context.model is None and (is_soft or context.task is None)

    @property
    def _has_exact_model(self) -> bool:
        """A grid over a continuous space only approximates the simulator."""
        model = self.context.model
        return self._true_table is not None or (
            model is not None and (model.index.grid is None or not self.context.task)
        )

    @property
    def _is_constant(self) -> bool:
        context = self.context
        if context.model is None or context.reward is None:
            return False
        table, is_terminal = context.table_of(context.reward), context.model.mdp.is_terminal
        living = table[~is_terminal]
        is_flat = np.ptp(table) == 0 or (
            np.ptp(living) <= 1e-12 * np.abs(living).max() and not table[is_terminal].any()
        )
        return bool(is_flat and is_terminal.any())


def _usable_table(task: Task) -> EnvTable | None:
    table = env_table(task)
    return (
        table
        if table and table.model.is_small and np.isfinite(table.rewards).all() and table.rewards.any()
        else None
    )
