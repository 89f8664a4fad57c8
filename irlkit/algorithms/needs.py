"""What an algorithm can need. Each function says what is lacking, or returns None."""

from collections.abc import Callable

from irlkit.data.demos import Demos

Need = Callable[[Demos, set[str]], str | None]
