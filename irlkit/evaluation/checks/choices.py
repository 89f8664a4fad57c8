"""Does a reward explain the expert's held-out choices, beside controls?

A reward says nothing of how often the expert errs, and has no natural scale. So its action values Q become
probabilities ∝ exp(β Q), with β fitted on the other episodes. Q is that of exact or of soft planning, and each
action is weighted by its frequency or not, whichever does better there. The controls get the same freedom.
"""

from contextlib import suppress

import numpy as np
from gymnasium.spaces import Discrete

from irlkit.data.transitions import Transitions
from irlkit.errors import IrlkitError
from irlkit.evaluation.boltzmann import Boltzmann
from irlkit.evaluation.candidates import constants, untrained
from irlkit.evaluation.checks import Answer, CheckResults
from irlkit.evaluation.checks.actions import PREDICTS_WELL, action_probabilities, clone_of, log_probabilities
from irlkit.evaluation.checks.folds import Fold
from irlkit.evaluation.context import EvalContext
from irlkit.models.reward import Reward
from irlkit.progress import Diagnostics, progress_bar
from irlkit.rows.dynamics import LoggedDynamics
from irlkit.runs.display import has_weights
from irlkit.tabular.indexed import destinations
from irlkit.tabular.planning import backward_induction, policy_iteration
from irlkit.tabular.routes import RoutePolicy, network_of, successors

_SMALL_MODEL = 20_000
_STEPS_A_WEIGHT = 20
"""With this many steps for each weight, a fit cannot overfit much."""
_LEAST_SPAN = {"log-likelihood": 1e-12, "action agreement": 0.2}


class TableChoices:
    """The choices in a model, grouped by situation: a state and, where it matters, a time or a destination."""

    def __init__(self, context: EvalContext) -> None:
        assert context.model
        assert context.choices
        self._context, self._model, steps = context, context.model, context.choices
        self.steps: Transitions = steps.view
        self.action = steps.action
        if context.is_routing:
            detail = destinations(steps, self._model.mdp, self._model.index)
        else:
            detail = steps.view.time.clip(max=(context.config.get("horizon") or 1) - 1)
        distinct, self.situation = np.unique(
            np.column_stack([steps.state, detail]), axis=0, return_inverse=True
        )
        self._state, self._detail = distinct.T
        self.available = self._model.mdp.available[self._state]
        self.n_controls = (
            9 if self._model.mdp.available.size <= _SMALL_MODEL and not context.is_routing else 3
        )
        self.revisits = self._model.index.grid is None or not steps.view.demos.has_actions
        """Whether situations recur, so that counting in each can clone the expert."""

    def q_values(self, reward: Reward, sign: float = 1) -> list[np.ndarray]:
        context, mdp = self._context, self._model.mdp
        table = sign * context.table_of(reward)
        if context.is_routing:
            policy = route_policy(context, table)
            probabilities = np.zeros(self.available.shape)
            for destination in np.unique(self._detail):
                rows = self._detail == destination
                probabilities[rows] = policy.probabilities(destination)[self._state[rows]]
            return [np.log(probabilities, out=np.full_like(probabilities, -np.inf), where=probabilities > 0)]
        if horizon := context.config.get("horizon"):
            discount = context.config["discount"]
            plans = (backward_induction(mdp, table, horizon, discount, soft=soft) for soft in (False, True))
            return [plan.q[self._detail, self._state] for plan in plans]
        return [
            policy_iteration(mdp, table, context.discount, soft=soft).q[self._state] for soft in (False, True)
        ]


class RowChoices:
    """The choices in a log with no table, where each row is a situation of its own."""

    n_controls = 0  # Planning on rows takes seconds for each.
    revisits = False

    def __init__(self, context: EvalContext, folds: list[Fold]) -> None:
        assert context.demos
        space = context.demos.action_space
        assert isinstance(space, Discrete)
        self._context, self.steps = context, context.demos.transitions()
        self.action, self.situation = self.steps.expert_acts[""] - space.start, np.arange(len(self.steps))
        soft = {fold.reward: fold.policy for fold in folds if fold.policy and fold.policy.is_soft}
        self._log_probs = {reward: log_probabilities(policy, self.steps) for reward, policy in soft.items()}
        first = next(iter(self._log_probs.values()), None)
        self.available = (
            np.ones((len(self.steps), int(space.n)), bool) if first is None else np.isfinite(first)
        )
        self.available[self.situation, self.action] = True

    def q_values(self, reward: Reward, sign: float = 1) -> list[np.ndarray]:
        """Return Q from a fit's own soft-optimal policy or, for any other reward, by regressions on the log."""
        if (q_values := self._log_probs.get(reward)) is None:
            context = self._context
            q_values = LoggedDynamics(self.steps, context.discount, context.config.get("horizon")).q_values(
                reward
            )
        return [sign * q_values]


Choices = TableChoices | RowChoices


def route_policy(context: EvalContext, table: np.ndarray) -> RoutePolicy:
    """Return the path model's policy. A reward under which trips would never end is made costlier until they do."""
    assert context.model
    next_states = successors(context.model.mdp)
    for cost in np.append(0, 2.0 ** np.arange(-2, 12)):
        with suppress(IrlkitError):
            return RoutePolicy(context.model.index, network_of(next_states, table - cost))
    return RoutePolicy(context.model.index, network_of(next_states, table - table.max() - 2))


def check_choices(context: EvalContext, results: CheckResults, choices: Choices, folds: list[Fold]) -> Answer:
    reward, episode, available = context.reward, choices.steps.episode, choices.available
    assert reward
    tested = np.logical_or.reduce([fold.test for fold in folds])
    cells = choices.situation * available.shape[1] + choices.action
    counts = [
        np.bincount(cells[~fold.test], minlength=available.size).reshape(available.shape) for fold in folds
    ]

    def scores(probabilities: list[np.ndarray]) -> dict[str, np.ndarray]:
        """Score each held-out step by its own fold's probabilities, which are given for each situation."""
        by_step = np.zeros((len(episode), available.shape[1]))
        for fold, each in zip(folds, probabilities, strict=True):
            by_step[fold.test] = each[choices.situation[fold.test]]
        by_step, taken = by_step[tested], (np.arange(tested.sum()), choices.action[tested])
        likeliest = by_step >= by_step.max(1, keepdims=True) * (1 - 1e-9)
        return {
            "log-likelihood": np.log(by_step[taken]),
            "action agreement": likeliest[taken] / likeliest.sum(1),
        }

    def acting_on(rewards: list[Reward], sign: float = 1) -> dict[str, np.ndarray]:
        q_values = {each: choices.q_values(each, sign) for each in dict.fromkeys(rewards)}
        by_fold = zip((rewards * len(folds))[: len(folds)], counts, strict=True)
        return scores(
            [Boltzmann.fit(q_values[r], n, available)(q_values[r], available, n.sum()) for r, n in by_fold]
        )

    def likelihood(each: dict[str, np.ndarray]) -> float:
        return float(each["log-likelihood"].mean())

    own = acting_on([fold.reward for fold in folds])
    floor = negated = chance = scores([_frequencies(each, available) for each in counts])
    cloning = scores(
        [_cloned(context, choices, fold, each) for fold, each in zip(folds, counts, strict=True)]
    )
    columns = {"cloning": cloning, "chance": chance}
    if choices.n_controls:
        rng = context.rng("controls")
        with progress_bar("Planning for the controls", None):
            negated = acting_on([reward], -1)
            # Soft planning favours staying alive and keeping options open, which is no credit to any reward.
            floor = max(chance, acting_on([reward], 0), key=likelihood)
            drawn = [
                acting_on([untrained(reward, rng, choices.steps)])
                for _ in range(1 if results.brief else choices.n_controls)
            ]
            columns["untrained"] = sorted(drawn, key=likelihood)[len(drawn) // 2]
            columns["constant"] = max((acting_on([each]) for each in constants(reward)), key=likelihood)
    in_sample = folds[0].reward is reward and episode[tested].min() < context.n_fitted
    which = "the episodes that it was fitted to" if in_sample else "held-out episodes"
    meanings = {
        "log-likelihood": f"Of each choice in {which}, if the expert acts on the reward. Chance goes by frequency.",
        "action agreement": f"The share of choices in {which} that are the reward's best.",
    }
    for name, meaning in meanings.items():
        results.add(
            name, meaning, own[name].mean(), **{column: each[name].mean() for column, each in columns.items()}
        )

    def skill(candidate: dict[str, np.ndarray]) -> float:
        """Return the gain over no reward, as a share of the best gain here, or 0 if it could be luck.

        Likelihood sees a rare action that agreement cannot. Agreement forgives a few surprises.
        """
        shares = [0.0]
        for name, least in _LEAST_SPAN.items():
            gains = candidate[name] - floor[name]
            span = max(
                least,
                *(
                    (each[name] - floor[name]).mean()
                    for each in (own, negated, cloning, columns.get("constant", own))
                ),
            )
            if gains.mean() > _three_standard_errors(gains, episode[tested]) + 1e-9:
                shares.append(float(gains.mean() / span))
        return max(shares)

    evidence = (
        f"On {which}, the log-likelihood of a choice is {likelihood(own):.3g}, against {likelihood(cloning):.3g} by "
        f"cloning and {likelihood(floor):.3g} with no reward."
    )
    if not (score := skill(own)):
        if skill(negated) >= PREDICTS_WELL:
            return Answer("no", f"{evidence} Its negative explains them.", "backwards")
        evidence += " Its gain is within three standard errors, and could be luck." * (
            likelihood(own) > likelihood(floor)
        )
        return Answer("no", evidence + " A clone does not clearly beat that either." * (not skill(cloning)))
    n_weights = len(context.run.summary()) if context.run and has_weights(context.run) else np.inf
    if in_sample and n_weights * _STEPS_A_WEIGHT > len(episode):
        return Answer.unchecked(
            f"No episode was held out. Give others with --demos, or set --refits to 1. {evidence}"
        )
    return Answer("yes" if score >= PREDICTS_WELL else "partly", evidence)


def check_local_likelihood(facts: Diagnostics) -> Answer:
    """Answer for continuous actions with no simulator, from the fit's own test against a linear regression."""
    own, chance = facts["log_likelihood_per_step"], facts["log_likelihood_of_chance"]
    evidence = (
        f"On the episodes that it was fitted to, the log-density of an action is {own:.3g}, against {chance:.3g} with "
        f"no reward. A linear regression does {'no ' * facts['explains_the_mean']}better."
    )
    return Answer(
        "no" if own < chance + 0.01 else "yes" if facts["explains_the_mean"] else "partly", evidence
    )


def _frequencies(counts: np.ndarray, available: np.ndarray) -> np.ndarray:
    odds = available * (counts.sum(0) + 0.5)
    return odds / odds.sum(1, keepdims=True)


def _cloned(context: EvalContext, choices: Choices, fold: Fold, counts: np.ndarray) -> np.ndarray:
    """Return a clone's probabilities in each situation: by counting or, where few recur, by a network."""
    if not choices.revisits and (clone := clone_of(choices.steps[~fold.test], context.seed)):
        first = np.unique(choices.situation, return_index=True)[1]
        probabilities = action_probabilities(clone, choices.steps[first], counts.sum())
        if probabilities is not None:
            probabilities *= choices.available
            return probabilities / probabilities.sum(1, keepdims=True)
    prior, totals, taken = _frequencies(counts, choices.available), counts.sum(1, keepdims=True), counts > 0

    def leave_one_out(strength: float) -> float:
        return counts[taken] @ np.log(
            ((counts - 1 + strength * prior) / (totals - 1 + strength + (totals == 0)))[taken]
        )

    strength = max(np.geomspace(0.03, 1e4, 12), key=leave_one_out)
    return (counts + strength * prior) / (totals + strength)


def _three_standard_errors(differences: np.ndarray, episode: np.ndarray) -> float:
    """Return three standard errors of the mean, clustered by episode or, if those are few, by ten blocks of steps."""
    cluster = np.unique(episode, return_inverse=True)[1]
    if cluster.max() < 4:
        cluster = np.arange(len(cluster)) * min(10, len(cluster)) // len(cluster)
    sums = np.bincount(cluster, differences - differences.mean())
    return float(3 * np.sqrt(sums @ sums * len(sums) / max(len(sums) - 1, 1)) / len(differences))
