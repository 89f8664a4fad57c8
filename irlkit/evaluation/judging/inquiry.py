"""Running whichever checks a case allows."""

from functools import cached_property

import numpy as np

from irlkit.algorithms import ALGORITHMS
from irlkit.data.demos import Demos
from irlkit.envs.task import Task
from irlkit.evaluation.behaviours import ModelRollouts, Simulator, Stage
from irlkit.evaluation.judging.case import EvalContext
from irlkit.evaluation.judging.choices import check_choices
from irlkit.evaluation.judging.cloning import Prediction, can_clone, check_actions, clone_of
from irlkit.evaluation.judging.dossier import CheckResults, CheckScore
from irlkit.evaluation.judging.inputs import check_inputs
from irlkit.evaluation.judging.ranking import Entrants, RankingTest, check_correlation, check_ranking
from irlkit.evaluation.judging.refits import can_refit, check_stability, usual_refits
from irlkit.evaluation.judging.reproduction import check_counts, check_coverage, check_likeness
from irlkit.evaluation.judging.truth import check_distances, check_regret, regrets, true_table
from irlkit.evaluation.judging.verdict import GOOD, Verdict, on_policy, on_reward
from irlkit.evaluation.returns import Evaluation
from irlkit.models.linear_reward import LinearReward
from irlkit.models.policy import Policy
from irlkit.tabular.index import has_destination
from irlkit.tabular.planning import policy_iteration
from irlkit.tabular.policy import TabularPolicy, always_best
from irlkit.tabular.reward import table_of

_LIKE_RANDOM = 0.35
"""A distance from the demonstrations that two samples of one behaviour can show."""


class Inquiry:
    def __init__(self, case: EvalContext, played: Evaluation | None) -> None:
        self.case, self.dossier, self._played = case, CheckResults(), played
        if case.demos is None and case.run and case.run.manifest.demos and case.run.algorithm in ALGORITHMS:
            self.dossier.gaps.append(
                "Whatever needs the demonstrations, which were not found. Give their file: --demos."
            )

    def of_policy(self) -> Verdict:
        prediction = self._prediction
        return on_policy(self._played, self._compare_behaviour(), prediction)

    def of_reward(self, refits: int | None, retrain: int, truth: bool, changed: Task | None) -> Verdict:
        case, dossier = self.case, self.dossier
        if isinstance(case.reward, LinearReward) and not (
            case.reward.features.named or case.reward.features.function
        ):
            dossier.gaps.append(
                "The reward, whose feature function a run does not store. Judge `run.reward.with_features(function)`."
            )
            return self.of_policy()
        refits = (usual_refits(case) if refits is None else refits) * can_refit(case)
        if case.choices:
            check_choices(case, dossier, refits)
        correlation = self._rank(truth)
        table = true_table(case, case.task) if truth and case.task else None
        trained = False
        if case.task and (table or correlation):
            check_distances(case, dossier, table or Demos.concatenate(list(self._rivals.values())))
            lost = regrets(case, case.task, table, retrain)
            dossier.by_truth = (None if lost is None else check_regret(dossier, lost)) or correlation
            trained = table is None and dossier.by_truth is not correlation
            if lost is None:
                dossier.gaps.append(
                    "Regret, which takes training afresh on the reward. Allow steps for it: --retrain 150000."
                )
        else:
            lack = "are not defined for routes" if case.is_routing else "need a true reward"
            dossier.gaps.append(f"Distance, correlation and regret, which {lack}.")
        if changed and truth:
            self._carry_over(changed, retrain)
        distances = self._compare_behaviour()
        if not case.choices and dossier.is_in_sample and distances.get("chance", 1) < _LIKE_RANDOM:
            dossier.demos_look_random = self._prediction is None or self._prediction.clone_skill < 0.1
        if refits:
            check_stability(case, dossier, refits)
        elif case.seen:
            dossier.gaps.append(
                "Stability over seeds and resampled episodes, which takes fitting again: --refits 2."
            )
        if dossier.is_in_sample:
            dossier.findings.append(
                "No episode was held out, which flatters the reward. Give some that it has not seen: --demos."
            )
        seen = (
            case.demos if case.choices or not self._rivals else Demos.concatenate(list(self._rivals.values()))
        )
        if seen:
            check_inputs(case, dossier, seen.transitions())
        return on_reward(dossier, self._episodes_can_end, trained)

    @cached_property
    def reproduced(self) -> Demos | None:
        """The policy's episodes. That of maxent or apprenticeship errs as often as it believes the expert does."""
        case = self.case
        policy = case.run.policy if case.run else self._planned_policy
        if self._stage is None or policy is None:
            return None
        return self._stage.play(policy, deterministic=not isinstance(policy, TabularPolicy))

    def _rank(self, truth: bool) -> CheckScore | None:
        """Returns the standing by correlation with the true returns, if there are any."""
        case, dossier, stage = self.case, self.dossier, self._stage
        if stage is None or not self._rivals or case.reward is None:
            return None
        if stage.shown and not stage.shown.has_actions and "a" in case.reward.reads:
            dossier.gaps.append("Ranking, since the reward reads actions and the demonstrations have none.")
            return None
        contest = RankingTest(case, stage, self._rivals)
        entrants = Entrants.of(case, contest)
        dossier.is_constant |= entrants.ours.is_constant
        if case.demos:
            is_held_out = case.seen < len(case.demos)
            standing = check_ranking(
                contest, entrants, dossier, "a held-out episode" if is_held_out else "a demonstration"
            )
            if dossier.by_demos is None:
                dossier.by_demos, dossier.is_in_sample = standing, not is_held_out
        returns = contest.true_returns() if truth else None
        return None if returns is None else check_correlation(returns, entrants, dossier)

    def _carry_over(self, changed: Task, retrain: int) -> None:
        lost = regrets(self.case, changed, true_table(self.case, changed), retrain)
        if lost is None:
            self.dossier.gaps.append(
                "Regret in the changed world, which takes training afresh: --retrain 150000."
            )
        elif standing := check_regret(self.dossier, lost, " in the changed world"):
            verb = "carries" if standing.score >= GOOD else "does not carry"
            self.dossier.findings.append(
                f"It {verb} over to the changed world, where acting on it scores {standing.score:.2f}."
            )

    def _compare_behaviour(self) -> dict[str, float]:
        """Returns the distances from the demonstrations."""
        case, stage, reproduced = self.case, self._stage, self.reproduced
        if case.demos is None:
            return {}
        check_coverage(case, self.dossier, reproduced)
        if stage is None or stage.shown is None:
            return {}
        if reproduced:
            check_counts(case, self.dossier, stage.shown, reproduced, stage.horizons)
        if case.reward:
            others = {
                "cloning": self._rivals.get("unperturbed") if self._clone else None,
                "chance": self._rivals.get("random"),
            }
        else:
            is_clone = case.run and case.run.algorithm == "bc"
            others = {
                "cloning": stage.play(self._clone) if self._clone and not is_clone else None,
                "chance": stage.play(None),
            }
        played = {name: demos for name, demos in ({"value": reproduced} | others).items() if demos}
        return check_likeness(case, self.dossier, int(stage.horizons.max()), played)

    @cached_property
    def _stage(self) -> Stage | None:
        case = self.case
        shown = case.demos and (case.demos[case.seen :] or case.demos)
        if case.task and (not case.is_routing or (shown and has_destination(shown.observation_space))):
            return Simulator(case.task, shown, case.seed)
        if (
            case.model
            and shown
            and case.choices
            and not case.is_routing
            and shown.observation_space == case.model.index.observation_space
        ):
            return ModelRollouts(case.model, shown, case.seed)
        return None

    @cached_property
    def _rivals(self) -> dict[str, Demos]:
        case = self.case
        if self._stage is None or case.is_routing:
            return {}
        return self._stage.mixed(self._clone or (case.run.policy if case.run else self._planned_policy))

    @cached_property
    def _prediction(self) -> Prediction | None:
        return (
            check_actions(self.case, self.dossier) if can_clone(self.case) and not self.case.choices else None
        )

    @cached_property
    def _clone(self) -> Policy | None:
        """A stand-in for the expert, which owes nothing to the reward."""
        case = self.case
        if not (case.model and case.choices):
            return self._prediction.clone if self._prediction else None
        if case.is_routing:
            return None
        if case.model.index.grid and case.task and can_clone(case):
            return clone_of(case.choices.view, case)
        available = case.model.mdp.available
        counts = np.zeros(available.shape)
        np.add.at(counts, (case.choices.state, case.choices.action), 1)
        scores = np.where(available, counts + counts.sum(0) / (counts.sum() + 1), -1)
        return TabularPolicy(case.model.index, always_best(scores))

    @cached_property
    def _planned_policy(self) -> Policy | None:
        case = self.case
        if case.model is None or case.reward is None:
            return None
        table = table_of(case.reward, case.model.mdp, case.model.index, case.discount)
        return TabularPolicy(case.model.index, policy_iteration(case.model.mdp, table, case.discount).policy)

    @property
    def _episodes_can_end(self) -> bool:
        if self.case.model:
            return bool(self.case.model.mdp.is_terminal.any())
        return any(
            demos.table["terminated"].any()
            for demos in filter(None, [self.case.demos, *self._rivals.values()])
        )
