"""An adaptive basis for functions of a row: products of columns, hinges and indicators.

It is grown greedily, as in multivariate adaptive regression splines (Friedman, 1991). So its size follows
what the target needs, and not the number of columns.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import chdtri

from irlkit.models.stored import Arrays

CONSTANT, LINEAR, HINGE, EQUALS = range(4)
MAX_DEGREE = 4
_MAX_LEVELS, _MAX_INDICES = 200, 6
_SHORTLIST = 48
_SPLINE_KNOTS = 15
_MAX_ENTRIES = 20_000_000
_BLOCK = 16_384


def blocks(count: int, size: int = _BLOCK) -> Iterator[slice]:
    """Split rows into blocks, so that temporary arrays stay small."""
    return (slice(start, start + size) for start in range(0, count, size))


def storage(rows: int, width: int) -> np.ndarray:
    """Allocate a table of zeros, in single precision if it is very large."""
    return np.zeros((rows, width), np.float32 if width > 8 and rows * width > 40_000_000 else np.float64)


def times(table: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """Multiply a table by a small array in double precision, without converting all of it at once."""
    return np.concatenate([np.tensordot(table[block], factor, 1) for block in blocks(len(table))])


@dataclass(frozen=True, eq=False)
class Basis:
    indices: np.ndarray
    """(columns, P): linear combinations of the columns, which count as further columns."""
    atoms: np.ndarray
    """A row of (kind, column, knot, scale) for each function of one column. The first is the constant."""
    terms: np.ndarray
    """(terms, MAX_DEGREE): the atoms that each term multiplies. The first term is the constant."""

    @classmethod
    def constant(
        cls,
        x: np.ndarray,
        is_category: np.ndarray,
        targets: np.ndarray | None = None,
        apart: np.ndarray | None = None,
    ) -> Self:
        """Start from the constant alone, with atoms that suit the columns of `x`.

        Many columns often act through a few sums, so the targets' linear predictions become columns too.
        None of those mixes the columns in the mask `apart` with the others.
        """
        is_category = is_category[: x.shape[1]]
        indices = (
            np.zeros((x.shape[1], 0)) if targets is None else _linear_indices(x, is_category, targets, apart)
        )
        atoms: list[tuple[float, ...]] = [(CONSTANT, 0, 0, 1)]
        for j, column in enumerate(np.vstack([x.T, indices.T @ x.T])):
            levels, counts = np.unique(column, return_counts=True)
            if j < len(is_category) and is_category[j]:
                atoms += [(EQUALS, j, level, 1) for level in levels[np.argsort(-counts)[:_MAX_LEVELS]]]
            elif len(levels) > 1:
                knots = int(np.clip(150 // x.shape[1], 3 if j < x.shape[1] else 9, 31))
                quantiles = np.quantile(column, np.arange(1, knots + 1) / (knots + 1), method="nearest")
                inner = np.intersect1d(levels if len(levels) <= knots + 2 else quantiles, levels[1:-1])
                atoms += [
                    (LINEAR, j, column.mean(), column.std()),
                    *((HINGE, j, at, column.std()) for at in inner),
                ]
        return cls(indices, np.array(atoms, float), np.zeros((1, MAX_DEGREE), int))

    def with_splines(self, columns: np.ndarray, max_terms: int) -> Self:
        """Add a linear spline in each numeric column of a mask, if `max_terms` leaves each at least one knot."""
        kind, column = self.atoms[:, :2].T
        hinges = [np.flatnonzero((kind == HINGE) & (column == j)) for j in np.flatnonzero(columns)]
        hinges = [each for each in hinges if each.size]
        if not hinges or (knots := min(_SPLINE_KNOTS, max_terms // len(hinges) - 1)) < 1:
            return self
        # The linear terms come first, since a rare action's regression takes only the first few.
        atoms = [each[0] - 1 for each in hinges]
        for each in hinges:
            atoms += np.unique(each[np.arange(1, knots + 1) * len(each) // (knots + 1)]).tolist()
        terms = np.zeros((len(atoms), MAX_DEGREE), int)
        terms[:, -1] = atoms
        return replace(self, terms=np.vstack([self.terms, terms]))

    def reads_only(self, columns: np.ndarray) -> np.ndarray:
        """Return which terms read nothing but the columns in a mask."""
        allowed = np.append(columns, ~self.indices[~columns].any(0))[self.atoms[:, 1].astype(int)]
        return (allowed | (self.atoms[:, 0] == CONSTANT))[self.terms].all(1)

    def __len__(self) -> int:
        return len(self.terms)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Return the (N, terms) values at the rows of `x`."""
        used, factors = np.unique(self.terms, return_inverse=True)
        return _products(self.atom_values(x, used), factors.reshape(self.terms.shape)).T

    def grown(self, x: np.ndarray, targets: np.ndarray, groups: np.ndarray | None, max_new: int) -> Self:
        """Add the terms that most improve a regression of the (N, T) targets, if they beat chance.

        Each of the `groups` of rows has coefficients of its own. Of very many rows, only some are looked at.
        """
        some = slice(None, None, 1 + len(x) * len(self.atoms) // _MAX_ENTRIES)
        x, targets, groups = x[some], targets[some], None if groups is None else groups[some]
        members = (
            [np.arange(len(x))]
            if groups is None
            else [np.flatnonzero(groups == g) for g in np.unique(groups)]
        )
        atoms = [self.atom_values(x[rows], np.arange(len(self.atoms))) for rows in members]
        spans = [orthonormal(_products(values, self.terms)) for values in atoms]
        centred = (targets - targets.mean(0)) / np.maximum(
            targets.std(0), 1e-9 * np.abs(targets).max(0) + 1e-300
        )
        residuals = [residual(centred[rows].T, span) for rows, span in zip(members, spans, strict=True)]
        noise = np.sum([(each**2).sum(1) for each in residuals], 0) / len(x)
        if max_new < 1 or not (unexplained := noise > 1e-13).any():
            return self
        residuals = [each[unexplained] / np.sqrt(noise[unexplained, None]) for each in residuals]
        shortlist, tried = self._shortlist(atoms, spans, residuals)
        candidates = [_products(values, shortlist) for values in atoms]
        threshold = chdtri(len(members), 0.2 / (tried * unexplained.sum()))
        picks = _forward_selection(candidates, spans, residuals, threshold, max_new)
        return replace(self, terms=np.vstack([self.terms, shortlist[picks]]))

    def describe(self) -> Arrays:
        used, factors = np.unique(self.terms, return_inverse=True)
        return {
            "indices": self.indices,
            "atoms": self.atoms[used],
            "terms": factors.reshape(self.terms.shape),
        }

    def atom_values(self, x: np.ndarray, atoms: np.ndarray) -> np.ndarray:
        """Return these atoms' values, as (atoms, N)."""
        columns, values = np.vstack([x.T, self.indices.T @ x.T]), np.ones((len(atoms), len(x)))
        for row, (kind, column, knot, scale) in zip(values, self.atoms[atoms], strict=True):
            if kind != CONSTANT:
                offset = (columns[int(column)] - knot) / scale
                row[:] = offset if kind == LINEAR else np.maximum(offset, 0) if kind == HINGE else offset == 0
        return values

    def _shortlist(
        self, atoms: Sequence[np.ndarray], spans: Sequence[np.ndarray], residuals: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, int]:
        """Screen every atom, alone and times every term. Return the best, and how many there were."""
        single = np.zeros((len(self.atoms), MAX_DEGREE), int)
        single[:, -1] = np.arange(len(self.atoms))
        linear = single[self.atoms[:, 0] == LINEAR]
        parents = np.unique(np.vstack([self.terms[self.terms[:, 0] == 0], linear]), axis=0)
        alone, paired = np.zeros(len(single)), np.zeros((len(parents), len(single)))
        # One random mixture of the targets screens for all of them at once.
        mixture = np.random.default_rng(len(self)).choice([-1.0, 1.0], len(residuals[0]))
        for values, span, errors in zip(atoms, spans, residuals, strict=True):
            size = (values**2).sum(1)
            novelty = size - ((values @ span.T) ** 2).sum(1)
            alone += ((values @ errors.T) ** 2).max(1) / np.maximum(novelty, 1e-6 * size + 1e-9)
            left = _products(values, parents).astype(np.float32)
            right = (values - values.mean(1, keepdims=True)).astype(np.float32)
            weighted = left * (mixture @ errors).astype(np.float32)
            paired += (weighted @ right.T) ** 2 / (left**2 @ right.T**2 + 1e-3)
        # Hinges resemble their column, and would crowd it out of the list.
        plain = self.atoms[:, 0] != HINGE
        best = [np.argsort(-scores, None)[: _SHORTLIST // 2] for scores in (paired, paired * plain)]
        parent, atom = np.unravel_index(np.concatenate(best), paired.shape)
        products = np.sort(np.column_stack([parents[parent, 1:], atom]), 1)
        singles = [single[np.argsort(-scores)[:_SHORTLIST]] for scores in (alone, alone * plain)]
        return np.unique(np.vstack([*singles, products]), axis=0), paired.size


def _linear_indices(
    x: np.ndarray, is_category: np.ndarray, targets: np.ndarray, apart: np.ndarray | None
) -> np.ndarray:
    """Regress each target on the columns. Keep the best few predictions that resemble no column or each other."""
    usable = ~is_category & (np.ptp(x, axis=0) > 0)
    z, targets = (each[:, np.ptp(each, axis=0) > 0] for each in (x[:, usable], targets.astype(float)))
    z, targets = ((each - each.mean(0)) / each.std(0) for each in (z, targets))
    correlations = z.T @ z / len(z)
    precision = np.linalg.pinv(correlations, 1e-10, hermitian=True)
    coefficients = precision @ (z.T @ targets) / len(z)
    unexplained = (1 - np.sum(coefficients * (correlations @ coefficients), 0)).clip(1e-12)
    coefficients *= coefficients**2 > 4 * np.outer(precision.diagonal(), unexplained) / len(z)
    known = np.eye(z.shape[1])
    sides = [True] if apart is None else [apart[usable], ~apart[usable]]
    for slope in (whole * side for whole in coefficients.T[np.argsort(unexplained)] for side in sides):
        if slope.any() and len(known) < z.shape[1] + _MAX_INDICES:
            slope = slope / np.sqrt(slope @ correlations @ slope)
            known = known if np.abs(known @ correlations @ slope).max() > 0.97 else np.vstack([known, slope])
    indices = np.zeros((x.shape[1], len(known) - z.shape[1]))
    indices[usable] = known[z.shape[1] :].T / x[:, usable].std(0)[:, None]
    return indices


def _products(atoms: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Multiply (atoms, N) values into (terms, N). A term's factors are sorted, so constants come first."""
    values = atoms[terms[:, -1]]
    for row, factors in zip(values, terms[:, :-1], strict=True):
        for factor in factors[factors > 0]:
            row *= atoms[factor]
    return values


def orthonormal(rows: np.ndarray) -> np.ndarray:
    rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)
    eigenvalues, vectors = np.linalg.eigh(rows @ rows.T)
    kept = eigenvalues > 1e-10
    return (vectors[:, kept] / np.sqrt(eigenvalues[kept])).T @ rows


def residual(rows: np.ndarray, span: np.ndarray) -> np.ndarray:
    return rows - rows @ span.T @ span


def _forward_selection(
    candidates: Sequence[np.ndarray],
    spans: Sequence[np.ndarray],
    residuals: Sequence[np.ndarray],
    threshold: float,
    max_new: int,
) -> list[int]:
    """Pick the candidate with the largest χ² for any target, regress it out of the rest, and repeat."""
    raw = np.array([each @ each.T for each in candidates])
    overlaps = [each @ span.T for each, span in zip(candidates, spans, strict=True)]
    gram = raw - np.array([each @ each.T for each in overlaps])
    cross = np.array([each @ errors.T for each, errors in zip(candidates, residuals, strict=True)])
    floor = 1e-6 * np.einsum("gii->gi", raw) + 1e-12
    picks: list[int] = []
    while len(picks) < max_new:
        novelty = np.einsum("gii->gi", gram)
        inverse = (novelty > floor) / np.maximum(novelty, floor)
        gains = np.einsum("git,gi->it", cross**2, inverse).max(1)
        if gains[pick := int(gains.argmax())] < threshold:
            break
        picks.append(pick)
        loadings = gram[:, :, pick, None] * inverse[:, pick, None, None]
        cross = cross - loadings * cross[:, None, pick]
        gram = gram - loadings * gram[:, None, pick]
    return picks
