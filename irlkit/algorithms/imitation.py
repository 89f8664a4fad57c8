"""The set-up that gail, airl and sqil share: a learner in a simulator, selected by its distance from the expert."""

from dataclasses import replace
from typing import Any

from gymnasium.spaces import Space
from pydantic import NonNegativeInt, PositiveInt

from irlkit.algorithms.cloning import CloningOptions
from irlkit.algorithms.logged_steps import with_likely_endings
from irlkit.algorithms.warm_start import clone, learner_from_demos
from irlkit.data.demos import Demos
from irlkit.data.episode import Episode
from irlkit.data.transitions import Transitions
from irlkit.envs.task import Task
from irlkit.models.neural_policy import NeuralPolicy
from irlkit.models.policy import ConstantPolicy, usual_action
from irlkit.models.reward import Reward
from irlkit.rl import SOLVERS, DeepSolverName, SolverSpec
from irlkit.rl.collector import Collector
from irlkit.rl.learner import Learner, LearnerOptions
from irlkit.rollout import episode_seeds
from irlkit.training.algorithm import FitOptions, Problem, Result, SolverChoice
from irlkit.training.distance_selection import DistanceSelection
from irlkit.training.selection import SelectionOptions

_FOR_ALL_SOLVERS = {"final_rate": 0.5}
"""The reward keeps changing, so the learning rate does not fall to zero."""
_FOR_ACTOR_CRITICS = {
    "learning_rate": 1e-3,
    "fine_tuning_rate": 0.7,
    "steps_per_update": 2,
    "hidden": (128, 128),
    "discount": 0.97,
}
_SOLVER_DEFAULTS: dict[str, dict[str, Any]] = {
    "ppo": {"fine_tuning_rate": 0.7, "exploration": 0.2, "warm_up": 2048},
    **dict.fromkeys(("sac", "td3", "ddpg"), _FOR_ACTOR_CRITICS),
}
_IDLE_STEPS = 5000
_STEPS = {"on-policy": 1_000_000, "off-policy": 150_000}
_PATIENCE = {"on-policy": 200_000, "off-policy": 60_000}


class ImitationOptions(FitOptions, SolverChoice, SelectionOptions):
    solver: DeepSolverName | None = None
    """By default ppo, which takes the least time. sac, td3 and dqn take the fewest steps."""
    steps: NonNegativeInt | None = None
    """A ceiling on environment steps, all of them counted. By default a million, or 150,000 off-policy."""
    clone: bool = True
    """Start from behaviour cloning, where the demonstrations have actions."""
    patience: PositiveInt | None = None
    """Steps without progress before stopping, fewer when near and more when far: 200,000, or 60,000 off-policy."""

    def check(self, demos: Demos, task: Task | None) -> None:
        assert task is not None
        self.learner_options(self.solver_for(task.spaces[1]))
        if self.clone and demos.has_actions:
            CloningOptions().check(demos, task)

    def solver_for(self, action_space: Space) -> SolverSpec:
        solver = SOLVERS[self.solver or "ppo"]
        solver.check_actions(action_space)
        return solver

    def learner_options(self, solver: SolverSpec) -> LearnerOptions:
        defaults = _FOR_ALL_SOLVERS | _SOLVER_DEFAULTS.get(solver.name, {})
        return solver.learner.Options.checked(defaults | self.solver_options | {"network": self.network})


class ImitationSetup:
    """Resolves the options, and builds the collector, the learner and its model selection."""

    def __init__(self, problem: Problem, options: ImitationOptions) -> None:
        assert problem.task is not None
        self.expert = with_likely_endings(problem.transitions)
        self.solver = options.solver_for(problem.task.spaces[1])
        self.is_off_policy = self.solver.family == "off-policy"
        steps = _STEPS[self.solver.family] if options.steps is None else options.steps
        self._options, self._resumes = options.model_copy(update={"steps": steps}), problem.resumes
        self._clones = options.clone and problem.demos.has_actions
        self.learner_options = options.learner_options(self.solver).within(steps)
        envs, processes = self.learner_options.envs, self.learner_options.processes
        self.collector = Collector(problem.task, steps, options.seed, envs, processes)

    def learner(
        self, reward: Reward | None, *, warm_start: bool, restarts: int = 0, **replay: Any
    ) -> Learner:
        """`replay` reaches only an off-policy learner, and its `demos` only if they have actions."""
        options = self._options
        replay = replay if self.is_off_policy else {}
        if not self.expert.demos.has_actions:
            replay.pop("demos", None)
        if warm_start and self._clones:
            return learner_from_demos(
                self.expert, self.solver, self.learner_options, options, reward, self._resumes, **replay
            )
        spaces = self.collector.spaces
        return self.solver.learner(
            *spaces, self.learner_options, seed=options.seed + restarts, device=options.device, **replay
        )

    def selection(self, learner: Learner) -> DistanceSelection:
        return DistanceSelection(self.collector, learner.policy, **self.selection_settings(learner))

    def selection_settings(self, learner: Learner) -> dict[str, Any]:
        """The clone is the first candidate, whether or not the learner starts from it."""
        options = self._options
        start = learner.policy() if learner.is_fine_tuning else None
        if start is None and self._clones and options.keep == "best":
            start = NeuralPolicy(clone(self.expert, self.learner_options, "plain", options, self._resumes))
        return {
            "start": start,
            "start_is_learners": learner.is_fine_tuning,
            "expert": self.expert,
            "patience": options.patience or _PATIENCE[self.solver.family],
            "seed": options.seed,
            "keep": options.keep,
        }

    def idle_steps(self) -> Transitions | None:
        """Steps in the simulator of a policy that always takes the expert's mean action, if any can be spared."""
        collector = self.collector
        policy = ConstantPolicy(self.expert, usual_action(self.expert))
        steps = min(_IDLE_STEPS, collector.max_steps // 20)
        episodes = collector.play(policy, episode_seeds(self._options.seed, "train"), steps)
        if not episodes:
            return None
        return Demos.from_episodes(map(Episode.without_rewards, episodes), collector.schema).transitions()

    def completed(self, result: Result) -> Result:
        """The result, with the values that were taken for open options."""
        return replace(result, resolved={"solver": self.solver.name, "steps": self.collector.max_steps})
