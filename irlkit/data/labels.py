"""When two spellings are one label."""

from collections.abc import Iterable
from unicodedata import normalize

import numpy as np


def label_key(text: str) -> str:
    """Letter case, Unicode's alternative forms and a closing full stop make no difference."""
    folded = normalize("NFKC", text).casefold()
    return folded.removesuffix(".") if folded[-2:-1].isalpha() else folded


def respelled(labels: np.ndarray, known: Iterable[str]) -> np.ndarray:
    """The labels, each in its known spelling if it has one."""
    exact = set(known := list(map(str, known)))
    spelling = {label_key(label): label for label in reversed(known)}
    distinct, positions = np.unique(labels.astype(str), return_inverse=True)
    texts = [text if text in exact else spelling.get(label_key(text), text) for text in distinct.tolist()]
    return np.array(texts)[positions]
