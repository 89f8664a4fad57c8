"""What an algorithm can need. Each function says what is lacking, or returns None."""

from collections.abc import Callable

from irlkit.data.demos import Demos

Need = Callable[[Demos, set[str]], str | None]


def actions(demos: Demos, given: set[str]) -> str | None:
    return None if demos.has_actions else "actions, and these demonstrations hold states only"
