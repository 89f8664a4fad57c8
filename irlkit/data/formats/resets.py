"""Putting right the ends of episodes in a log that runs on from one episode into the next.

The forms of such a log differ in where the reset lies, counted from the row after an end flag:

- At that row. Nothing needs doing, unless the flagged row's next observation is already that of the reset (same-step).
- A row later (next-step): the row holds the final observation, and its action was ignored.
- A row earlier (late-flags), as CleanRL stores them.
- Nowhere, as in D4RL's mazes, where a flag stays set while the task goes on.

Episode ids hide which episode followed which, since several environments may have drawn on one counter. So a log
with ids is changed only as its options state, and never on the assumption that its episodes are in order.
"""

from dataclasses import replace

import numpy as np
from gymnasium.spaces import Box

from irlkit.data.demos import Demos
from irlkit.data.editing import cut
from irlkit.data.formats.options import Autoreset, SourceOptions
from irlkit.data.formats.reset_evidence import FEW_STEPS, RepeatedFinals, ResetEvidence
from irlkit.data.spaces import leaves
from irlkit.data.tables.conventions import VECTOR_ENV, matches
from irlkit.data.tables.options import Reading
from irlkit.errors import IrlkitError, warn

_HINT, _PROOF = 3e-3, 1e-6
"""How unlikely by chance the signs of a form must be for a question, and for the form to be taken."""
_OF_THE_START = ("id", "has_seed", "seed")
_UNDO = "To take the rows as they are, add --autoreset none."


def with_true_ends(demos: Demos, options: SourceOptions, has_envs: bool = False) -> Demos:
    """Find the log's form, unless the options state it, and keep only the steps that were really taken.

    `has_envs` says that the log had an axis of environments. A column of their ids counts as well.
    """
    table, autoreset = demos.table, "none" if options.state_after_action else options.autoreset
    has_envs |= any(matches(VECTOR_ENV, name) for name in _id_columns(demos))
    ended = table["terminated"] | table["truncated"]
    if autoreset == "none" or not ended[:-1].any():
        return demos
    # These episodes follow one that a flag ended, in the same log.
    followers = 1 + np.flatnonzero(ended[:-1] & (table["name"][1:] == table["name"][:-1]))
    if not followers.size:
        return _with_ids(demos, autoreset, ended)

    evidence = ResetEvidence(demos, followers)
    if autoreset is None and (repeats := _repeated_flags(evidence)).size:
        warn(f"The task went on after {len(repeats):,} end flag(s), so they start no episode. {_UNDO}")
        return _joined(demos, repeats)
    form = autoreset or _form(evidence, has_envs)
    if form == "next-step":
        return _without_reset_steps(demos, followers)
    if form == "late-flags":
        return _with_flags_moved_up(demos, followers, ended)
    return _without_finals(demos, ended) if form == "same-step" and evidence.starts_repeat_finals else demos


def _id_columns(demos: Demos) -> list[str]:
    return Reading(**demos.schema.reading).columns.get("episode", [])


def _with_ids(demos: Demos, autoreset: Autoreset | None, ended: np.ndarray) -> Demos:
    """Apply the stated form to episodes that each have an id. If none is stated, ask where there are signs of one."""
    repeats, followers = RepeatedFinals(demos, ended), 1 + np.flatnonzero(ended[:-1])

    def is_in_order(followers: np.ndarray) -> bool:
        evidence = ResetEvidence(demos, followers)
        return evidence.is_predictable and bool(evidence.goes_on(followers).mean() > 0.9)

    if autoreset is None:
        if _begin_with_resets(demos, repeats, ended) or (
            repeats.chance < _HINT and not is_in_order(followers)
        ):
            raise _question("next-step")
        return demos
    if autoreset == "late-flags":
        raise IrlkitError(
            "With episode ids, --autoreset late-flags does not apply. Leave them out with --ignore."
        )
    if autoreset == "same-step":
        return _without_finals(demos, ended) if repeats.share >= 0.5 else demos
    if not any(
        matches(VECTOR_ENV, name) for name in _id_columns(demos)[:1]
    ):  # Otherwise they are sorted by it.
        followers = np.arange(1, len(demos))
    # An environment's first episode follows no reset. It may show that by its reward, or by its observation.
    has_reward = np.nan_to_num(demos.transitions()[demos.step_offsets[followers]].rewards) != 0
    may_follow = repeats.may_follow[followers] & ~has_reward
    followers = followers[may_follow] if may_follow.any() else followers
    return _without_reset_steps(demos, followers, is_in_order(followers))


def _begin_with_resets(demos: Demos, repeats: RepeatedFinals, ended: np.ndarray) -> bool:
    """Whether the last few episodes begin with a row that only resets. Earlier ones may be an environment's first."""
    later = np.arange(1, len(demos))
    for last in {tuple(each[-count:]) for each in (later, later[ended[1:]]) for count in (32, 8, 2)}:
        if last and repeats.may_follow[list(last)].all():
            evidence = ResetEvidence(
                _dropping_finals(demos[[0, *last]], slice(None)), 1 + np.arange(len(last))
            )
            if "next-step" in evidence.forms and evidence.chance("next-step") < _PROOF:
                return True
    return False


def _question(*forms: Autoreset) -> IrlkitError:
    meaning = {
        "next-step": "the row after each end flag only resets the task, as in Gymnasium's vector environments",
        "late-flags": "each end flag stands on the first row of the next episode, as CleanRL stores it",
    }
    return IrlkitError(
        "".join(f"It may be that {meaning[form]}. If so, add --autoreset {form}. " for form in forms)
        + "If that row is an ordinary step, add --autoreset same-step for a vector environment that resets within "
        "the step, and otherwise --autoreset none."
    )


def _form(evidence: ResetEvidence, has_envs: bool) -> Autoreset:
    """Give the form that a log shows. Ask if it hints at another than the plain one, or is likely to have it."""
    if evidence.has_finals and not evidence.starts_repeat_finals:
        return "none"
    chances = {form: evidence.chance(form) for form in evidence.forms}
    least = min(chances.values())
    # Signs that are far stronger outweigh others.
    hinted = [form for form, chance in chances.items() if chance < _HINT and chance**1.5 <= least]
    if len(hinted) == 1 and least < _PROOF:
        return hinted[0]
    if others := [form for form in hinted if form != "same-step"]:
        raise _question(*others)
    if evidence.has_finals and not hinted and (evidence.is_predictable or evidence.demos.steps <= FEW_STEPS):
        return "none"  # The task went on, and the flags only cut it into pieces.
    if (has_envs or evidence.has_finals) and "next-step" in chances:
        raise _question("next-step")
    has_one_flag = "truncated" not in Reading(**evidence.demos.schema.reading).columns  # As in CleanRL.
    if has_envs and has_one_flag and "late-flags" in chances and not evidence.is_predictable:
        raise _question("late-flags")
    return "same-step"


def _repeated_flags(evidence: ResetEvidence) -> np.ndarray:
    """Give the followers that go on from a terminal flag without a reset, if flags repeat at all."""
    demos, table = evidence.demos, evidence.demos.table
    followers = evidence.followers[~table["truncated"][evidence.followers - 1]]
    is_repeat = (demos.lengths[followers] == 1) & table["terminated"][followers]
    if not (
        is_repeat.any() and any(isinstance(leaf, Box) for leaf in leaves(demos.observation_space).values())
    ):
        return followers[:0]
    if evidence.is_predictable:
        goes_on = evidence.goes_on(followers)
        return followers[goes_on & (goes_on[is_repeat].mean() > 0.5)]
    # Without evidence from the observations: true one-step episodes come with other short ones.
    lengths = demos.lengths[table["terminated"] & (demos.lengths > 1)]
    if is_repeat.sum() < 2 or not lengths.size or lengths.min() <= 4:
        return followers[:0]
    return followers if table["truncated"].any() else followers[is_repeat]


def _without_reset_steps(demos: Demos, followers: np.ndarray, is_in_order: bool = True) -> Demos:
    """Drop each follower's first row. If the episodes are in order, it holds the last one's final observation."""
    table = demos.table.copy()
    is_follower = np.isin(np.arange(len(demos)), followers)
    if (flagged := is_follower & (demos.lengths == 1) & (table["terminated"] | table["truncated"])).any():
        raise IrlkitError(
            f"Episode {flagged.argmax()} ends on its first row, which --autoreset next-step rules out."
        )
    warn(
        f"Took the row after each of {len(followers):,} end flag(s) for a vector environment's reset, and not for "
        f"a step. {_UNDO}"
    )
    # An episode's observations run on into its follower's first, which is the final one that it lacked.
    table["has_final_observation"][followers - 1] |= is_in_order
    table["length"] -= is_follower
    return cut(
        demos, table, demos.step_offsets[:-1] + is_follower, demos.observation_offsets[:-1] + is_follower
    )


def _with_flags_moved_up(demos: Demos, followers: np.ndarray, ended: np.ndarray) -> Demos:
    if demos.table["has_final_observation"].any():
        raise IrlkitError(
            "With next observations, --autoreset late-flags does not apply. Leave them out with --ignore."
        )
    warn(f"Each end flag stands on the first row of the next episode, so it was moved up a row. {_UNDO}")
    table, shift = demos.table.copy(), np.isin(np.arange(len(demos)), followers).astype(int)
    table["length"] += shift - ended  # A flag on a log's last row takes that row away.
    return cut(demos, table, demos.step_offsets[:-1] - shift, demos.observation_offsets[:-1] - shift)


def _without_finals(demos: Demos, ended: np.ndarray) -> Demos:
    warn(f"Left out {ended.sum():,} final observation(s) that are the first of the next episode. {_UNDO}")
    return _dropping_finals(demos, ended)


def _dropping_finals(demos: Demos, episodes: np.ndarray | slice) -> Demos:
    if not demos.table["has_final_observation"].any():
        return demos
    table = demos.table.copy()
    table["has_final_observation"][episodes] = False
    return cut(demos, table, demos.step_offsets[:-1], demos.observation_offsets[:-1])


def _joined(demos: Demos, followers: np.ndarray) -> Demos:
    """Join each of the followers to the episode before it."""
    firsts = np.setdiff1d(np.arange(len(demos)), followers)
    table = demos.table[np.append(firsts[1:], len(demos)) - 1]
    table["length"] = np.add.reduceat(demos.lengths, firsts)
    table["success"] = np.logical_or.reduceat(demos.table["success"], firsts)
    for name in _OF_THE_START:
        table[name] = demos.table[name][firsts]
    repeated = demos.observation_offsets[followers[demos.table["has_final_observation"][followers - 1]]] - 1
    observations = np.delete(np.arange(demos.observation_offsets[-1]), repeated)
    return replace(demos, table=table, columns=demos.rows(np.arange(demos.steps), observations))
