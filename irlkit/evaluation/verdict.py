"""The grade and the verdict's sentence. They are a function of the answers alone, so they cannot contradict them."""

from collections.abc import Mapping
from typing import Literal

from irlkit.evaluation.checks import Answer, Question

Grade = Literal["good", "partial", "untested", "length", "no-better", "backwards", "unknown"]
Answers = Mapping[Question, Answer]

QUESTIONS: dict[Question, str] = {
    "choices": "Does it explain the expert's choices?",
    "objective": "Does optimising it give the expert's behaviour?",
    "preferences": "Does it predict the answers about other episodes?",
    "improvement": "Does optimising it beat the demonstrations?",
    "transfer": "Does it still do so in a changed world?",
    "truth": "Is it near the true reward?",
    "success": "Does it succeed?",
    "return": "Does it earn what the expert does?",
    "behaviour": "Does it behave like the expert?",
    "actions": "Does it predict held-out actions?",
    "estimate": "Do the logs suggest that it earns more than they did?",
}

_LENGTH = "Episode length alone explains the result: a constant reward, which only says how long to last, does as well."
_BACKWARDS = "The reward is backwards, and worse than the controls: it is its negative that fits."
_UNTESTED = "It is untested as an objective, so do not train on it or plan with it on this evidence."


def grade_reward(answers: Answers) -> tuple[Grade, str]:
    """Grade a reward. One that averages over experts who differ is at best a partial answer."""
    grade, sentence = _grade_as_one_reward(answers)
    if answers["choices"].diagnosis != "several":
        return grade, sentence
    sentence = sentence.removeprefix("The reward holds up. ")
    return "partial" if grade == "good" else grade, f"One reward is not enough for these choices. {sentence}"


def _grade_as_one_reward(answers: Answers) -> tuple[Grade, str]:
    """Optimising the reward decides. Explaining the choices is a proxy, which can refute a reward but not prove it."""
    choices, objective, transfer, truth = (
        answers[each] for each in ("choices", "objective", "transfer", "truth")
    )
    if not objective.is_checked:
        return _untested(choices, truth)
    if objective.result == "yes":
        return _reproducing(choices, objective, transfer, truth)
    if objective.diagnosis == "backwards":
        return "backwards", _BACKWARDS
    opening = (
        "The reward explains the expert's choices, but optimising it"
        if choices.result == "yes"
        else "Optimising the reward"
    )
    if objective.result == "partly":
        return "partial", f"{opening} gives only part of the expert's behaviour."
    if not objective.is_proxy:
        return "no-better", f"{opening} does little or no better than a trivial policy."
    if choices.result == "yes":
        return "partial", f"{opening} does not give the expert's behaviour."
    return (
        "no-better",
        "The reward is little or no better than the controls: optimising it does not give the expert's behaviour.",
    )


def _reproducing(choices: Answer, objective: Answer, transfer: Answer, truth: Answer) -> tuple[Grade, str]:
    opening = "Optimising the reward gives the expert's behaviour"
    if choices.diagnosis == "length":
        return "length", _LENGTH
    if objective.is_proxy and choices.result != "yes":
        if not choices.is_checked:
            return (
                "untested",
                "The reward reproduces the fitted episodes, but is untested as an objective on any others.",
            )
        how = "does not explain" if choices.result == "no" else "only partly explains"
        return "partial", f"{opening} roughly, but it {how} the expert's choices."
    if truth.diagnosis == "other aim":
        return "partial", f"{opening}, but the expert is not after the environment's own reward."
    if transfer.result == "no":
        return "partial", f"{opening} here, but it fails in a changed world."
    where = {"yes": ", in a changed world too", "partly": ", and much of it in a changed world"}.get(
        transfer.result, " in this world"
    )
    sentence = f"The reward holds up. Optimising it gives the expert's behaviour{where}."
    if choices.result == "no":
        sentence += " That goes by the true reward: it does not explain the demonstrated choices."
    if truth.result == "no":
        sentence += " It is not the true reward, though, so read little into its details."
    return "good", sentence


def _untested(choices: Answer, truth: Answer) -> tuple[Grade, str]:
    if choices.diagnosis == "length":
        return "length", _LENGTH
    if truth.result == "yes":
        return "untested", f"The reward is near the true one. {_UNTESTED}"
    if choices.result in ("yes", "partly"):
        how = "explains" if choices.result == "yes" else "partly explains"
        far = ", but it is far from the true reward" * (truth.result == "no")
        return "untested", f"The reward {how} the expert's choices{far}. {_UNTESTED}"
    if "backwards" in (choices.diagnosis, truth.diagnosis):
        return "backwards", _BACKWARDS
    if choices.result == "no":
        return (
            "no-better",
            "The reward is little or no better than the controls: it does not explain the expert's choices.",
        )
    if truth.is_checked:
        return (
            "untested",
            f"The reward is {'far from' if truth.result == 'no' else 'somewhat like'} the true one. {_UNTESTED}",
        )
    return "unknown", f"There is nothing to judge this reward by. {_UNTESTED}"


def grade_preferences(answers: Answers) -> tuple[Grade, str]:
    """Grade a reward from comparisons. Here too optimising it decides, and predicting answers is a proxy."""
    predicts, improves = answers["preferences"], answers["improvement"]
    if improves.result == "yes":
        if predicts.result == "no":
            return (
                "partial",
                "Optimising the reward beats the demonstrations, but it does not predict the answers.",
            )
        return "good", "The reward holds up. Optimising it beats the demonstrations."
    if improves.result == "partly":
        return "partial", "Optimising the reward does about as well as the demonstrations, and no better."
    if predicts.diagnosis == "length":
        return (
            "length",
            "Episode length explains the answers, and the reward, which cannot see length, does not.",
        )
    if predicts.diagnosis == "backwards":
        return "backwards", _BACKWARDS
    if predicts.result == "no":
        return (
            "no-better",
            "The reward is little or no better than the controls: it does not predict the answers.",
        )
    if improves.result == "no":
        return (
            "no-better",
            "Optimising the reward does no better than the demonstrations, or than a trivial policy.",
        )
    if predicts.is_checked:
        how = "predicts" if predicts.result == "yes" else "partly predicts"
        return "untested", f"The reward {how} the answers about other episodes. {_UNTESTED}"
    return "unknown", f"There is nothing to judge this reward by. {_UNTESTED}"


_POLICY_SENTENCES: dict[Question, dict[str, str]] = {
    "success": {
        "yes": "succeeds at the task",
        "partly": "succeeds at the task only part of the time",
        "no": "seldom or never succeeds, or no more often than a trivial one",
    },
    "return": {
        "yes": "does the task about as well as the expert, or better",
        "partly": "falls short of the expert",
        "no": "is little or no better than a trivial one",
    },
    "behaviour": {
        "yes": "behaves much like the expert, going by its episodes and not by their return",
        "partly": "behaves only partly like the expert",
        "no": "is little or no more like the expert than a trivial one",
    },
    "actions": {
        "yes": "predicts held-out actions well, though only playing it can show whether it does the task",
        "partly": "predicts held-out actions in part, and only playing it can show whether it does the task",
        "no": "predicts actions no better than a trivial guess",
    },
    "estimate": {
        "yes": "is estimated to earn more than the logged behaviour, though only playing it can show that",
        "partly": "is estimated to earn about what the logged behaviour does, as far as the logs can tell",
        "no": "is estimated to earn less than the logged behaviour",
    },
}
_GRADES: dict[str, Grade] = {"yes": "good", "partly": "partial", "no": "no-better"}


def grade_policy(answers: Answers, was_played: bool) -> tuple[Grade, str]:
    """The most direct evidence decides: success, return, likeness, held-out actions, and last an estimated return."""
    question = next(
        (each for each in _POLICY_SENTENCES if each in answers and answers[each].is_checked), None
    )
    if question is None:
        return (
            "unknown",
            "There is no telling how good this policy is, since none of the questions could be answered.",
        )
    answer = answers[question]
    grade, sentence = _GRADES[answer.result], f"The policy {_POLICY_SENTENCES[question][answer.result]}"
    if question == "actions" and answer.result == "yes" and was_played:
        return (
            "untested",
            "The policy predicts held-out actions well, but nothing says whether its episodes do the task.",
        )
    if question == "success" and answer.result == "no" and answers["return"].result in ("yes", "partly"):
        grade, sentence = "partial", f"{sentence}, though its return is higher"
    elif question == "success" and answer.result == "yes" and answers["return"].result in ("no", "partly"):
        sentence += ", though it earns less than the expert"
    return grade, f"{sentence}."
