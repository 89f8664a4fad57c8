"""How a person at the controls interrupts an episode."""


class DiscardEpisode(Exception):
    """Throw this episode away and start another."""


class StopRecording(Exception):
    """Throw this episode away and keep the finished ones."""
