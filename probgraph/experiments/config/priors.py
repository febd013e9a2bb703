"""Priors written as text in a config, such as `LogNormal(log(3), 0.75)`."""

from __future__ import annotations

import ast
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

from probgraph import distributions as dist
from probgraph.experiments.config.errors import suggestion

_FUNCTIONS = {"exp": math.exp, "log": math.log, "sqrt": math.sqrt}
_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
}


def parse_parameter(text: str) -> dist.Distribution | float:
    """The number that fixes a parameter, such as `1 / 3`, or else its prior."""
    try:
        return _number(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError):
        return parse_prior(text)


def parse_prior(text: str) -> dist.Distribution:
    """The distribution that `text` spells. The text is read, never run as Python."""
    try:
        call = ast.parse(text.strip(), mode="eval").body
    except SyntaxError:
        call = None
    match call:
        case ast.Call(ast.Name(name), args, keywords):
            named = {str(keyword.arg): _number(keyword.value) for keyword in keywords}
            return _family(name)(*map(_number, args), **named)
    raise ValueError(f"{text!r} is not a distribution, such as LogNormal(log(3), 0.5).")


def _family(name: str) -> Any:
    families = {
        key: member
        for key, member in inspect.getmembers(dist, inspect.isclass)
        if issubclass(member, dist.Distribution) and member is not dist.Distribution
    }
    if name not in families:
        raise ValueError(f"There is no distribution {name!r}.{suggestion(name, families)}")
    return families[name]


def _number(tree: ast.expr) -> float:
    try:
        match tree:
            case ast.Constant(int() | float() as value):
                return float(value)
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](_number(operand))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](_number(left), _number(right))
            case ast.Call(ast.Name(name), [argument], []) if name in _FUNCTIONS:
                return _FUNCTIONS[name](_number(argument))
    except (ArithmeticError, ValueError):
        pass
    raise ValueError(
        f"{ast.unparse(tree)} is not a number. A prior takes numbers, + - * / and "
        f"{', '.join(_FUNCTIONS)}."
    )
