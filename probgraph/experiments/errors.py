"""Turning a failure into one message that names the key at fault."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException


class ConfigError(ValueError):
    """A config value that cannot be used."""

    def __init__(self, key: str, problem: object) -> None:
        super().__init__(key, problem)

    def __str__(self) -> str:
        return "Bad value for '{}': {}".format(*self.args)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to `word`, judging by full and by last names."""

    def likeness(choice: str) -> float:
        pairs = (word, choice), (word.rpartition(".")[2], choice.rpartition(".")[2])
        return sum(difflib.SequenceMatcher(None, a.lower(), b.lower()).ratio() for a, b in pairs)

    nearest = max(choices, key=likeness, default=None)
    return f" The nearest is '{nearest}'." if nearest else ""


def explain(error: BaseException) -> str:
    """What the user should be told of `error`."""
    cause = error.__cause__ if isinstance(error, HydraException) else error
    if isinstance(cause, OmegaConfBaseException) and cause.full_key:
        return _explain_key(cause)
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, choice = error.missing_cfg_file.rpartition("/")
        return f"There is no {group} '{choice}'. Set '{group}' to {' or '.join(error.options)}."
    if isinstance(error, OverrideParseException):
        return f"Cannot read the override '{error.override}': {error.message.splitlines()[0]}"
    if isinstance(error, HydraException | ValueError | TypeError | OSError | FloatingPointError):
        return str(error).strip()
    return f"{type(error).__name__}: {error}\nSet HYDRA_FULL_ERROR=1 to see the traceback."


def unknown_key(key: str, keys: Iterable[str]) -> str:
    return f"There is no key '{key}'.{suggestion(key, keys)}"


def _explain_key(error: OmegaConfBaseException) -> str:
    key = str(error.full_key)
    if isinstance(error, ConfigAttributeError | ConfigKeyError) and error.parent_node is not None:
        return unknown_key(key, _keys(OmegaConf.to_container(error.parent_node._get_root())))
    return str(ConfigError(key, str(error).splitlines()[0]))


def _keys(config: object, prefix: str = "") -> Iterator[str]:
    for name, value in config.items() if isinstance(config, dict) else ():
        yield f"{prefix}{name}"
        yield from _keys(value, f"{prefix}{name}.")
