"""Evaluating the hundreds of sizes in a plan, in some tens of microseconds."""

import operator
from collections.abc import Callable, Sequence

import numpy as np

from singa_lite.backend import NumpyArray
from singa_lite.backend.sizes import Atom, Dim, Product, Size, current
from singa_lite.dtypes import int64


class Evaluator:
    """Gives the values of `sizes`, which are sums of products of atoms.

    Each distinct atom and product is one register of a short program that Python runs. NumPy then
    does all the sums at once.
    """

    def __init__(self, sizes: Sequence[Size]) -> None:
        self._registers: dict[object, int] = {}
        self._initial: list[int] = []
        self._program: list[tuple[int, Callable[[int, int], int], int, int]] = []
        self._inputs: dict[Atom, int] = {}
        terms = [term for size in sizes for term in size.terms.items()]
        self._products = np.array([self._product(atoms) for atoms, _ in terms], np.intp)
        self._scales = np.array([scale for _, scale in terms], int64)
        self._starts = np.cumsum([0, *[len(size.terms) for size in sizes]])[:-1]
        self.symbols = [_symbol_of(atom) for atom in self._inputs]

    def __call__(self, symbol_values: Sequence[int]) -> NumpyArray:
        registers = self._initial.copy()
        for register, value in zip(self._inputs.values(), symbol_values):
            registers[register] = value
        for result, function, a, b in self._program:
            registers[result] = function(registers[a], registers[b])
        terms = np.array(registers, int64)[self._products] * self._scales
        return np.add.reduceat(terms, self._starts)

    def _new(self, key: object, initial: int = 0) -> int:
        self._registers[key] = len(self._initial)
        self._initial.append(initial)
        return self._registers[key]

    def _apply(self, function: Callable[[int, int], int], a: int, b: int) -> int:
        if (key := (function, a, b)) not in self._registers:
            self._program.append((self._new(key), function, a, b))
        return self._registers[key]

    def _constant(self, n: int) -> int:
        return self._registers[n] if n in self._registers else self._new(n, n)

    def _atom(self, atom: Atom) -> int:
        if atom not in self._registers:
            if atom.function is None:
                self._inputs[atom] = self._new(atom)
            else:
                self._registers[atom] = self._apply(atom.function, *map(self._sum, atom.operands))
        return self._registers[atom]

    def _product(self, atoms: Product) -> int:
        if len(atoms) < 2:
            return self._atom(atoms[0]) if atoms else self._constant(1)
        return self._apply(operator.mul, self._product(atoms[:-1]), self._atom(atoms[-1]))

    def _sum(self, n: Dim) -> int:
        if not isinstance(n, Size):
            return self._constant(n)
        total = None
        for atoms, scale in n.terms.items():
            term = self._product(atoms) if atoms else self._constant(scale)
            if atoms and scale != 1:
                term = self._apply(operator.mul, term, self._constant(scale))
            total = term if total is None else self._apply(operator.add, total, term)
        assert total is not None
        return total


def _symbol_of(atom: Atom) -> Size:
    return next(size for size in current() if size.terms == {(atom,): 1})
