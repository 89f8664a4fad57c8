"""The column names that are understood without flags."""

import re

_PART = r"(_?\d+|[_./].+)?"
ANY_ENDING = r"(is_)?done|dones|is_last|next\.done"
"""Flags that are set at time limits as well as terminations."""

# For each role, patterns of normalised names. The first pattern that matches any column is used.
CONVENTIONS = {
    "episode": [
        r"(episode|ep)s?(_?(id|idx|index|no|num|number))?",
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
    "action": [r"actions?|acts?", r"(action|act)(_?\d+|[_./].+)", r"decision|choice", r"[au](_?\d+)?"],
    "obs": [rf"(obs|observations?){_PART}", rf"states?{_PART}", r"s(_?\d+)?"],
}

IDENTIFIER = r"(.*_)?(id|idx|index|uuid)|unnamed.*|row(_?(no|num|number))|level_0|no\.?|#|__index_level_\d+__"
HINDSIGHT = (
    r"(episode|total|cumulative)_(return|reward|length)s?|returns?|(is_|next\.)?success|infos?([_./].+)?"
)


def normalised(name: str) -> str:
    return re.sub(r"[\s\-\[]+", "_", name.strip().casefold()).rstrip("]")


def matches(pattern: str, name: str) -> bool:
    return re.fullmatch(pattern, normalised(name)) is not None


def is_conventional(name: str) -> bool:
    return any(matches(pattern, name) for patterns in CONVENTIONS.values() for pattern in patterns)


def next_names(name: str) -> list[str]:
    """What the column of an observation's next value may be called, normalised."""
    name = normalised(name)
    stem, number = re.fullmatch(r"(.*?)(_?\d*)", name).groups()  # type: ignore[union-attr]
    return [
        f"next_{name}",
        f"next.{name}",
        f"next{name}",
        f"{name}_next",
        f"{stem}_next{number}",
        f"new_{name}",
    ]


def natural_order(name: str) -> list[str | int]:
    """Sorts obs_2 before obs_10."""
    return [
        int(part) if position % 2 else part
        for position, part in enumerate(re.split(r"(\d+)", name.casefold()))
    ]
