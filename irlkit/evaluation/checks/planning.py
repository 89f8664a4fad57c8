"""Does planning on a reward, in a model, give the expert's behaviour?

The true reward answers that exactly. Without it, the plan is compared with the demonstrations in two ways: by where
it spends its time, and by how soon it arrives where the expert ends up.
"""

from functools import cache

import numpy as np

from irlkit.envs.mdp import TabularMDP
from irlkit.evaluation.boltzmann import Boltzmann
from irlkit.evaluation.candidates import EnvTable
from irlkit.evaluation.checks import GOOD, Answer, CheckResults, result_of
from irlkit.evaluation.checks.choices import route_policy
from irlkit.evaluation.checks.folds import Fold
from irlkit.evaluation.context import EvalContext
from irlkit.evaluation.regret import UNTRAINED_PLANS, PolicyScorer, constant_policy, planned_returns
from irlkit.models.reward import Reward
from irlkit.tabular.indexed import IndexedTransitions, destinations
from irlkit.tabular.planning import policy_iteration
from irlkit.tabular.policy import choose
from irlkit.tabular.resolvent import Resolvent
from irlkit.tabular.reward import reward_table
from irlkit.tabular.routes import successors

PLANS_WELL = 0.75
"""A little below GOOD, since this scale runs up to the optimal policy and not to the expert."""
SAME_VISITS = 0.6
_LEAST_SPAN = 0.05
_MAX_TRIPS = 100


def check_regret(context: EvalContext, results: CheckResults, table: EnvTable, where: str = "") -> Answer:
    assert context.reward
    model, scorer = table.model, PolicyScorer(table.model.mdp, table.rewards, context.discount)
    returns = planned_returns(
        context.reward, model, scorer, context.seed, 1 if results.brief else UNTRAINED_PLANS
    )
    scores = {name: scorer.score(value) for name, value in returns.items()}
    if np.isnan(score := scores["reward"]):
        return Answer.unchecked(f"By the true reward{where}, a trivial policy is as good as any.")
    meaning = "The true return that is lost by planning on it: 0 is none, and 1 is as much as a trivial policy loses."
    regrets = {name: 1 - scores[name] for name in ("constant", "untrained", "trivial")}
    results.add(f"regret{where}", meaning, 1 - score, **regrets, chance=1 - scores["random"])
    evidence = (
        f"Planning on it{where} scores {round(score, 2) + 0:.2f} by the true reward, "
        "where 1 is optimal and 0 is a trivial policy."
    )
    if min(score, scores["constant"]) >= PLANS_WELL and not where:
        evidence += " So does a constant reward, so this task is a weak test of a reward."
    if result_of(score) == "no":
        negated = -reward_table(context.reward, model.mdp, model.index, context.discount)
        if (negated_score := scorer.score(scorer.value_of_plan(negated))) >= PLANS_WELL:
            return Answer("no", f"{evidence} Its negative scores {negated_score:.2f}.", "backwards")
    return Answer(result_of(score, PLANS_WELL), evidence)


def expert_score(context: EvalContext, table: EnvTable) -> float:
    """Score the demonstrated choices by the true reward."""
    assert context.model
    assert context.choices
    mdp = table.model.mdp
    if mdp.available.shape != context.model.mdp.available.shape:
        return np.nan
    scorer = PolicyScorer(mdp, table.rewards, context.discount, _starts_of(mdp, context.choices))
    return _score_of_choices(scorer, context.choices)


def _score_of_choices(scorer: PolicyScorer, steps: IndexedTransitions) -> float:
    """Score the expert's choices, taking it to be optimal wherever it was never seen."""
    optimal = policy_iteration(scorer.mdp, scorer.rewards, scorer.discount).policy
    return scorer.score(scorer.value(completed(optimal, steps.state, steps.action)))


def _starts_of(mdp: TabularMDP, steps: IndexedTransitions) -> np.ndarray:
    first = steps.state[np.diff(steps.view.episode, prepend=-1) != 0]
    return np.bincount(first, minlength=mdp.n_states) / len(first)


def check_reproduction(
    context: EvalContext, results: CheckResults, folds: list[Fold], choices: Answer
) -> Answer:
    assert context.model
    assert context.choices
    assert context.reward
    if context.is_routing:
        return _check_routes(context, results, folds)
    (visits, trivial), goals = _visit_scores(context, folds, 1), goal_rewards(context)
    if np.isnan(visits):
        evidence = (
            "The choices hardly change which states are visited, so the previous answer holds here too."
        )
        return Answer(choices.result, evidence, choices.diagnosis, is_proxy=True)
    mdp, table = context.model.mdp, context.table_of(context.reward)

    def arrival(sign: float) -> float:
        if goals is None:
            return np.inf
        scorer = PolicyScorer(mdp, goals[0], context.discount, start_weights(context))
        return scorer.score(scorer.value_of_plan(sign * table)) / goals[1]

    meaning = "The overlap of its plan's state occupancy with the expert's, where 0 is a random policy's."
    results.add("visit overlap", meaning, visits, trivial=trivial, chance=0)
    evidence = (
        f"Its plan goes where the expert does with a score of {visits:.2f}, where 0 is a random policy."
    )
    if np.isfinite(arrives := arrival(1)):
        meaning = "How reliably and soon its plan ends where the expert does: 0 is trivial, and 1 the expert."
        results.add("arrival", meaning, arrives, trivial=0)
        evidence += f" It arrives where the expert ends up with a score of {arrives:.2f}."
    result = result_of(np.fmin(visits * GOOD / SAME_VISITS, arrives))
    if result == "no" and arrival(-1) >= GOOD and _visit_scores(context, folds, -1)[0] >= SAME_VISITS:
        return Answer(
            "no", f"{evidence} Its negative gives the expert's behaviour.", "backwards", is_proxy=True
        )
    if result == "yes" and trivial >= SAME_VISITS and choices.result != "yes":
        return Answer(
            choices.result,
            f"{evidence} But so does a constant action, and the choices must decide.",
            is_proxy=True,
        )
    return Answer(result, evidence, is_proxy=True)


def _visit_scores(context: EvalContext, folds: list[Fold], sign: float) -> tuple[float, float]:
    """Score the visits of the plan, and of always taking the commonest action.

    A score is 0 if they overlap with the expert's as a random policy's do, and 1 if as a sample of their own does.
    """
    assert context.model
    assert context.demos
    assert context.choices
    mdp, steps, rng = context.model.mdp, context.choices, context.rng("visits")
    # The demonstrations say nothing of what comes after they were cut off.
    is_cut_off = context.demos.table["terminated"].mean() < 0.5
    discount = min(context.discount, 1 - 1 / context.demos.lengths.mean()) if is_cut_off else context.discount
    counts = _counts(mdp.available.shape, steps.state, steps.action)

    @cache
    def plans(reward: Reward) -> list[np.ndarray]:
        """Return the optimal policy and, for an expert who errs, one that errs as often."""
        table = sign * context.table_of(reward)
        optimal = policy_iteration(mdp, table, context.discount)
        if (counts > 0).sum(1).max() == 1:
            return [optimal.policy]
        q_values = [optimal.q, policy_iteration(mdp, table, context.discount, soft=True).q]
        noisy = Boltzmann.fit(q_values, counts, mdp.available, with_bias=False)
        return [optimal.policy, noisy(q_values, mdp.available)]

    constant = constant_policy(mdp, counts.sum(0).argmax())
    overlaps = [
        [
            _overlaps(mdp, policy, steps[fold.test], discount, rng)
            for policy in (constant, *plans(fold.reward))
        ]
        for fold in folds
    ]
    own, ceiling, floor = np.mean(overlaps, 0).T
    if floor.min() > 1 - _LEAST_SPAN:
        return np.nan, np.nan
    trivial, *scores = ((own - floor) / np.maximum(ceiling - floor, (1 - floor) / 2)).clip(max=1)
    return max(scores), trivial


def _overlaps(
    mdp: TabularMDP, policy: np.ndarray, steps: IndexedTransitions, discount: float, rng: np.random.Generator
) -> tuple[float, float, float]:
    """Return the overlap of the policy's visits with the expert's, with a sample of its own, and a random policy's."""

    def visits(each: np.ndarray) -> np.ndarray:
        """Return the shares of time in each state. An episode that has ended stays in its terminal state."""
        total = Resolvent(mdp, each, discount).visits(_starts_of(mdp, steps))
        return total * np.where(mdp.is_terminal, 1, 1 - discount)

    own, expert = visits(policy), visits(completed(policy, steps.state, steps.action))
    sampled = visits(completed(policy, steps.state, choose(policy[steps.state], rng)))
    pairs = (own, expert), (own, sampled), (visits(mdp.uniform_policy), expert)
    return tuple(float(np.minimum(*pair).sum()) for pair in pairs)  # type: ignore[return-value]


def _counts(shape: tuple[int, ...], state: np.ndarray, action: np.ndarray) -> np.ndarray:
    return np.bincount(state * shape[1] + action, minlength=shape[0] * shape[1]).reshape(shape)


def completed(policy: np.ndarray, state: np.ndarray, action: np.ndarray) -> np.ndarray:
    """Return the policy that takes these actions in these states, and follows `policy` in all the others."""
    counts = _counts(policy.shape, state, action)
    totals = counts.sum(1, keepdims=True)
    return np.where(totals > 0, counts / totals.clip(1), policy)


def start_weights(context: EvalContext) -> np.ndarray:
    """Return the model's initial distribution, or else how often the demonstrations start in each state."""
    assert context.model
    assert context.choices
    mdp = context.model.mdp
    return _starts_of(mdp, context.choices) if mdp.initial is None else mdp.initial


def _arrivals(context: EvalContext) -> np.ndarray:
    """Return the mean discounted time that a demonstration spends in each terminal or absorbing state."""
    assert context.model
    assert context.choices
    mdp, steps, discount = context.model.mdp, context.choices, context.discount
    last = steps[np.diff(steps.view.episode, append=-1) != 0]
    weights = discount ** (last.view.time + 1.0) / len(last.state)
    # A log may lack the last observation, or give that of a state which is otherwise lived in.
    ends = mdp.is_terminal | mdp.is_absorbing
    is_seen = last.view.has_next & ends[last.next_state]
    arrivals = np.bincount(last.next_state, weights * is_seen, mdp.n_states)
    outcomes = mdp.outcomes(last.state, last.executed)
    arrivals += ends * (
        outcomes.T @ (weights * (last.view.terminated & ~is_seen) / (outcomes @ ends).clip(1e-12))
    )
    return arrivals / np.where(mdp.is_terminal, 1, 1 - discount)


def goal_rewards(context: EvalContext) -> tuple[np.ndarray, float] | None:
    """Return a reward for the states where the expert ends up more than a random policy does, and its score by that.

    None if the expert does not head for such states.
    """
    if context.model is None or context.choices is None or context.is_routing:
        return None
    mdp, steps = context.model.mdp, context.choices
    starts = _starts_of(mdp, steps)
    goals = (_arrivals(context) - Resolvent(mdp, mdp.uniform_policy, context.discount).visits(starts)).clip(0)
    if not goals.any():
        return None
    score = _score_of_choices(PolicyScorer(mdp, goals, context.discount, starts), steps)
    return (goals, score) if score >= 0.5 else None


def _check_routes(context: EvalContext, results: CheckResults, folds: list[Fold]) -> Answer:
    """Draw two routes for each held-out trip, and compare the links that they share with it and with each other."""
    assert context.model
    assert context.choices
    steps, rng = context.choices, context.rng("routes")
    next_states = successors(context.model.mdp)
    ends = destinations(steps, context.model.mdp, context.model.index)
    figures = []
    for fold in folds:
        policy = route_policy(context, context.table_of(fold.reward))
        for episode in np.unique(steps.view.episode[fold.test])[: _MAX_TRIPS // len(folds)]:
            rows = np.flatnonzero(steps.view.episode == episode)
            trip, end = steps.state[rows], ends[rows[0]]
            probabilities, routes = policy.probabilities(end), [[trip[0]], [trip[0]]]
            for route in routes:
                while route[-1] != end and len(route) < 4 * len(trip) + 20:
                    route.append(next_states[route[-1], choose(probabilities[route[-1:]], rng)[0]])
            first, second = (np.array(route[:-1]) for route in routes)
            figures.append(
                [
                    _shared(first, trip) + _shared(second, trip),
                    2 * _shared(first, second),
                    len(first) + len(second),
                    2 * len(trip),
                ]
            )
    with_expert, with_itself, length, expert_length = np.mean(figures, 0)
    score = min(with_expert / with_itself, length / expert_length, expert_length / length)
    meaning = (
        "How well its routes match the expert's in links and length: 1 is as well as they match each other."
    )
    results.add("route overlap", meaning, score)
    evidence = (
        f"Routes drawn from it share {with_expert / 2:.0%} of their links with the expert's and {with_itself / 2:.0%} "
        f"with each other. They have {length / 2:.3g} links, and the expert's {expert_length / 2:.3g}."
    )
    return Answer(result_of(score), evidence, is_proxy=True)


def _shared(one: np.ndarray, other: np.ndarray) -> float:
    return 2 * len(np.intersect1d(one, other)) / (len(one) + len(other))
