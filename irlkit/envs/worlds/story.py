"""A small text game, whose actions are a changing list of sentences."""

import textwrap
from functools import cache
from string import printable
from typing import Any, NamedTuple

from gymnasium.spaces import Dict, Discrete, Sequence, Text
from PIL import Image, ImageDraw, ImageFont

from irlkit.data.episode import Info
from irlkit.envs.worlds.base import AGENT, ScriptedWorld

_ROOMS = {
    "hall": "You stand in a draughty hall.",
    "kitchen": "Pots rattle in the kitchen, where the cook is at work.",
    "library": "The scholar dozes in the library.",
    "garden": "The gardener is weeding the garden.",
    "attic": "Dust lies thick in the attic.",
    "shed": "The shed smells of earth.",
    "cellar": "Water drips in the cellar.",
}
_DOORS = [
    ("hall", "kitchen"),
    ("hall", "library"),
    ("hall", "garden"),
    ("kitchen", "cellar"),
    ("library", "attic"),
    ("garden", "shed"),
]
_THINGS = {"kitchen": "bread", "cellar": "wine", "attic": "map", "shed": "spade"}
_PEOPLE = {"kitchen": "cook", "library": "scholar", "garden": "gardener"}
_WORDINGS = {
    "go": ("Go to the {}.", "Walk to the {}.", "Head for the {}.", "Hurry off to the {}!"),
    "take": ("Take the {}.", "Pick up the {}.", "Grab the {}.", "Quietly take that {}!"),
    "give": ("Give it to the {}.", "Hand it to the {}.", "Offer it to the {}.", "Kindly give the {} this!"),
    "light": ("Light the {}.", "Kindle the {}.", "Put a match to the {}.", "Carefully light an old {}!"),
    "wait": ("Wait.", "Hum a tune.", "Look around.", "Just wait awhile!"),
}
"""The last of each is used only with `new_words`."""
_STEP_COST = 0.02


class _State(NamedTuple):
    room: str
    held: str | None
    has_light: bool


class Errand(ScriptedWorld):
    """Someone in a house wants a thing from another room. The cellar is fatal without the lamp from the hall.

    Delivering the thing earns 1, falling in the cellar −1, and each step costs 0.02. The observation has the `story` so
    far, the `errand`, and the `choices`, each worded in one of three ways. The expert takes a shortest way.
    `shuffle` lists the choices in a random order, and `new_words` words them in a fourth way.
    """

    def __init__(
        self, shuffle: bool = False, new_words: bool = False, render_mode: str | None = None
    ) -> None:
        super().__init__(render_mode)
        text = Text(200, charset=printable)
        self.observation_space = Dict(story=text, errand=text, choices=Sequence(text))
        self.action_space = Discrete(5)
        self._shuffle, self._new_words = shuffle, new_words
        self._state, self._errand = _State("hall", None, False), ("bread", "cook")

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[dict[str, Any], Info]:
        super().reset(seed=seed)
        room, thing, person = (
            each[self.np_random.integers(len(each))]
            for each in (list(_ROOMS)[:-1], list(_THINGS.values()), list(_PEOPLE.values()))
        )
        self._state, self._errand = _State(room, None, False), (thing, person)
        return self._observe(), {}

    def step(self, action: int) -> tuple[dict[str, Any], float, bool, bool, Info]:
        move = self._moves[action] if action < len(self._moves) else ("wait", "")
        self._state, outcome = _after(self._state, move, self._errand)
        return self._observe(outcome), outcome - _STEP_COST, outcome != 0, False, {"is_success": outcome > 0}

    def controller(self, observation: object) -> int:
        return self._moves.index(_best_move(self._state, self._errand))

    def draw(self) -> Image.Image:
        picture = Image.new("RGB", (480, 240), "white")
        pen, font, obs = ImageDraw.Draw(picture), ImageFont.load_default(16), self._obs
        pen.text((16, 14), obs["errand"], "#0072b2", font)
        pen.text((16, 46), textwrap.fill(obs["story"], 58), AGENT, font)
        pen.text(
            (32, 116), "\n".join(f"{i}  {each}" for i, each in enumerate(obs["choices"])), "#555555", font
        )
        return picture

    def _observe(self, outcome: int = 0) -> dict[str, Any]:
        """Deal the choices, and return the observation."""
        (room, held, has_light), (thing, person) = self._state, self._errand
        moves = [] if outcome else _moves_in(self._state)
        self._moves = [moves[i] for i in self.np_random.permutation(len(moves))] if self._shuffle else moves
        ways = [3] * len(moves) if self._new_words else self.np_random.integers(3, size=len(moves)).tolist()
        story = _ROOMS[room] + f" You carry the {held}." * bool(held) + " Your lamp burns." * has_light
        self._obs: dict[str, Any] = {
            "story": {0: story, 1: f"The {person} thanks you.", -1: "You fall in the dark."}[outcome],
            "errand": f"Bring the {thing} to the {person}.",
            "choices": tuple(
                _WORDINGS[verb][way].format(noun) for (verb, noun), way in zip(self._moves, ways, strict=True)
            ),
        }
        return dict(self._obs)


def _moves_in(state: _State) -> list[tuple[str, str]]:
    """List the verb and the noun of each possible move."""
    room = state.room
    moves = [("go", far) for pair in _DOORS for near, far in (pair, pair[::-1]) if near == room]
    if room == "hall" and not state.has_light:
        moves.append(("light", "lamp"))
    if room in _THINGS and _THINGS[room] != state.held:
        moves.append(("take", _THINGS[room]))
    if room in _PEOPLE and state.held:
        moves.append(("give", _PEOPLE[room]))
    return [*moves, ("wait", "")]


def _after(state: _State, move: tuple[str, str], errand: tuple[str, str]) -> tuple[_State, int]:
    """Return the next state, and 1 or −1 if the game is won or lost. A thing that is let go returns to its room."""
    match move:
        case "go", room:
            return state._replace(room=room), -(room == "cellar" and not state.has_light)
        case "take", thing:
            return state._replace(held=thing), 0
        case "light", _:
            return state._replace(has_light=True), 0
        case "give", person:
            return state._replace(held=None), int((state.held, person) == errand)
    return state, 0


@cache
def _best_move(start: _State, errand: tuple[str, str]) -> tuple[str, str]:
    """Find the first move of a shortest way to win, by breadth-first search."""
    queue, visited = [(start, move, move) for move in _moves_in(start)], {start}
    for state, move, first in queue:
        following, outcome = _after(state, move, errand)
        if outcome > 0:
            return first
        if not outcome and following not in visited:
            visited.add(following)
            queue += [(following, each, first) for each in _moves_in(following)]
    raise AssertionError("Every errand can be done.")
