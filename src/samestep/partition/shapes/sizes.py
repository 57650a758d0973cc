"""Sizes of axes that are not known until the graph runs, such as `batch * length`."""

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from samestep.graph.nodes import Value


@dataclass(frozen=True, order=True)
class Symbol:
    """The size of one axis of `value`. Without a value, the caller supplies it."""

    number: int = field(default_factory=itertools.count().__next__)
    value: Value | None = field(default=None, compare=False, repr=False)
    axis: int = field(default=0, compare=False, repr=False)


Product = tuple[Symbol, ...]


@dataclass(frozen=True)
class Polynomial:
    """A sum of products of symbols. Arithmetic gives a plain int where no symbol is left."""

    terms: tuple[tuple[Product, int], ...]  # The highest power first.

    @staticmethod
    def of(symbol: Symbol) -> "Polynomial":
        return Polynomial((((symbol,), 1),))

    def __add__(self, other: "Size") -> "Size":
        return other if isinstance(other, Unknown) else _collect([*self.terms, *_terms(other)])

    def __mul__(self, other: "Size") -> "Size":
        if isinstance(other, Unknown):
            return other
        pairs = itertools.product(self.terms, _terms(other))
        return _collect([(tuple(sorted(a + b)), m * n) for (a, m), (b, n) in pairs])

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size") -> "Size":
        return self + -other

    def __rsub__(self, other: "Size") -> "Size":
        return -self + other

    __radd__, __rmul__ = __add__, __mul__


class Unknown:
    """A number about which nothing is known. It is not even equal to itself."""

    def _absorb(self, *_: object) -> "Unknown":
        return self

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _absorb

    def __repr__(self) -> str:
        return "?"


UNKNOWN = Unknown()
Size = int | Polynomial | Unknown


def same(a: Size, b: Size) -> bool:
    return a is not UNKNOWN and bool(a == b)


def symbols(size: Size) -> set[Symbol]:
    if not isinstance(size, Polynomial):
        return set()
    return {symbol for factors, _ in size.terms for symbol in factors}


def divide(size: Size, divisor: Size) -> Size:
    """The quotient if the division is exact whatever the symbols' values are, else UNKNOWN."""
    if size is UNKNOWN or divisor is UNKNOWN or divisor == 0:
        return UNKNOWN
    highest, factor = _terms(divisor)[0]
    quotient: Size = 0
    while size != 0:
        factors, coefficient = _terms(size)[0]
        if coefficient % factor or Counter(highest) - Counter(factors):
            return UNKNOWN
        rest = tuple(sorted((Counter(factors) - Counter(highest)).elements()))
        term = _collect([(rest, coefficient // factor)])
        size, quotient = size - term * divisor, quotient + term
    return quotient


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, 1)


def is_multiple(size: Size, divisor: Size) -> bool:
    return divide(size, divisor) is not UNKNOWN


def _terms(size: Size) -> tuple[tuple[Product, int], ...]:
    assert not isinstance(size, Unknown)
    return size.terms if isinstance(size, Polynomial) else (((), int(size)),)


def _collect(terms: list[tuple[Product, int]]) -> Size:
    totals: Counter[Product] = Counter()
    for factors, coefficient in terms:
        totals[factors] += coefficient
    kept = sorted(((p, c) for p, c in totals.items() if c), key=lambda t: (-len(t[0]), t[0]))
    return Polynomial(tuple(kept)) if kept and kept[0][0] else totals[()]
