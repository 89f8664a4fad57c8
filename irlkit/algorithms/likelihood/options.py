"""maxent's options, and the choice between a table and the log's own rows that follows from them."""

from typing import Any, ClassVar, Literal

import numpy as np
from gymnasium.spaces import Discrete
from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator

from irlkit.algorithms.likelihood.weighting import sampling_weights
from irlkit.algorithms.model_sources import ModelOptions
from irlkit.algorithms.needs import MAX_COLUMNS, has_continuous_actions
from irlkit.algorithms.tabular_problem import PAIRS_NEED_PATHS
from irlkit.data.demos import Demos
from irlkit.data.spaces import scalar_count
from irlkit.envs.env_table import has_table
from irlkit.envs.mdp import MAX_GRID_AXES, has_few_states
from irlkit.envs.task import Task
from irlkit.errors import IrlkitError, unknown
from irlkit.options import Input, KeyValues
from irlkit.rows.features import RowFeatures, works_on_rows
from irlkit.rows.inputs import action_labels
from irlkit.tabular.discretise import can_discretise
from irlkit.tabular.estimate import grid_for
from irlkit.tabular.index import has_destination
from irlkit.training.algorithm import FitOptions

_MIN_STEPS_PER_CELL = 10
_CONTROL_OPTIONS = ("features", "discount", "horizon", "max_iterations", "holdout")
"""Those of maxent's own options that apply to continuous actions."""


class Options(ModelOptions):
    sources: ClassVar[tuple[str, ...]] = ("logs", "rows")

    mdp: Input = None
    """The model: a table of transitions or of a graph's edges, or an .npz of arrays. "logs" estimates a table,
    and "rows" uses regression instead. By default the environment's, else whichever of those two suits the data."""
    features: Input = None
    """A formula like 'action + time + cost:income + I(wait / 60)', which may also hold columns, one-hot, step, grid:N,
    rbf:N or polynomial:N; a table; or file.py:function. By default the model's own, else a selection."""
    discount: float | None = Field(default=None, ge=0, le=1)
    """0 is for decision makers who do not look ahead. By default the environment's `discount` attribute, else 0.99;
    1 with a horizon, paths or continuous actions; and 0 for a log that given features explain without look-ahead."""
    fixed: KeyValues = None
    """Weights to hold at known values, like cost=-1."""
    sampling_weights: Input = None
    """An observation's column, or a table of episode ids and `weight`; from Python, also one number an episode."""
    estimate_discount: bool = False
    """Estimate the discount too, with a profile interval. If it is not identified, --discount is used."""
    types: PositiveInt | Literal["auto"] | None = None
    """Fit this many rewards, one for each type of decision maker. auto chooses the number on held-out episodes."""
    switching: bool = False
    """Let the type change within an episode. Without --types, their number is chosen."""
    restarts: PositiveInt = 4
    """Random starts for a fit of types."""
    select: bool | None = None
    """Keep only the features that the choices support. By default, if neither features nor l2 are given."""
    available: Literal["all", "seen"] = "all"
    """In a table from the logs, which actions a state offers. "seen" suits actions that are a graph's edges."""
    model: Literal["causal", "paths"] = "causal"
    """causal suits any dynamics. paths is for trips through a graph, each with its own destination."""
    horizon: PositiveInt | None = None
    """For an expert who knows that episodes stop after this many steps. The discount is then 1 by default."""
    hidden: tuple[PositiveInt, ...] = ()
    """Widths of hidden layers, for a neural reward, like 32 32. By default the reward is linear."""
    anchor: tuple[str | int, ...] = ()
    """For a neural reward on rows, the actions whose mean reward is known. By default the commonest one."""
    anchor_reward: float = 0.0
    """The mean reward of the anchor actions, in every state."""
    l2: NonNegativeFloat | None = None
    """The L2 penalty on weights, each times its feature's range. By default 0 for a few features with
    finite estimates, and otherwise chosen from the data."""
    holdout: float = Field(default=0.2, ge=0, lt=1)
    """The share of episodes held out to judge the fit. The final weights use them all."""
    max_iterations: PositiveInt | None = None
    """The most iterations of each optimisation: by default 100 Newton steps, 1,000 of L-BFGS for many parameters, or
    2,000 or more of Adam for a network on rows."""

    @field_validator("fixed")
    @classmethod
    def _with_numbers(cls, fixed: dict[str, Any] | None) -> dict[str, float] | None:
        """Split at the last =, since a name like day=weekend holds one too."""
        pairs = (f"{name}={value}".rpartition("=") for name, value in (fixed or {}).items())
        numbers = {name.strip(): float(value) for name, _, value in pairs}
        if not np.isfinite(list(numbers.values())).all():
            raise ValueError("A weight must be a finite number")
        return numbers or None

    @property
    def selects(self) -> bool:
        is_open = self.features is None and self.l2 is None and not self.hidden and self.model == "causal"
        is_open &= not (self.fixed or self.estimate_discount)
        return is_open if self.select is None else self.select

    @property
    def guesses_discount(self) -> bool:
        """Whether one linear reward of given features is fitted with neither a discount nor a model."""
        is_plain = self.features is not None and not (
            self.selects or self.hidden or self.has_types or self.l2
        )
        return is_plain and self.discount is None and not self.has_given_model

    @property
    def is_anchored(self) -> bool:
        return bool(self.anchor or self.anchor_reward)

    @property
    def has_types(self) -> bool:
        return self.switching if self.types is None else self.types != 1

    def check(self, demos: Demos, task: Task | None) -> None:
        if has_continuous_actions(demos) and self.mdp is None:
            self._check_for_controls(demos)
            return
        if self.has_types:
            self._check_for_types()
        if self.model == "paths" and (self.horizon or self.hidden or self.discount not in (None, 1)):
            raise IrlkitError("The path model is linear and undiscounted, with no horizon.")
        if self.model != "paths" and has_destination(demos.observation_space):
            raise IrlkitError(PAIRS_NEED_PATHS)
        if self.model == "causal" and self.discount == 1 and not self.horizon:
            raise IrlkitError("Without --horizon, maxent needs a discount below 1.")
        if self.select and (self.hidden or self.model == "paths"):
            raise IrlkitError("--select goes with a linear reward and the causal model.")
        if self.is_anchored and not self.hidden:
            raise IrlkitError("--anchor and --anchor-reward go with a neural reward. Add --hidden 32 32.")
        if (self.fixed or self.estimate_discount) and (self.hidden or self.select):
            raise IrlkitError(
                "--fixed and --estimate-discount go with a linear reward, and without --select."
            )
        if self.estimate_discount and (self.model == "paths" or self.l2 or self.sampling_weights is not None):
            raise IrlkitError(
                "--estimate-discount needs the causal model, with no penalty and no sampling weights."
            )
        sampling_weights(self.sampling_weights, demos.transitions())
        super().check(demos, task)
        if choose_rows(self, demos, task)[0]:
            labels = [str(label) for label in action_labels(demos.schema)]
            for action in set(map(str, self.anchor)) - set(labels):
                raise unknown("action", action, labels)
            if len(labels) == 1:
                raise IrlkitError(
                    "The expert never had a choice: there is one action. No reward can be estimated."
                )
            self._check_horizon(demos)

    def _check_for_types(self) -> None:
        if self.hidden or self.estimate_discount or self.sampling_weights is not None:
            raise IrlkitError("--types goes with a linear reward, a given discount and no sampling weights.")
        if self.switching and self.subsample > 1:
            raise IrlkitError("--switching needs every step, so leave --subsample out.")
        if self.types in (None, "auto") and not self.holdout:
            raise IrlkitError(
                "The number of types is chosen on held-out episodes. Give --types, or --holdout above 0."
            )

    def _check_for_controls(self, demos: Demos) -> None:
        for name, field in Options.model_fields.items():
            applies = name in _CONTROL_OPTIONS or (name in FitOptions.model_fields and name != "subsample")
            if not (applies or np.array_equal(getattr(self, name), field.default)):
                raise IrlkitError(
                    f"--{name.replace('_', '-')} is for discrete actions, and these are continuous."
                )
        self._check_horizon(demos)

    def _check_horizon(self, demos: Demos) -> None:
        if self.horizon and (longest := demos.lengths.max()) > self.horizon:
            raise IrlkitError(f"An episode has {longest:,} steps, more than the horizon of {self.horizon:,}.")


def choose_rows(options: Options, demos: Demos, task: Task | None) -> tuple[bool, str]:
    """Decide whether to fit on the rows themselves or in a table, and say why."""
    source, space = options.mdp if isinstance(options.mdp, str) else None, demos.observation_space
    table_reason = _reason_for_a_table(options, demos)
    if source == "rows" or options.is_anchored:
        if not isinstance(demos.action_space, Discrete) or scalar_count(space) > MAX_COLUMNS:
            raise IrlkitError(
                f"A fit on rows needs one discrete action, and at most {MAX_COLUMNS:,} columns."
            )
        if table_reason or (options.mdp is not None and source != "rows"):
            asked = "--mdp rows" if source == "rows" else "--anchor"
            raise IrlkitError(f"{asked} fits with no table, but {table_reason or 'a model is given'}.")
        return True, "it was asked for"
    if options.mdp is not None:
        return False, "it was asked for" if source == "logs" else "a model was given"
    if isinstance(options.features, RowFeatures):
        return True, "the features are those of a fit on rows"
    if task:
        with task.make() as env:
            is_tabular, is_small = has_table(env), can_discretise(env)
        if is_tabular or is_small:
            return (
                False,
                "the environment has a table" if is_tabular else "the simulator can be set to any state",
            )
    if table_reason:
        if not has_few_states(space):
            raise IrlkitError(
                f"A table takes discrete states or at most {MAX_GRID_AXES} numbers, not {space}, but {table_reason}."
            )
        return False, table_reason
    if not _masks_follow_the_state(demos):
        return True, "the available actions differ from row to row"
    if isinstance(space, Discrete):
        return False, "the states are discrete, so a table loses nothing"
    if not has_few_states(space):
        return True, "the columns are too many or too mixed for a table"
    if isinstance(options.features, str) and "one-hot" in options.features:
        return False, "one-hot features are one for each cell"
    steps = demos.transitions()
    points = steps.obs[""].reshape(len(steps), -1)
    grid = None if (points % 1).any() else grid_for(steps, None)
    if grid is None or not np.allclose(grid.widths, 1):
        return True, "the columns are continuous, and bins would blur them"
    if grid.size * _MIN_STEPS_PER_CELL > len(steps):
        return True, f"the columns have {grid.size:,} combinations, too many for {len(steps):,} steps"
    return False, "the columns are whole numbers with few combinations, so a table loses nothing"


def _masks_follow_the_state(demos: Demos) -> bool:
    if demos.available is None or not has_few_states(demos.observation_space):
        return True
    steps = demos.transitions()
    states = steps.obs[""].reshape(len(steps), -1)
    return len(np.unique(states, axis=0)) == len(np.unique(np.hstack([states, demos.available]), axis=0))


def _reason_for_a_table(options: Options, demos: Demos) -> str | None:
    """Say what rules out a fit on rows, if anything does."""
    reasons = {
        "the actions must be inferred from a model": not demos.has_actions,
        "the path model needs a graph": options.model == "paths",
        "--bins needs a table of states": options.bins,
        "--available seen needs states": options.available == "seen",
        "a neural reward with a horizon needs a table": options.hidden and options.horizon,
        "the features are given state by state": not works_on_rows(options.features, demos.schema),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)
