"""maxent in a given model, where the observation also holds attributes of the person or the trip."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from irlkit.algorithms.likelihood.options import Options
from irlkit.algorithms.likelihood.weighting import is_column, sampling_weights
from irlkit.algorithms.model_sources import as_mdp, with_labels
from irlkit.data.dataframe import scalar_columns
from irlkit.data.demos import Demos
from irlkit.data.spaces import scalar_count, take
from irlkit.errors import IrlkitError, listing
from irlkit.models.expressions import Expression, with_backticks
from irlkit.models.feature_sources import model_variables
from irlkit.models.feature_specs import Parts
from irlkit.models.formulas import parse_formula
from irlkit.models.reward_forms import LinearForm
from irlkit.tabular.attributes import AttributeModel, AttributePolicy, AttributeReward
from irlkit.tabular.index import has_destination
from irlkit.tabular.reward import TabularReward
from irlkit.training.algorithm import Problem, Result

Fit = Callable[[Options], Result]

_MAX_COLUMNS = 100
_MAX_ROUTE_GROUPS = 50


def has_attributes(options: Options, demos: Demos) -> bool:
    """Whether a model is given whose states are one column, and the observation has several."""
    space, mdp = demos.observation_space, options.mdp
    is_wide = 1 < scalar_count(space) <= _MAX_COLUMNS and not has_destination(space)
    return options.has_given_model and is_wide and getattr(mdp, "grid", None) is None


def with_attributes(problem: Problem, options: Options, fitter: Callable[[Problem, Options], Fit]) -> Fit:
    """Set up the fit in a stack of models, one for each group, and return its reward over the user's own columns."""
    if options.has_types:
        raise IrlkitError(
            "--types takes no attributes beside a model's state. Import the state's column alone."
        )
    model = _model(problem.demos, options)
    demos, stack, groups = model.in_one_table(problem.demos)
    if options.model == "paths" and len(groups) > _MAX_ROUTE_GROUPS:
        raise IrlkitError(
            f"{listing(model.attributes)} take {len(groups):,} combinations of values, and the path model allows "
            f"{_MAX_ROUTE_GROUPS}. Put them in classes."
        )
    changes = {"mdp": stack, "terminal": (), "features": model.features(stack)}
    if is_column(options.sampling_weights):
        weights = sampling_weights(options.sampling_weights, problem.demos.transitions())
        changes["sampling_weights"] = np.asarray(weights)[demos.step_offsets[:-1]]
    stacked = replace(problem, demos=demos, transitions=replace(problem.transitions, demos=demos))
    fit = fitter(stacked, options.model_copy(update=changes))

    def unstacked(each: Options) -> Result:
        result = fit(each.model_copy(update=changes))
        assert isinstance(result.reward, TabularReward)
        assert isinstance(result.reward.form, LinearForm)
        reward = AttributeReward(model, result.reward.form)
        facts = {"states": model.mdp.n_states, "attributes": model.attributes, "groups": len(groups)}
        return replace(
            result,
            policy=AttributePolicy(reward, result.resolved["discount"], each.horizon),
            reward=reward,
            model=None,
            diagnostics=result.diagnostics | facts,
            resolved=result.resolved | {"features": model.formula},
        )

    return unstacked


def _model(demos: Demos, options: Options) -> AttributeModel:
    """Tell the state's column from the attributes, and find those that the formula reads."""
    schema, obs = demos.schema, take(demos.leaves("observations"), slice(None))
    columns = dict(
        zip(schema.observation_columns, scalar_columns(schema.observation_space, obs), strict=True)
    )
    within = ~np.isin(np.arange(1, demos.observation_offsets[-1]), demos.observation_offsets)
    changing = [name for name, values in columns.items() if (values[1:] != values[:-1])[within].any()]
    if len(changing) != 1:
        raise IrlkitError(
            "With a model, one column is its state, and the others are attributes that stay the same through an "
            f"episode. Here {listing(changing) or 'none'} change. Choose the columns with `irlkit import --obs`."
        )
    mdp = with_labels(as_mdp(options.mdp, options.terminal), schema)
    names = [*columns, *model_variables(mdp, ()).names]
    parts = (
        Parts.of(options.features, names, always_formula=True) if isinstance(options.features, str) else None
    )
    if (
        parts is None
        or parts.named
        or parts.outside
        or options.hidden
        or options.per_action
        or options.select
    ):
        raise IrlkitError(
            "Attributes need a linear reward by a formula of columns, such as --features 'cost + cost:income'. To "
            f"leave them out, import with --obs {changing[0]}."
        )
    terms = parse_formula(with_backticks(parts.formula, names))
    read = {name for term in terms for factor in term for name in Expression(factor).names}
    if not (attributes := [name for name in columns if name in read - set(changing)]):
        attributes = [
            min(
                (name for name in columns if name not in changing),
                key=lambda name: len(np.unique(columns[name])),
            )
        ]
    levels = {
        name: np.unique(columns[name]).tolist() for name in attributes if columns[name].dtype.kind == "U"
    }
    if mdp.states is not None and mdp.states.dtype.kind == "U":
        levels[changing[0]] = mdp.states.tolist()
    return AttributeModel(schema, mdp, changing[0], attributes, parts.formula, levels)
