"""PlayedEpisodes: the episodes that several checks share, each kind played once and only if it is needed."""

from functools import cached_property

from irlkit.data.demos import Demos
from irlkit.evaluation.baselines import HOLD_STILL, ZERO, trivial_policies
from irlkit.evaluation.checks.actions import clone_of
from irlkit.evaluation.checks.planning import completed
from irlkit.evaluation.checks.ranking import TRIVIAL
from irlkit.evaluation.context import EvalContext
from irlkit.evaluation.rollouts import STEPS, ModelRollouts, Rollouts, SimulatorRollouts
from irlkit.models.policy import Policy
from irlkit.tabular.index import has_destination
from irlkit.tabular.planning import policy_iteration
from irlkit.tabular.policy import TabularPolicy, always_best

_MAX_COUNTED_STEPS = 20_000


class PlayedEpisodes:
    def __init__(self, context: EvalContext) -> None:
        self.context = context

    @cached_property
    def reproduced(self) -> Demos | None:
        """The policy's episodes. A tabular policy errs as often as its fit believes the expert does."""
        policy = self.context.policy or self.planned_policy
        if self.rollouts is None or policy is None:
            return None
        return self.rollouts.play(
            policy, deterministic=not (policy.is_soft or isinstance(policy, TabularPolicy))
        )

    @cached_property
    def rollouts(self) -> Rollouts | None:
        return self._rollouts_of(STEPS)

    @cached_property
    def ranking_rollouts(self) -> Rollouts | None:
        """The rollouts for ranking. In a model the ranking decides nothing, so fewer episodes do."""
        return self._rollouts_of(STEPS // 4) if self.context.choices else self.rollouts

    def _rollouts_of(self, steps: int) -> Rollouts | None:
        context, demos = self.context, self.context.test_demos
        if context.task and (not context.is_routing or (demos and has_destination(demos.observation_space))):
            return SimulatorRollouts(context.task, demos, context.seed, steps)
        if context.model and context.choices and demos and not context.is_routing:
            is_table = isinstance(context.policy, TabularPolicy | None)
            if is_table and demos.observation_space == context.model.index.observation_space:
                return ModelRollouts(context.model, demos, context.seed, steps)
        return None

    @cached_property
    def baselines(self) -> dict[str, Demos]:
        """Worse behaviour than the expert's: a clone under rising noise, and a policy that does nothing."""
        context, rollouts = self.context, self.ranking_rollouts
        if rollouts is None or context.is_routing:
            return {}
        baselines = rollouts.mixed(self._clone() or context.policy or self.planned_policy)
        if context.task and context.demos and context.demos.has_actions:
            idle = trivial_policies(context.demos.transitions()[:_MAX_COUNTED_STEPS])
            if policy := idle.get(HOLD_STILL) or idle.get(ZERO):
                baselines[TRIVIAL] = rollouts.play(policy)
        return baselines

    def _clone(self) -> Policy | None:
        context = self.context
        if context.model and context.choices and not (context.model.index.grid and context.task):
            cloned = completed(
                context.model.mdp.uniform_policy, context.choices.state, context.choices.action
            )
            return TabularPolicy(context.model.index, always_best(cloned))
        return clone_of(context.demos.transitions(), context.seed) if context.demos else None

    @cached_property
    def planned_policy(self) -> Policy | None:
        context = self.context
        if context.model is None or context.reward is None:
            return None
        plan = policy_iteration(context.model.mdp, context.table_of(context.reward), context.discount)
        return TabularPolicy(context.model.index, plan.policy)
