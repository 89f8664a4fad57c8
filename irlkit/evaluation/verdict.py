"""From the checks to a grade, and a sentence."""

from typing import Literal

import numpy as np

from irlkit.evaluation.checks import CheckResults, CheckScore
from irlkit.evaluation.checks.actions import Prediction
from irlkit.evaluation.returns import Evaluation

Grade = Literal["good", "partial", "length", "no-better", "backwards", "unknown"]
Verdict = tuple[Grade, str]

GOOD = 0.6
"""The score from which a check is passed."""
_AS_WELL = 0.9
"""A control that gets this share of a reward's score does as well."""
_GOOD_POLICY, _POOR_POLICY = 0.8, 0.2
_BY_RETURN = {
    "good": "does the task about as well as the expert, or better",
    "partial": "falls short of the expert",
    "no-better": "is little or no better than a random one",
}
_BY_LIKENESS = {
    "good": "behaves much like the expert",
    "partial": "behaves only partly like the expert",
    "no-better": "is little or no more like the expert than a random one",
}


def on_reward(results: CheckResults, episodes_can_end: bool, trained_afresh: bool) -> Verdict:
    if results.is_constant:
        if episodes_can_end:
            return "length", "The reward is constant. Episode length alone explains whatever it achieves."
        return (
            "no-better",
            "The reward is constant, so it prefers nothing, and is no better than the controls.",
        )
    if results.demos_look_random:
        return "no-better", (
            "The reward is no better than the controls. The demonstrations cannot be told from random behaviour, "
            "so there was nothing to recover."
        )
    by_demos, by_truth = results.by_demos, results.by_truth
    first = by_truth if trained_afresh and by_truth else by_demos or by_truth
    if first is None:
        return (
            "unknown",
            "There is nothing to judge this reward by: no usable demonstrations, and no true reward.",
        )
    grade, sentence = _on_standing(first)
    if grade == "no-better" and by_truth and by_truth.score >= GOOD and _on_standing(by_truth)[0] == "length":
        return _on_standing(by_truth)

    if grade == "good" and by_truth and first is not by_truth:
        if by_truth.score < GOOD:
            return (
                "partial",
                f"The reward {first.feat}, but it does not agree with the environment's own reward.",
            )
        sentence += f" It also {by_truth.feat}."
        if by_truth.constant >= _AS_WELL * by_truth.score:
            sentence += " So does a constant, though: there, episode length alone explains the result."
    return grade, sentence


def _on_standing(standing: CheckScore) -> Verdict:
    score, feat = standing.score, standing.feat
    merit, negated_merit = standing.finer or (score, standing.negated)
    bar = float(np.quantile(standing.untrained, standing.share_to_beat))
    if standing.negated >= max(GOOD, score + standing.noise) and negated_merit > bar and score < GOOD:
        return (
            "backwards",
            f"The reward is backwards, and worse than the controls: it is its negative that {feat}.",
        )
    if score <= standing.noise:
        return "no-better", "The reward is no better than the controls: it does no better than chance."
    if standing.constant >= min(_AS_WELL * score, max(GOOD, score - standing.noise)):
        if standing.constant < GOOD:
            return "no-better", "The reward is no better than the controls: a constant one does as well."
        return "length", (
            "Episode length alone explains the result. A constant reward, which only says how long an episode "
            f"should last, {feat} about as well as this one, or better."
        )
    # A modest gain is what luck often brings, so it must beat every untrained reward.
    bar = bar if score >= GOOD else standing.untrained.max()
    if merit <= bar or np.median(standing.untrained) >= _AS_WELL * merit:
        equals, count = np.count_nonzero(standing.untrained >= _AS_WELL * merit), len(standing.untrained)
        who = "an untrained one does" if count == 1 else f"{equals} of {count} untrained ones do"
        return "no-better", f"The reward is no better than the controls: {who} about as well."
    if score < GOOD:
        return "partial", f"The reward beats the controls, but it only partly {feat}."
    return "good", f"The reward holds up. It {feat}, clearly better than a constant or an untrained one."


def on_policy(
    played: Evaluation | None, distances: dict[str, float], prediction: Prediction | None
) -> Verdict:
    """Grade by the return if the expert's is known, else by likeness to the demonstrations, else by actions."""
    if played and played.normalised_score is not None:
        grade = _by_score(score := played.normalised_score)
        figures = f"It returns {played.mean_return:.4g}, and the expert {played.expert_return:.4g}"
        return grade, f"The policy {_BY_RETURN[grade]}. {figures}: a score of {score:.2f}, where 0 is random."
    if "value" in distances and distances.get("chance", 0) > 0:
        grade = _by_score(1 - max(distances["value"] - 0.1, 0) / distances["chance"])
        return (
            grade,
            f"The policy {_BY_LIKENESS[grade]}. That goes by its episodes, not by their return.",
        )
    if played and np.isfinite(played.mean_return):
        figures = (
            f"It returns {played.mean_return:.4g}, against a random policy's {played.random_return:.4g}."
        )
        if (played.interval or (played.mean_return,))[0] <= played.random_return:
            return "no-better", f"The policy is no better than a random one. {figures}"
        return (
            "unknown",
            f"The policy beats a random one, and there is no expert to compare it with. {figures}",
        )
    if prediction and prediction.is_held_out:
        grade = "good" if prediction.skill >= GOOD else "partial" if prediction.skill > 0.1 else "no-better"
        how = {"good": "well", "partial": "in part", "no-better": "no better than chance"}[grade]
        return (
            grade,
            f"The policy predicts held-out actions {how}. Only playing it can show whether it does the task.",
        )
    return (
        "unknown",
        "There is nothing to judge this policy by: no environment, and no held-out demonstrations.",
    )


def _by_score(score: float) -> Grade:
    return "good" if score >= _GOOD_POLICY else "partial" if score > _POOR_POLICY else "no-better"
