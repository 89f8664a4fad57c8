"""Which pair to ask about next, and how well a reward agrees with the answers so far."""

import threading
from dataclasses import dataclass

import numpy as np
import torch

from irlkit.algorithms.bradley_terry import disagreement, fit_linear, leads_by
from irlkit.comparing.answers import AnswerFile, Pair, Stretch, pairs_in
from irlkit.data.batch import Batch
from irlkit.data.comparisons import Comparisons, random_pairs
from irlkit.data.demos import Demos
from irlkit.errors import IrlkitError
from irlkit.models.encoder import Encoder, as_tensors, sample_of
from irlkit.models.networks import seeded
from irlkit.models.preference_reward import PreferenceReward

_DRAWS, _CANDIDATES = 2000, 20
_FOLDS, _FEWEST_DECIDED, _MOST_INPUTS = 5, 10, 50


@dataclass(frozen=True)
class Question:
    pair: Pair | None
    """None once every pair has been asked about."""
    upcoming: Pair | None
    """The likely next one, which the page loads meanwhile."""
    answered: int
    agreement: float | None


class Session:
    """Draws pairs and records their answers. Its methods may be called from several threads."""

    def __init__(
        self, demos: Demos, file: AnswerFile, length: int | None, reward: PreferenceReward | None, seed: int
    ) -> None:
        self.demos, self.file, self.reward = demos, file, reward
        self._length, self._seed = length, seed
        self._skipped: set[frozenset[Stretch]] = set()
        self._leads: dict[Pair, np.ndarray] = {}
        self._lock = threading.Lock()
        self._features = _SimpleFeatures(demos)
        if self.question().pair is None and not file.read():
            raise IrlkitError(
                "The demonstrations hold no two clips to compare. Add episodes, or lower --length."
            )

    def question(self) -> Question:
        with self._lock:
            answers = self.file.read()
            asked = self._skipped | set(map(frozenset, pairs_in(answers)))
            pair = self._draw(len(answers), asked)
            upcoming = pair and self._draw(len(answers) + 1, asked | {frozenset(pair)})
            return Question(pair, upcoming, len(answers), self._agreement(answers))

    def answer(self, pair: Pair, answer: str) -> None:
        with self._lock:
            if answer == "skip":
                self._skipped.add(frozenset(pair))
            else:
                self.file.add(pair, answer)

    def undo(self, pair: Pair, answer: str) -> None:
        with self._lock:
            if answer == "skip":
                self._skipped.discard(frozenset(pair))
            else:
                self.file.remove(pair, answer)

    def _draw(self, number: int, asked: set[frozenset[Stretch]]) -> Pair | None:
        """The count of answers seeds the draw, so a restart shows the pair that was on the screen."""
        drawn = random_pairs(self.demos, _DRAWS, self._length, np.random.default_rng([self._seed, number]))
        is_new = [frozenset(pair) not in asked for pair in pairs_in(drawn)]
        if not (candidates := drawn[np.flatnonzero(is_new)[:_CANDIDATES]]):
            return None
        best = disagreement(self.reward, self.demos, candidates).argmax() if self.reward else 0
        return pairs_in(candidates)[best]

    def _agreement(self, answers: Comparisons) -> float | None:
        """The share of decided answers that the given reward predicts, or else a simple one fitted to the others."""
        if answers.is_decided.sum() < _FEWEST_DECIDED:
            return None
        pairs = pairs_in(answers)
        if new := answers[np.flatnonzero([pair not in self._leads for pair in pairs])]:
            leads = (
                leads_by(self.reward, self.demos, new)
                if self.reward
                else new.leads(self.demos, self._features)
            )
            self._leads |= dict(zip(pairs_in(new), leads, strict=True))
        leads = np.array([self._leads[pair] for pair in pairs])
        return float(
            answers.agreement(leads if self.reward else _held_out_leads(leads, answers.preferred)).mean()
        )


def _held_out_leads(differences: np.ndarray, preferred: np.ndarray) -> np.ndarray:
    leads, folds = np.zeros(len(preferred)), np.arange(len(preferred)) % _FOLDS
    for fold in range(_FOLDS):
        weights = fit_linear(differences[folds != fold], preferred[folds != fold], error_rate=0.0)
        leads[folds == fold] = differences[folds == fold] @ weights
    return leads


class _SimpleFeatures:
    """The standardised observation and action, or a few mixtures of them if they are many; and their sizes."""

    def __init__(self, demos: Demos) -> None:
        rng = np.random.default_rng(0)
        sample = sample_of(demos.transitions(), rng).batch()
        with seeded(0):
            self._obs = Encoder(demos.observation_space)
            self._actions = Encoder(demos.action_space) if demos.has_actions else None
        self._obs.adapt_untrained(as_tensors(sample.obs))
        if self._actions:
            self._actions.adapt(as_tensors(sample.actions))
        size = self._obs.size + (self._actions.size if self._actions else 0)
        self._mixing = (
            np.eye(size) if size <= _MOST_INPUTS else rng.normal(0, size**-0.5, (size, _MOST_INPUTS))
        )

    @torch.no_grad()
    def __call__(self, batch: Batch) -> np.ndarray:
        parts = [self._obs(as_tensors(batch.obs))]
        if self._actions:
            parts.append(self._actions(as_tensors(batch.actions)))
        inputs = torch.cat(parts, 1).numpy() @ self._mixing
        return np.hstack([inputs, np.abs(inputs)])
