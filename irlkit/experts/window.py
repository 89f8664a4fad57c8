"""The window that a person plays in: the picture, the keys below it, and what they press."""

import os
from collections.abc import Sequence

import numpy as np

from irlkit.errors import IrlkitError

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")  # The banner would go to standard output.
import pygame

_MIN_WIDTH, _PANEL_HEIGHT, _MARGIN = 600, 104, 12
_PANEL, _KEY, _HELD, _TEXT, _FAINT = "#20242b", "#3a414d", "#1f77b4", "#ffffff", "#b8c0cc"


class Window:
    def __init__(self, title: str) -> None:
        try:
            pygame.display.init()
        except pygame.error as error:
            raise IrlkitError(f"The keyboard expert needs a screen, and none opens: {error}.") from None
        # With no screen SDL falls back on a driver that shows nothing, and the recording would wait for ever.
        if pygame.display.get_driver() in ("offscreen", "dummy") and "SDL_VIDEODRIVER" not in os.environ:
            raise IrlkitError("The keyboard expert needs a screen, and there is none. Run it on a desktop.")
        pygame.font.init()
        pygame.display.set_caption(title)
        self._font = pygame.font.Font(None, 24)
        self._screen: pygame.Surface | None = None
        self.held: list[str] = []
        """Keys that are down, the latest last."""

    @staticmethod
    def canonical(key: str) -> str:
        try:
            return pygame.key.name(pygame.key.key_code(key))
        except ValueError:
            raise IrlkitError(f"There is no key {key!r}. Use names like left, up, space, a or 1.") from None

    def pressed(self) -> list[str]:
        """Keys pressed since the last call. Closing the window counts as escape."""
        pressed = []
        for event in pygame.event.get():
            if event.type == pygame.QUIT:
                pressed.append("escape")
            elif event.type in (pygame.KEYDOWN, pygame.KEYUP):
                key = pygame.key.name(event.key)
                self.held = [other for other in self.held if other != key]
                if event.type == pygame.KEYDOWN:
                    self.held.append(key)
                    pressed.append(key)
        return pressed

    def draw(self, frame: np.ndarray, keys: Sequence[tuple[str, str]], status: str, help_line: str) -> None:
        picture = pygame.surfarray.make_surface(frame.swapaxes(0, 1))
        picture = pygame.transform.scale_by(picture, max(1, _MIN_WIDTH // max(picture.get_size())))
        size = max(picture.get_width(), _MIN_WIDTH), picture.get_height() + _PANEL_HEIGHT
        if self._screen is None or self._screen.get_size() != size:
            self._screen = pygame.display.set_mode(size)
        screen, top = self._screen, picture.get_height() + _MARGIN
        screen.fill(_PANEL)
        screen.blit(picture, ((size[0] - picture.get_width()) // 2, 0))
        screen.blit(self._font.render(status, True, _TEXT), (_MARGIN, top))
        left = _MARGIN
        for key, meaning in keys:
            label = self._font.render(f"{key}: {meaning}", True, _TEXT)
            box = pygame.Rect(left, top + 26, label.get_width() + 16, 28)
            pygame.draw.rect(screen, _HELD if key in self.held else _KEY, box, border_radius=5)
            screen.blit(label, label.get_rect(center=box.center))
            left = box.right + 6
        screen.blit(self._font.render(help_line, True, _FAINT), (_MARGIN, top + 64))
        pygame.display.flip()

    def close(self) -> None:
        pygame.display.quit()
