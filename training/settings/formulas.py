"""Settings that follow from others, such as `{$formula: 3 * model.settings.hidden_size}`.

A formula is a mapping and not a kind of string, so that no prompt, path or shell line can be mistaken for one.
"""

import ast
import copy
import operator
import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

from training.errors import UserError
from training.settings.document import Document
from training.settings.merging import FORMULA, Key, is_formula

MAX_LENGTH = 300
_MAX_BITS = 2000  # of a numerator or denominator, so that a tower of powers is refused before it is computed
_SETTING = re.compile(r"(?<![\w.])[A-Za-z_][\w.]*+(?!\s*\()")
_SYNTAX = "a formula holds settings, numbers, + - * / // % **, brackets, and round, min and max"
_ABSENT = object()


def _power(base: Fraction, exponent: Fraction) -> Fraction:
    if abs(exponent) * max(base.numerator.bit_length(), base.denominator.bit_length()) > _MAX_BITS:
        raise OverflowError
    # A root is rounded, since its last digit may depend on the machine, and the settings must not.
    return base**exponent.numerator if exponent.denominator == 1 else Fraction(f"{float(base) ** float(exponent):.12g}")


_FUNCTIONS: dict[str, Callable[..., Any]] = {"round": round, "min": min, "max": max}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
}


def with_formulas_worked_out(document: Document) -> Document:
    result = Document(copy.deepcopy(document.values), document.places)
    _Solver(result).solve_within(result.values, ())
    return result


class _Solver:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._open: list[Key] = []

    def solve_within(self, values: Any, section: Key) -> None:
        for name, value in _items(values):
            if is_formula(value):
                values[name] = self._solve(value, (*section, str(name)))
            else:
                self.solve_within(value, (*section, str(name)))

    def _solve(self, formula: dict[str, Any], key: Key) -> Any:
        if key in self._open:
            circle = [".".join(each) for each in (*self._open[self._open.index(key) :], key)]
            raise self._mistake(f"the formulas go in a circle: {' -> '.join(circle)}")
        self._open.append(key)
        text = str(formula[FORMULA]).strip()
        if len(formula) > 1:
            raise self._mistake(f"nothing may stand beside {FORMULA}; put a formula that has commas in quotes")
        if len(text) > MAX_LENGTH or len(self._open) > 20:
            raise self._mistake(f"a formula has at most {MAX_LENGTH} characters, and builds on at most 20 others")
        value = copy.deepcopy(self._setting(text)) if _SETTING.fullmatch(text) else self._calculate(text)
        self._open.pop()
        return value

    def _setting(self, dotted: str) -> Any:
        key, values = tuple(dotted.split(".")), self._document.values
        for depth, part in enumerate(key, 1):
            name: Any = next((name for name, _ in _items(values) if str(name) == part), _ABSENT)
            if name is _ABSENT:
                raise self._mistake(f"{dotted} is not written in the settings; give its whole dotted key, and a value")
            if is_formula(values[name]):
                values[name] = self._solve(values[name], key[:depth])
            values = values[name]
        self.solve_within(values, key)
        return values

    def _calculate(self, text: str) -> int | float:
        """In exact fractions, so that `0.1 * 30` is the 3 that one would have written."""
        try:
            # Quoted, a setting may be called `from.step`, which Python would not take as a name.
            result = self._number(ast.parse(_SETTING.sub(r'"\g<0>"', text), mode="eval").body)
            return result.numerator if result.denominator == 1 else float(result)
        except ZeroDivisionError:
            raise self._mistake(f"{text} divides by zero") from None
        except OverflowError:
            raise self._mistake(f"{text} is too large") from None
        except (SyntaxError, TypeError, ValueError):
            raise self._mistake(f"cannot work out {text!r}: {_SYNTAX}") from None

    def _number(self, node: ast.expr) -> Fraction:
        match node:
            case ast.Constant(str(dotted)):
                if type(value := self._setting(dotted)) not in (int, float):
                    raise self._mistake(f"{dotted} is {value!r:.60}, not a number")
                return Fraction(repr(value))
            case ast.Constant(number):
                return Fraction(repr(number))
            case ast.UnaryOp(ast.USub(), operand):
                return -self._number(operand)
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                return Fraction(_OPERATORS[type(sign)](self._number(left), self._number(right)))
            case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
                return Fraction(_FUNCTIONS[name](*map(self._number, arguments)))
        raise SyntaxError

    def _mistake(self, problem: str) -> UserError:
        key = self._open[-1]
        return UserError(f"{self._document.place(key)}: {'.'.join(key)}: {problem}")


def _items(values: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(values, dict | list):
        yield from list(values.items() if isinstance(values, dict) else enumerate(values))
