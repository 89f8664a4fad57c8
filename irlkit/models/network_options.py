"""The options that shape a policy's network."""

from typing import Literal

from pydantic import Field, PositiveInt

from irlkit.models.networks import Activation, MemoryKind
from irlkit.models.text import TextEncoder, TextForm
from irlkit.options import BaseOptions, Input

MemoryName = Literal["lstm", "stack"]


class NetworkOptions(BaseOptions):
    """The shape of a policy's network."""

    hidden: tuple[PositiveInt, ...] = (64, 64)
    """The widths of the hidden layers."""
    activation: Activation = "relu"
    """The activation function of the hidden layers."""
    network: Input = None
    """Your own feature extractor, before the hidden layers: file.py:function, from a space to a module."""
    text: TextEncoder = TextForm.encoder
    """The encoder of text: bag, a bag of words; or lstm, which also sees their order."""
    vocabulary: int = Field(default=TextForm.vocabulary, ge=1, le=10**6)
    """The most distinct words that are learned, for each text of an observation."""
    max_words: int = Field(default=TextForm.max_words, ge=1, le=10**5)
    """The most words that are read of a text. Of each sentence in a list of choices, a quarter as many are."""

    @property
    def text_form(self) -> TextForm:
        return TextForm(self.text, self.vocabulary, self.max_words)

    @property
    def memory_form(self) -> tuple[MemoryKind, int] | None:
        """The kind and size of the network's memory."""
        return None


class MemoryOptions(NetworkOptions):
    memory: MemoryName | None = None
    """Where the current observation is not enough: lstm, or stack for the last few frames."""
    memory_size: int | None = Field(default=None, ge=2)
    """The LSTM's width, by default 64; or the frames in a stack, by default 4."""
    sequence_length: PositiveInt = 32
    """With a memory: how many steps back the gradient reaches."""

    @property
    def memory_form(self) -> tuple[MemoryKind, int] | None:
        return self.memory and (self.memory, self.memory_size or {"lstm": 64, "stack": 4}[self.memory])
