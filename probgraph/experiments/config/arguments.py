"""The command line, put into the form that Hydra reads."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

# Lists, mappings, quoted text and sweeps. A mistake in one of these is for Hydra to report.
_HYDRA_SYNTAX = re.compile(r"""[\[{'"]|(choice|range|glob|interval|sort|shuffle|tag)\(""")


class Arguments(NamedTuple):
    """The words `key=value`, and the rest. Hydra wants the first kind all together."""

    overrides: list[str]
    flags: list[str]

    @classmethod
    def parse(cls, words: Sequence[str]) -> Arguments:
        overrides = [x for x in words if x.startswith("~") or ("=" in x and not x.startswith("-"))]
        flags = [x for x in words if x not in overrides]
        is_sweep = "--multirun" in flags or "-m" in flags
        return cls([_quote_if_needed(x, is_sweep) for x in overrides], flags)

    @property
    def words(self) -> list[str]:
        return [*self.overrides, *self.flags]

    def settings(self) -> dict[str, str]:
        """The last value that each key is given, as text."""
        parsed = OverridesParser.create().parse_overrides(self.overrides)
        return {x.key_or_group: str(x.value()) for x in parsed}


def literal_override(key: str, text: object) -> str:
    """The override that sets `key` to exactly this text."""
    return f"{key}={_quote(escape_interpolation(str(text)))}"


def escape_interpolation(text: str) -> str:
    """Text in which OmegaConf finds no `${key}` to replace."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _quote_if_needed(override: str, is_sweep: bool) -> str:
    """Quote a value that Hydra's grammar refuses: `Gamma(2, 1)`, `y ~ x` or `Fälle (neu).csv`."""
    key, _, value = override.partition("=")
    try:
        OverridesParser.create().parse_override(override)
    except HydraException:
        if value and not _HYDRA_SYNTAX.match(value):
            choices = _split(value) if is_sweep else [value]
            return f"{key}={','.join(map(_quote, choices if all(choices) else [value]))}"
    return override


def _split(value: str) -> list[str]:
    """The parts between the commas that are outside all brackets and back quotes."""
    parts, depth = [""], 0
    for piece in re.findall(r"`[^`]*`|.", value, re.S):
        depth += (piece in "([{") - (piece in ")]}")
        if piece == "," and not depth:
            parts.append("")
        else:
            parts[-1] += piece
    return [part.strip() for part in parts]


def _quote(text: str) -> str:
    return QuotedString(text, Quote.double).with_quotes()
