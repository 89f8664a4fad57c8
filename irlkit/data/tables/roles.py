"""Which column is what: as the user says, or else by its name and, in doubt, by its values."""

import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from gymnasium.spaces import Discrete

from irlkit.data.tables import conventions
from irlkit.data.tables.cells import CellReader, Selection
from irlkit.data.tables.conventions import CONVENTIONS, IDENTIFIER, matches, next_names, normalised
from irlkit.data.tables.options import ImportOptions
from irlkit.data.tables.table import is_arrow, is_blank
from irlkit.data.tables.times import Clock, is_time_of_day
from irlkit.data.text import FreeText, Sentences, TextLeaf
from irlkit.errors import IrlkitError, listing, unknown, warn

_SINGLE = ("reward", "terminated", "truncated", "start", "partial", "seed", "success")
_STEP_TYPES = {"0": 0, "1": 1, "2": 2, "first": 0, "mid": 1, "last": 2}
IF_A_FEATURE = "If it is a feature, list the features with --obs; otherwise --ignore it."
_ENOUGH_ROWS = 8  # Fewer can look like anything by chance.


@dataclass(frozen=True)
class Roles:
    """The columns of each role. The roles from `reward` to `success` have one column at most."""

    episode: list[str]
    time: list[str]
    obs: list[str]
    next_obs: list[str]
    action: list[str]
    expert_action: list[str]
    available: list[str]
    reward: list[str]
    terminated: list[str]
    truncated: list[str]
    start: list[str]
    partial: list[str]
    seed: list[str]
    success: list[str]
    unused: list[str]
    """What has no role, and was not ignored on purpose."""
    obs_guessed: bool
    """Whether the observation is merely every column that was left over."""
    texts: dict[str, TextLeaf]
    """The columns of --text and of --choices. They are observed, whatever they are called."""

    def moved(self, names: Sequence[str], role: str) -> "Roles":
        """Give guessed features or unused columns another role, ahead of the columns that have it."""
        kept = [position for position, name in enumerate(self.obs) if name not in names]
        roles: dict[str, Any] = vars(self) | {"unused": [name for name in self.unused if name not in names]}
        roles |= {each: [roles[each][i] for i in kept] for each in ("obs", "next_obs") if roles[each]}
        roles[role] = [*names, *roles[role]]
        return Roles(**roles)


def assign_roles(names: Sequence[str], options: ImportOptions) -> Roles:
    """Assign the roles from the options and the columns' names alone."""
    ignored = set(select(names, options.ignore))
    chosen = _as_named([name for name in names if name not in ignored], options)
    texts = _text_columns(names, options)

    def free() -> list[str]:
        taken = ignored.union(texts, *chosen.values())
        return [name for name in names if name not in taken]

    # A column that has a next value is an observation, whatever it is called.
    spelled = set(map(normalised, names))
    followed = {name for name in names if spelled.intersection(next_names(name))}
    followed = {name for name in followed if not conventions.is_conventional(name)}
    for role in ("episode", "time", *_SINGLE, "available", "action"):
        if role not in chosen:
            candidates = [name for name in free() if name not in followed]
            chosen[role] = found = _by_convention(role, candidates)
            if role in ("time", "success"):  # Several agree, so any will do.
                del found[1:]
            elif role == "action":
                _check_action(found, candidates, names)
            elif len(found) > 1 and role != "available":
                flag = f"--{role}" if hasattr(options, role) else "--ignore"
                raise IrlkitError(f"Each of {listing(found)} could be the {role} column. Choose with {flag}.")
    if not chosen["reward"] and [normalised(name) for name in chosen["action"]] == ["a"]:
        chosen["reward"] = [name for name in free() if normalised(name) == "r"][:1]
    expert_names = [[f"expert_{normalised(name)}"] for name in chosen["action"]]
    chosen["expert_action"], guessed = _companions(expert_names, free()), False
    if "obs" not in chosen:
        followers = {follower for name in (*free(), *texts) for follower in next_names(name)}
        candidates = [name for name in free() if normalised(name) not in followers]
        guessed = not (conventional := _by_convention("obs", candidates))
        chosen["obs"] = conventional or list(filter(_may_be_feature, candidates))
    if both := set(texts) & set(chosen["action"]):
        raise IrlkitError(
            f"{listing(sorted(both))} cannot be both an observation and an action. See --choices."
        )
    if unlisted := set(texts) - set(chosen["obs"]):
        chosen["obs"] += [name for name in names if name in unlisted]
    if "next_obs" not in chosen:
        chosen["next_obs"] = _companions([next_names(name) for name in chosen["obs"]], free())
    elif len(chosen["next_obs"]) != len(chosen["obs"]):
        raise IrlkitError(f"--next-obs must name a column for each of {listing(chosen['obs'])}.")
    return Roles(**chosen, unused=free(), obs_guessed=guessed, texts=texts)


def _text_columns(names: Sequence[str], options: ImportOptions) -> dict[str, TextLeaf]:
    lists = select(names, [options.choices]) if options.choices else []
    if len(lists) > 1:
        raise IrlkitError(f"--choices takes one column, not {listing(lists)}.")
    return {
        name: Sentences() if name in lists else FreeText() for name in select(names, options.text) + lists
    }


def select(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """Select columns by exact name, by name in any letter case, or by a shell pattern."""
    selected: list[str] = []
    known = set(names)
    for pattern in patterns:
        if pattern in known:
            selected.append(pattern)
        elif found := [name for name in names if normalised(name) == normalised(pattern)]:
            selected += found
        elif found := [name for name in names if fnmatchcase(name.casefold(), pattern.casefold())]:
            selected += _in_numbered_order(found)
        elif "," in pattern and all(pattern.split(",")):
            selected += select(names, pattern.split(","))
        else:
            raise unknown("column", pattern, names)
    return list(dict.fromkeys(selected))


def with_full_keys(reader: CellReader, roles: Roles) -> Roles:
    """Add the columns that the values show to be part of the time or of the episode's id."""
    table, loose = reader.table, {*roles.unused, *(roles.obs if roles.obs_guessed and roles.obs[1:] else ())}
    loose -= reader.text_leaves.keys()
    spare = [name for name, cells in table.columns.items() if name in loose and is_arrow(cells)]
    if not reader.options.time and [normalised(name) for name in roles.time] == ["date"]:
        hours = [name for name in spare if normalised(name) == "time" and is_time_of_day(reader, name)]
        roles = replace(roles.moved(hours, "time"), time=roles.time + hours)
    envs = [name for name in spare if matches(conventions.VECTOR_ENV, name) and _changes(reader, name).any()]
    roles = roles if reader.options.episode else roles.moved(envs, "episode")
    typed = [n for n in spare if step_types(reader, n) is not None]
    roles = roles if roles.start else roles.moved(typed[:1], "start")
    if len(roles.episode) == 1 and not roles.time and is_arrow(table.columns[roles.episode[0]]):
        before = list(table.columns)[: list(table.columns).index(roles.episode[0])]
        for name in [*(name for name in spare if name in before), *roles.seed]:
            if is_arrow(table.columns[name]) and _reuses_ids(reader, name, roles.episode[0]):
                warn(f"The ids in {roles.episode[0]!r} recur for each {name!r}, so both mark an episode.")
                return roles.moved([name], "episode")
    if roles.episode or roles.terminated or roles.truncated or roles.start or table.source is not None:
        return roles
    restarts = Clock(reader, roles.time).restarts(slice(None))[1:] if roles.time else np.zeros(0, bool)
    for name in spare if 0 < restarts.sum() <= len(restarts) / 2 else ():
        if np.array_equal(_changes(reader, name), restarts):
            warn(f"Took {name!r} for the episode id, as it changes just where the time starts again.")
            return roles.moved([name], "episode")
    for name in spare:
        if matches(IDENTIFIER, name) or (name == next(iter(table.columns)) and name in roles.obs):
            runs = 1 + np.count_nonzero(_changes(reader, name))
            if 1 < runs <= len(table) / 4 and runs == len(table.columns[name].unique()):
                raise IrlkitError(
                    f"Column {name!r} looks like an id. If it marks episodes, add --episode {shlex.quote(name)}. "
                    + IF_A_FEATURE
                )
    return roles


def step_types(reader: CellReader, name: str) -> np.ndarray | None:
    """Read a column of 0, 1 and 2, or FIRST, MID and LAST, as those numbers. Return None for any other."""
    if not matches(conventions.STEP_TYPE, name):
        return None
    codes, texts = reader.texts(name)
    kinds = [_STEP_TYPES.get(text.casefold().removeprefix("steptype.")) for text in texts]
    is_switch = {*texts} <= {"0", "1"} and "next_step_type" not in reader.table.columns
    return None if None in kinds or is_switch else np.array(kinds)[codes]


def with_sure_observation(reader: CellReader, roles: Roles, order: Selection, first: np.ndarray) -> Roles:
    """Leave out of a guessed observation what cannot be a feature, and ask about what may or may not be one."""
    if reader.options.obs or not roles.obs:
        return roles
    if not roles.obs_guessed:
        _check_lone_name(reader, roles)
        return roles
    guessed = [name for name in roles.obs if name not in reader.text_leaves]
    doubts = {name: doubt for name in guessed if (doubt := _doubt(reader, name, order, first))}
    useless = [name for name, doubt in doubts.items() if doubt == "useless"]
    roles = roles.moved(useless, "unused") if len(useless) < len(roles.obs) else roles
    for name in roles.unused:
        if matches(IDENTIFIER, name) and _goes_back_and_forth(reader, name, order, first):
            doubts[name] = "is named like an id, but goes back and forth as a feature does"
    doubtful = [name for name in doubts if name not in useless]
    features = list(dict.fromkeys(roles.obs + doubtful))
    if doubtful and features[1:] and not roles.next_obs:
        raise IrlkitError(
            "".join(f"Column {name!r} {doubts[name]}. " for name in doubtful)
            + f"To learn from it, add --obs {shlex.join(features)}; to leave it out, --ignore {shlex.join(doubtful)}."
        )
    return roles


def _as_named(names: list[str], options: ImportOptions) -> dict[str, list[str]]:
    chosen = {}
    for role in ("episode", "time", "obs", "action", "available", "next_obs", *_SINGLE[:4]):
        if (stated := getattr(options, role)) not in (None, (), []):
            chosen[role] = select(names, [str(stated)] if role in _SINGLE else stated)
            if role in _SINGLE and len(chosen[role]) > 1:
                raise IrlkitError(f"--{role} takes one column, not {listing(chosen[role])}.")
    if both := set(chosen.get("obs", ())) & set(chosen.get("action", ())):
        raise IrlkitError(f"{listing(sorted(both))} cannot be both an observation and an action.")
    return chosen | ({"action": []} if options.no_actions else {})


def _by_convention(role: str, names: list[str]) -> list[str]:
    for pattern in CONVENTIONS[role]:
        found = [name for name in names if matches(pattern, name)]
        # Beside a column b, a is just a letter.
        if found and not (normalised(found[0]) == "a" and "b" in map(normalised, names)):
            return _in_numbered_order(found)
    return []


def _check_action(found: list[str], candidates: list[str], names: Sequence[str]) -> None:
    """Refuse to choose between names, or to take what may only describe the action, like `action_time`."""
    _, prefixed, synonyms, *_ = CONVENTIONS["action"]
    others = [name for name in candidates if matches(synonyms, name)]
    if not (found and matches(prefixed, found[0])):
        is_clear = len(found) == 1 or found not in ([], others)
    elif all(matches(conventions.WHOLE_ACTION, name) for name in found):
        is_clear = len(found) > 1 or not others
    else:
        describes = any(matches(conventions.ABOUT_ACTION, name) for name in found)
        is_clear = len(found) > 1 and not (others or describes)
    if not is_clear:
        could_be = listing(dict.fromkeys(found + others) or names, 30)
        raise IrlkitError(f"Cannot tell the action among {could_be}. Add --action or --no-actions.")


def _may_be_feature(name: str) -> bool:
    """Ids, commentary and second columns of a role, like `done` beside `terminated`, are not features."""
    is_other = matches("|".join([IDENTIFIER, conventions.COMMENTARY, *CONVENTIONS["action"][:2]]), name)
    return not is_other and conventions.role_of(name) in (None, "time", "action", "obs")


def _check_lone_name(reader: CellReader, roles: Roles) -> None:
    """Refuse to let one column of single values displace others by its name: `state` may be CA or NY."""
    cells = reader.table.columns
    if len(roles.obs) > 1 or roles.next_obs or isinstance(reader.options.obs_space, Discrete):
        return
    others = [n for n in roles.unused if _may_be_feature(n) and not matches(conventions.DOUBTFUL_FEATURE, n)]
    others = [name for name in others if is_arrow(cells[name]) and not is_blank(cells[name]).all()]
    if others and is_arrow(cells[roles.obs[0]]) and reader.values(roles.obs[0]).values.ndim == 1:
        raise IrlkitError(
            f"Column {roles.obs[0]!r} is named like the whole observation, which would leave out {listing(others)}. "
            f"If that is right, add --obs {shlex.join(roles.obs)}; otherwise --obs {shlex.join(roles.obs + others)}."
        )


def _doubt(reader: CellReader, name: str, order: Selection, first: np.ndarray) -> str | None:
    """Say why a column may not be a feature: "useless" if it cannot be one, and None if there is no reason."""
    if matches(conventions.DOUBTFUL_FEATURE, name):
        with suppress(IrlkitError):
            if Clock(reader, [name]).runs_forward(order, first):
                return "useless"
        return "is named like a time, a count or an outcome, but does not behave like one"
    column = reader.values(name)
    if column.missing.all():
        return "useless"
    if column.holds_dates:
        return "holds dates or times, which as a feature would be a category each (--time orders the rows by one)"
    if len(first) < _ENOUGH_ROWS or column.values.ndim > 1 or column.values.dtype.kind == "f":
        return None
    values, episodes = column.values[order], np.count_nonzero(first)
    steps = np.diff(values)[~first[1:]]
    if steps.size and not steps.any() and 2 < episodes == len(np.unique(values[first])):
        return "has one value for each episode, as both an id and a trait do"
    is_row_number = episodes > 1 and column.values[0] in (0, 1) and (np.diff(column.values) == 1).all()
    if column.labels is None and (is_row_number or (steps.size and (steps == 1).all())):
        return "useless" if is_row_number else "rises by one at each step, as both a counter and an age do"
    if column.labels is not None and len(column.labels) >= 0.9 * np.count_nonzero(~column.missing):
        # Free text teaches nothing. Numbers that could not be read, or names of files, might.
        is_text = not any(re.match(r"\W?\d|.*\.\w{3,4}$", label) for label in column.labels[:100])
        return "useless" if is_text else "has a label of its own in nearly every row"
    return None


def _goes_back_and_forth(reader: CellReader, name: str, order: Selection, first: np.ndarray) -> bool:
    """Whether a few values come and go within the episodes, where an id would stay, or be new each time."""
    cells = reader.table.columns[name]
    if len(first) < _ENOUGH_ROWS or not is_arrow(cells) or pa.types.is_nested(cells.type):
        return False
    if 2 * len(cells.unique()) > len(cells):
        return False
    codes, texts = reader.texts(name)
    pairs = np.cumsum(first) * len(texts) + codes[order]
    runs = 1 + np.count_nonzero(np.diff(pairs))
    return bool(runs > 1.5 * len(np.unique(pairs)))


def _reuses_ids(reader: CellReader, outer: str, inner: str) -> bool:
    """Whether `outer` comes in blocks of whole episodes, and an id recurs in different blocks but in no one."""
    outer_changes, starts = _changes(reader, outer), np.append(True, _changes(reader, inner))
    blocks = 1 + np.count_nonzero(outer_changes)
    if blocks == 1 or blocks != len(reader.table.columns[outer].unique()) or 2 * starts.sum() > len(starts):
        return False
    pairs = np.column_stack([reader.ids(name)[0][starts] for name in (outer, inner)])
    whole_episodes = not (outer_changes & ~starts[1:]).any()
    return whole_episodes and len(np.unique(pairs, axis=0)) == len(pairs) > len(np.unique(pairs[:, 1]))


def _changes(reader: CellReader, name: str) -> np.ndarray:
    cells = reader.table.columns[name]
    with suppress(NotImplementedError):  # Lists cannot be compared, and are no ids.
        return np.asarray(pc.fill_null(pc.not_equal(cells[1:], cells[:-1]), False))
    return np.zeros(len(cells) - 1, bool)


def _in_numbered_order(names: list[str]) -> list[str]:
    """Put obs_0, obs_1, obs_10, obs_2 in order. Other names keep the table's."""
    one_stem = len({re.sub(r"\d+", "", name.casefold()) for name in names}) == 1
    return sorted(names, key=conventions.natural_order) if one_stem else names


def _companions(spellings: list[list[str]], names: list[str]) -> list[str]:
    """Find the column for each list of spellings, or none unless all are there."""
    by_spelling = {normalised(name): name for name in names}
    found = [next((by_spelling[each] for each in row if each in by_spelling), "") for row in spellings]
    return found if all(found) else []
