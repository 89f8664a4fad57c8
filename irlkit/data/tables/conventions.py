"""The column names that are understood without flags."""

import re

_ABOUT_ACTION = r"(log_?)?prob"
_PART = r"(_?\d+|[_./].+)?"
ANY_ENDING = r"(is_)?done|dones|is_last|next\.done"
"""Flags that are set at time limits as well as terminations."""
DOUBTFUL_TIME = r"t|period|month"
"""Names that may as well be a feature's, or wrap round."""

# For each role, patterns of normalised names. The first pattern that matches any column is used.
CONVENTIONS = {
    "episode": [
        r"(episodes?|ep)(_?(id|idx|index|no|num|number))?",
        r"(trajectory|traj|trip|rollout|demo)(_?(id|idx|index|no|num|number))?",
    ],
    "time": [
        r"(time_?)?step(_?(id|idx|index|no|num|number))?|t|tick|frame(_?(id|idx|index))?",
        r"time(_?stamp|_m?s)?|date(_?time)?",
        r"period|month",
    ],
    "reward": [r"rewards?|rews?|next\.reward"],
    "terminated": [
        r"(is_)?(terminated|terminal)|terminals|terminations?",
        ANY_ENDING,
    ],
    "truncated": [r"(is_)?truncated|truncations?|time_?outs?|(next|timelimit)\.truncated"],
    "start": [r"episode_starts?|is_first"],
    "partial": [r"partial"],
    "seed": [r"seed"],
    "action": [
        r"actions?|acts?",
        rf"(action|act)(?!_?{_ABOUT_ACTION})(_?\d+|[_./].+)",
        r"decision|choice|move|command|control",
        r"u(_?\d+)?",
        r"a(_?\d+)?",
    ],
    "obs": [rf"(obs|observations?){_PART}", r"states?(_?\d+|[./].+)?"],
}

IDENTIFIER = (
    r"(.*_)?(id|idx|index|uuid)|unnamed.*|row(_?(no|num|number))|level_0|no\.?|#|__index_level_\d+__"
    r"|run|game|session|subject|participant|trial|user"
)
COMMENTARY = (
    r"(episode|total|cumulative)_(return|reward|length)s?|returns?|(is_|next\.)?success|infos?([_./].+)?"
    r"|(action_?)?log_?probs?|action_?probs?|(remark|note|comment)s?"
)


def normalised(name: str) -> str:
    return re.sub(r"[\s\-\[]+", "_", name.strip().casefold()).rstrip("]")


def matches(pattern: str, name: str) -> bool:
    return re.fullmatch(pattern, normalised(name)) is not None


def is_conventional(name: str) -> bool:
    """Leaving out the short names, which are as likely to be labels: a0, s1."""
    patterns = (pattern for role in CONVENTIONS.values() for pattern in role)
    return not matches(r".[_\d]*", name) and any(matches(pattern, name) for pattern in patterns)


def next_names(name: str) -> list[str]:
    """What the column of an observation's next value may be called, normalised."""
    name = normalised(name)
    stem = name.rstrip("0123456789").removesuffix("_") if name[-1:].isdigit() else name
    spellings = ["next_{}", "next.{}", "next{}", "{}_next", "{}_prime", "{}'"]
    spellings += ["{}2", "{}p", "new_{}"] if name in ("s", "obs", "state") else []
    return [spelling.format(name) for spelling in spellings] + [f"{stem}_next{name[len(stem) :]}"]


def natural_order(name: str) -> list[str | int]:
    """Sorts obs_2 before obs_10."""
    return [
        int(part) if position % 2 else part
        for position, part in enumerate(re.split(r"(\d+)", name.casefold()))
    ]
