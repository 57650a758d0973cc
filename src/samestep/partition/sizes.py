"""Sizes of axes that are not known until the graph runs, such as `batch * length`."""

import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from samestep.graph.nodes import Function, Value


@dataclass(frozen=True, order=True)
class Symbol:
    """The size of one axis of `value`, in `function`. Without a value, the caller supplies it."""

    number: int = field(default_factory=itertools.count().__next__)
    value: Value | None = field(default=None, compare=False, repr=False)
    axis: int = field(default=0, compare=False, repr=False)
    function: Function | None = field(default=None, compare=False, repr=False)
    is_element: bool = field(default=False, compare=False)  # It is `value[axis]` instead.


Product = tuple[Symbol, ...]


@dataclass(frozen=True)
class Polynomial:
    """A sum of products of symbols. Arithmetic gives a plain int where no symbol is left."""

    terms: tuple[tuple[Product, int], ...]  # The highest power first.

    @staticmethod
    def of(symbol: Symbol) -> "Polynomial":
        return Polynomial((((symbol,), 1),))

    def __add__(self, other: Any) -> Any:
        return other if other is UNKNOWN else _collect([*self.terms, *_terms(other)])

    def __mul__(self, other: Any) -> Any:
        if other is UNKNOWN:
            return other
        pairs = itertools.product(self.terms, _terms(other))
        return _collect([(tuple(sorted(a + b)), m * n) for (a, m), (b, n) in pairs])

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__


class _Unknown:
    """A number about which nothing is known. It is not even equal to itself."""

    def _absorb(self, *_: Any) -> "_Unknown":
        return self

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _absorb

    def __repr__(self) -> str:
        return "?"


UNKNOWN = _Unknown()
Size = Any  # An int, a Polynomial or UNKNOWN.


def same(a: Size, b: Size) -> bool:
    return a is not UNKNOWN and bool(a == b)


def symbols(size: Size) -> set[Symbol]:
    if not isinstance(size, Polynomial):
        return set()
    return {symbol for product, _ in size.terms for symbol in product}


def divide(size: Size, divisor: Size) -> Size:
    """The quotient if the division is exact whatever the symbols' values are, else UNKNOWN."""
    if size is UNKNOWN or divisor is UNKNOWN or divisor == 0:
        return UNKNOWN
    (highest, factor), quotient = _terms(divisor)[0], 0
    while size != 0:
        product, coefficient = _terms(size)[0]
        if coefficient % factor or Counter(highest) - Counter(product):
            return UNKNOWN
        rest = tuple(sorted((Counter(product) - Counter(highest)).elements()))
        term = _collect([(rest, coefficient // factor)])
        size, quotient = size - term * divisor, quotient + term
    return quotient


def is_multiple(size: Size, divisor: Size) -> bool:
    return divide(size, divisor) is not UNKNOWN


def _terms(size: Size) -> tuple[tuple[Product, int], ...]:
    return size.terms if isinstance(size, Polynomial) else (((), int(size)),)


def _collect(terms: list[tuple[Product, int]]) -> Size:
    totals: Counter[Product] = Counter()
    for product, coefficient in terms:
        totals[product] += coefficient
    kept = sorted(((p, c) for p, c in totals.items() if c), key=lambda t: (-len(t[0]), t[0]))
    return Polynomial(tuple(kept)) if kept and kept[0][0] else totals[()]
