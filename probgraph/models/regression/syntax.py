"""Formulas as trees, and the terms that they expand to (Wilkinson and Rogers, 1973).

`formulae` parses the text. Its design matrices are not used: they run the caller's functions, and
lose which of a group's effects are correlated. Nothing in a formula is ever run as code.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from probgraph.imports import importing

# What the scanner of formulae lacks or misreads: quotes, exponents, and R's operators.
_OWN_TOKENS = re.compile(r"""("[^"]*"|'[^']*'|`[^`]*`|(?<![\w.])\d*\.?\d+[eE][-+]?\d+|\|\||\^)""")
MAX_TERMS = 2000


@dataclass(frozen=True)
class Expr:
    """A part of a formula.

    Attributes:
        op: "column", "literal", "call", "=" for a named argument, "()", "[]" or an operator.
            A sum is one "+" of all its parts, of which those taken away are negated by "-".
        args: Its operands.
        value: The literal, or the name of the column, function or argument.
    """

    op: str
    args: tuple[Expr, ...] = ()
    value: Any = None

    def __str__(self) -> str:
        parts = [*map(str, self.args)]
        forms = {"column": "{0}", "literal": "{0!r}", "call": "{0}({1})", "=": "{0}={1}"}
        forms |= {"()": "({1})", "[]": "{1}[{0!r}]"}
        if self.op in forms:
            return forms[self.op].format(self.value, ", ".join(parts))
        text = self.op + parts[0] if len(parts) == 1 else f" {self.op} ".join(parts)
        return text.replace(" + -", " - ")

    def calls(self, *names: str) -> bool:
        return self.op == "call" and self.value in names

    def columns(self) -> list[str]:
        inner = [name for x in self.args for name in x.columns()]
        return [self.value] if self.op == "column" else list(dict.fromkeys(inner))

    def arguments(self, least: int, most: float, *options: str) -> tuple[list[Expr], dict]:
        """A call's positional arguments, and its named ones, which must be among `options`."""
        plain = [x for x in self.args if x.op != "="]
        named = {x.value: x.args[0] for x in self.args if x.op == "="}
        if not least <= len(plain) <= most or named.keys() - set(options):
            count = least if least == most else f"{least} to {most}"
            allowed = f"the options {', '.join(options)}" if options else "no options"
            raise ValueError(f"In {self}, {self.value} takes {count} argument(s) and {allowed}.")
        return plain, named

    def literal(self) -> Any:
        if self.op == "-":
            return -self.args[0].literal()
        if self.op != "literal":
            raise ValueError(f"Expected a number or a label in quotes, not {self}.")
        return self.value

    def count(self, least: int, most: int) -> int:
        if not isinstance(n := self.literal(), int) or not least <= n <= most:
            raise ValueError(f"Expected a whole number from {least} to {most}, not {self}.")
        return n


Term = tuple[Expr, ...]  # a product of variables; that of none is the intercept


def parse(formula: str) -> tuple[Expr | None, Expr]:
    """The left side of a formula, if it has one, and its right side."""
    if not isinstance(formula, str):
        raise TypeError(f'A formula is text, such as "y ~ x", not a {type(formula).__name__}.')
    with importing:
        from formulae.parser import ParseError, Parser
        from formulae.scanner import ScanError
    try:
        parser = Parser(_tokens(formula.strip().removeprefix("~")))
        tree = _as_expr(parser.parse())
        if not parser.at_end():
            raise ParseError(f"Unexpected {parser.peek().lexeme!r}")
    except (ScanError, ParseError) as error:
        raise ValueError(
            f"The formula {formula!r} cannot be read. {str(error).rstrip('.')}. Put a group's term "
            "in brackets, as in (1 | g), and a column with an odd name in `back quotes`."
        ) from None
    return (tree.args[0], tree.args[1]) if tree.op == "~" else (None, tree)


def terms_of(expr: Expr, has_intercept: bool = True) -> list[Term]:
    """The terms of a right side, with the intercept unless `0` or `- 1` takes it out."""
    terms: list[Term] = [()] * has_intercept
    for part in expr.args if expr.op == "+" else [expr]:
        is_added, part = (False, part.args[0]) if part.op == "-" else (True, part)
        if has_intercept and part.op == "literal" and part.value in (0, 1):
            is_added, found = is_added == part.value, [Term()]
        else:
            found = expand(part)
        terms = terms + found if is_added else [x for x in terms if set(x) not in map(set, found)]
    return distinct(terms)


def expand(expr: Expr) -> list[Term]:
    """The terms of a part of a formula, such as a, b and a:b for a * b."""
    if expr.op in ("column", "call", "|", "||"):
        return [(expr,)]
    if expr.op == "()":
        return expand(expr.args[0])
    if expr.op == "+":
        return terms_of(expr, has_intercept=False)
    if expr.op not in (":", "*", "/", "**"):
        raise ValueError(f"{expr} is not a term. Arithmetic goes in I(), as in I(2 * x).")
    left = expand(expr.args[0])
    if expr.op == "**":
        if len(left) == 1:
            raise ValueError(f"In a formula {expr} crosses terms. For a power, write I({expr}).")
        terms = left
        for _ in range(expr.args[1].count(1, 9) - 1):
            terms = distinct([*terms, *_products(terms, left)])
        return terms
    right = expand(expr.args[1])
    if expr.op == "/":
        return distinct([*left, *_products([sum(left, ())], right)])
    main = [] if expr.op == ":" else [*left, *right]
    return distinct([*main, *_products(left, right)])


def distinct(terms: Iterable[Term]) -> list[Term]:
    """The terms without repeats, counting b:a as a:b."""
    found: dict[frozenset[Expr], Term] = {}
    for term in terms:
        found.setdefault(frozenset(term), tuple(dict.fromkeys(term)))
        if len(found) > MAX_TERMS:
            raise ValueError(f"The formula has over {MAX_TERMS:,} terms.")
    return list(found.values())


def _products(left: list[Term], right: list[Term]) -> list[Term]:
    return distinct(x + y for x in left for y in right)


def _tokens(text: str) -> list[Any]:
    with importing:
        from formulae.scanner import ScanError, Scanner
        from formulae.token import Token
    kinds = {"`": "BQNAME", "|": "PIPE", "^": "STAR_STAR", '"': "STRING", "'": "STRING"}
    tokens = []
    for place, piece in enumerate(_OWN_TOKENS.split(text)):
        if place % 2:
            kind = kinds.get(piece[0], "NUMBER")
            tokens.append(Token(kind, piece, float(piece) if kind == "NUMBER" else piece[1:-1]))
        elif "`" in piece:  # the scanner would look for its end for ever
            raise ScanError("A back quote is not closed")
        elif piece:
            tokens += Scanner(piece).scan(add_intercept=False)[:-1]
    return [*tokens, Token("EOF", "")]


def _as_expr(node: Any) -> Expr:
    match type(node).__name__:
        case "Variable":
            column = Expr("column", value=node.name.lexeme)
            return Expr("[]", (column,), node.level.value) if node.level else column
        case "QuotedName":
            return Expr("column", value=node.expression.lexeme[1:-1])
        case "Literal":
            return Expr("literal", value=node.value)
        case "Grouping":
            return Expr("()", (_as_expr(node.expression),))
        case "Assign":
            return Expr("=", (_as_expr(node.value),), node.name.name.lexeme)
        case "Call":
            name = str(_as_expr(node.callee)).removeprefix("np.").replace("as.factor", "factor")
            return Expr("call", tuple(map(_as_expr, node.args)), name)
        case "Unary":
            return Expr(node.operator.lexeme, (_as_expr(node.right),))
    parts = []
    while hasattr(node, "left") and node.operator.lexeme in ("+", "-"):  # it may be very long
        part, sign, node = _as_expr(node.right), node.operator.lexeme, node.left
        parts.append(Expr("-", (part,)) if sign == "-" else part)
    if parts:
        return Expr("+", (_as_expr(node), *reversed(parts)))
    op, left, right = (
        node.operator.lexeme.replace("^", "**"),
        *map(_as_expr, (node.left, node.right)),
    )
    if op == "**" and left.op == "-":  # the parser reads -x**2 as (-x)**2
        return Expr("-", (Expr(op, (left.args[0], right)),))
    if op == "**" and left.op == "**":  # and a**b**c as (a**b)**c
        return Expr(op, (left.args[0], Expr(op, (left.args[1], right))))
    return Expr(op, (left, right))
