"""The form of a matrix that is a product of small factors."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from compressproj.structures import compact

_ANY_SIZE = ("optimal", 2**62)  # Under its own limit NumPy may take a far slower order.


class Factored(compact.Compact):
    """An einsum, such as `Factored("ar,ru->a,u", u, v)` for `u v`.

    The result names the digits of a row's number, one or two, and then those of a column's.
    """

    def __init__(self, equation: str, *factors: np.ndarray) -> None:
        terms, result = equation.split("->")
        self._equation, self._terms, self._factors = equation, terms.split(","), factors
        self._down, self._across = result.split(",")
        self._sizes = {
            letter: size
            for term, factor in zip(self._terms, factors, strict=True)
            for letter, size in zip(term, factor.shape, strict=True)
        }
        self.shape = math.prod(self._of(self._down)), math.prod(self._of(self._across))
        self.stored = sum(factor.size for factor in factors)

    def rows(self, band: slice) -> np.ndarray:
        if len(self._down) == 1:
            return self._part(band)
        run = self._sizes[self._down[1]]
        first, skipped = divmod(band.start, run)
        count, last = band.stop - band.start, (band.stop - 1) // run
        if run <= count:  # Computing whole runs wastes little.
            return self._part(slice(first, last + 1), slice(None))[skipped:][:count]
        parts = [self._part(slice(first, first + 1), slice(skipped, skipped + count))]
        if last > first:
            parts.append(self._part(slice(last, last + 1), slice(band.stop - last * run)))
        return np.concatenate(parts)

    def squared_norm(self) -> float:
        inner = self.inner(self)
        return super().squared_norm() if inner is None else inner

    def entries(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        digits = self._digits(self._down, rows) | self._digits(self._across, columns)
        outer = [[letter for letter in term if letter in digits] for term in self._terms]
        summed = ["".join(c for c in term if c not in digits) for term in self._terms]
        equation = ",".join(f"E{letters}" for letters in summed) + "->E"
        ordered = [
            np.moveaxis(factor, [term.index(letter) for letter in own], range(len(own)))
            for factor, term, own in zip(self._factors, self._terms, outer, strict=True)
        ]
        found = np.empty(len(rows))
        for run in compact.runs(len(rows), max(math.prod(self._of(each)) for each in summed)):
            places = [tuple(digits[letter][run] for letter in own) for own in outer]
            found[run] = np.einsum(equation, *map(operator.getitem, ordered, places), optimize=True)
        return found

    def nonzeros(self, down: np.ndarray, across: np.ndarray) -> np.ndarray:
        """A weight is zero if all of its terms are.

        Rows whose factors have their zeros in the same places are alike, and so are columns. Only
        one of each kind is computed, and there are few kinds unless the factors are sparse.
        """
        from scipy import sparse

        flags, kinds = [factor != 0 for factor in self._factors], {}
        for letter in self._down + self._across:
            axes = {n: term.index(letter) for n, term in enumerate(self._terms) if letter in term}
            samples, kinds[letter] = _distinct([np.moveaxis(flags[n], axes[n], 0) for n in axes])
            flags = [f.take(samples, axes[n]) if n in axes else f for n, f in enumerate(flags)]
        small = Factored(self._equation, *(f.astype(np.float64) for f in flags))

        def tally(letters: str, cells: np.ndarray) -> sparse.csr_array:
            """How many lines of each kind lie in each cell."""
            kind = np.ravel_multi_index(np.ix_(*(kinds[c] for c in letters)), small._of(letters))
            return sparse.csr_array((np.ones(len(cells), np.int64), (kind.ravel(), cells)))

        rows, columns = tally(self._down, down), tally(self._across, across)
        cells = np.zeros([rows.shape[1], columns.shape[1]], np.int64)
        for band in small.bands():
            cells += (rows[band].T @ sparse.csr_array(small.rows(band) != 0) @ columns).toarray()
        return cells

    def inner(self, other: compact.Compact) -> float | None:
        """One einsum over the factors of both, if it has an order whose steps all stay small."""
        if not isinstance(other, Factored):
            return None
        cuts = [
            sorted({*self._cuts(own), *other._cuts(others)})
            for own, others in [(self._down, other._down), (self._across, other._across)]
        ]
        if any(high % low for side in cuts for low, high in itertools.pairwise(side)):
            return None  # No digits serve for both.
        axes: dict[object, int] = {}
        operands = [*self._recut(cuts, "own", axes), *other._recut(cuts, "other", axes), []]
        room = max(4 * (self.stored + other.stored), compact.BAND)
        order, _ = np.einsum_path(*operands, optimize=("optimal", room))
        if any(len(step) > 2 for step in order[1:]):
            return None
        return float(np.einsum(*operands, optimize=order))

    def _of(self, letters: str) -> list[int]:
        return [self._sizes[letter] for letter in letters]

    def _digits(self, letters: str, numbers: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(letters, np.unravel_index(numbers, self._of(letters)), strict=True))

    def _part(self, *digits: slice) -> np.ndarray:
        """The rows whose digits lie in these ranges."""
        ranges = dict(zip(self._down, digits, strict=True))
        factors = [
            factor[tuple(ranges.get(letter, slice(None)) for letter in term)]
            for factor, term in zip(self._factors, self._terms, strict=True)
        ]
        equation = f"{','.join(self._terms)}->{self._down}{self._across}"
        return np.einsum(equation, *factors, optimize=_ANY_SIZE).reshape(-1, self.shape[1])

    def _cuts(self, letters: str) -> list[int]:
        """The parts that a side has before its first digit, and after each."""
        return list(itertools.accumulate(self._of(letters), operator.mul, initial=1))

    def _recut(
        self, cuts: Sequence[Sequence[int]], owner: str, axes: dict[object, int]
    ) -> Iterator[np.ndarray | list[int]]:
        """Each factor, and its axes as einsum's numbers, with the sides in the finer `cuts`."""
        parts: dict[str, dict[object, int]] = {c: {(owner, c): n} for c, n in self._sizes.items()}
        for side, letters in enumerate([self._down, self._across]):
            for letter, ends in zip(letters, itertools.pairwise(self._cuts(letters)), strict=True):
                within = itertools.pairwise(cut for cut in cuts[side] if ends[0] <= cut <= ends[1])
                parts[letter] = {(side, high): high // low for low, high in within}
        for factor, term in zip(self._factors, self._terms, strict=True):
            sizes = {axis: size for letter in term for axis, size in parts[letter].items()}
            yield factor.reshape(list(sizes.values()))
            yield [axes.setdefault(axis, len(axes)) for axis in sizes]


def _distinct(flags: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Along the first axis of all `flags`: one place of each kind, and the kind of each place."""
    packed = np.hstack([np.packbits(each.reshape(len(each), -1), 1) for each in flags])
    lines = np.ascontiguousarray(packed).view(f"V{packed.shape[1]}").ravel()
    return np.unique(lines, return_index=True, return_inverse=True)[1:]
