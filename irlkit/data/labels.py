"""The user's labels: when two spellings are one, and which action each stands for."""

from collections.abc import Iterable
from unicodedata import normalize

import numpy as np
from gymnasium.spaces import Discrete

from irlkit.data.schema import Schema


def label_key(text: str) -> str:
    """Fold away letter case, Unicode's alternative forms and a closing full stop."""
    folded = normalize("NFKC", text).casefold()
    return folded.removesuffix(".") if folded[-2:-1].isalpha() else folded


def respelled(labels: np.ndarray, known: Iterable[str]) -> np.ndarray:
    """Give each label its known spelling, if it has one."""
    exact = set(known := list(map(str, known)))
    spelling = {label_key(label): label for label in reversed(known)}
    distinct, positions = np.unique(labels.astype(str), return_inverse=True)
    texts = [text if text in exact else spelling.get(label_key(text), text) for text in distinct.tolist()]
    return np.array(texts)[positions]


def action_labels(schema: Schema) -> dict[str, int]:
    """Map the names that a table gave to an environment's numbered actions to those numbers."""
    space, labels = schema.action_space, schema.reading.get("options", {}).get("action_labels", ())
    return {label: int(space.start) + i for i, label in enumerate(labels)} if type(space) is Discrete else {}


def with_action_labels(schema: Schema, actions: np.ndarray) -> np.ndarray:
    """Replace an environment's numbered actions with the table's names for them, where it gave any."""
    names = {number: label for label, number in action_labels(schema).items()}
    if not names:
        return actions
    distinct, positions = np.unique(actions, return_inverse=True)
    return np.array([names.get(number, str(number)) for number in distinct.tolist()])[positions]
