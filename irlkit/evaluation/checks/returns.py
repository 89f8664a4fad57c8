"""Does a policy succeed, and does it earn what the expert does?"""

import numpy as np

from irlkit.evaluation.checks import GOOD, POOR, Answer, result_of
from irlkit.evaluation.returns import RANDOM, Evaluation

_SURELY_HALF = 0.5
"""A yes needs the whole 95% interval above this score."""
_LEAST_SPAN = 0.01
_TOO_FEW = " There are too few episodes to be sure. Play more with --episodes."


def check_success(played: Evaluation) -> Answer:
    rate, interval = played.success_rate, played.success_interval
    if rate is None or interval is None:
        return Answer.unchecked(
            "The environment reports no success. Say what counts with --success file.py:function."
        )
    expert, trivial = played.expert_measures.get("success"), np.nan_to_num(played.baselines["success"].max())
    count = len(played.episodes)
    evidence = (
        f"It succeeds in {round(rate * count):,} of {count:,} episodes (95% interval {interval[0]:.0%} to "
        f"{interval[1]:.0%}), the best trivial policy in {trivial:.0%}"
        + ("." if expert is None else f", and the expert in {expert:.0%}.")
    )
    span = (1 if expert is None else expert) - trivial
    if span < POOR and interval[0] <= trivial <= interval[1]:
        return Answer.unchecked(f"The success rate is not informative here. {evidence}")
    span = span if span >= POOR else max(1 - trivial, POOR)
    return _answer(evidence, *((each - trivial) / span for each in (rate, *interval)))


def _answer(evidence: str, score: float, lowest: float, highest: float) -> Answer:
    """Answer by the score, unless its 95% interval is too wide for a yes or a no."""
    if (score >= GOOD and lowest < _SURELY_HALF) or (score <= POOR and highest >= GOOD):
        return Answer("partly", evidence + _TOO_FEW)
    return Answer(result_of(score), evidence)


def return_score(played: Evaluation, value: float | None = None) -> float | None:
    """Score a return, by default the policy's, from 0 for the best trivial policy to 1 for the expert."""
    if played.trivial_score is None or played.trivial_score > 1 - _LEAST_SPAN:
        return None
    return played.score_of(played.mean_return if value is None else value, played.trivial_return)


def check_return(played: Evaluation) -> Answer:
    if not np.isfinite(played.mean_return):
        return Answer.unchecked("The environment's reward is not a finite number.")
    name = (
        "a random policy"
        if played.trivial_policy == RANDOM
        else f"a trivial policy ({played.trivial_policy})"
    )
    evidence = f"It returns {played.mean_return:.4g}, and {name} {played.trivial_return:.4g}."
    lowest, highest = played.interval or (played.mean_return, played.mean_return)
    if (score := return_score(played)) is not None:
        evidence += (
            f" The expert's {played.expert_return:.4g} makes that a score of {round(score, 2) + 0:.2f}, "
            "where 0 is trivial."
        )
        return _answer(evidence, score, *(return_score(played, each) or 0 for each in (lowest, highest)))
    if played.unlike_horizons:
        reason = f"The expert's return is not compared with it, since {played.unlike_horizons}."
    elif played.expert_return is None:
        reason = "The expert's return in this task is unknown. Give it with --expert-return."
    else:
        evidence += f" The expert, at {played.expert_return:.4g}, does no better than the trivial policy."
        return Answer("yes" if lowest > max(played.trivial_return, played.expert_return) else "no", evidence)
    # Without the expert's return, only a failure shows.
    if played.mean_return <= played.trivial_return and played.episodes["return"].any():
        return Answer("no", evidence)
    return Answer.unchecked(f"{evidence} {reason}")
