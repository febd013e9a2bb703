"""Turning a failure into one message that names the key at fault."""

from __future__ import annotations

import difflib
import functools
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from probgraph.core.runtime import heartbeat
from probgraph.core.runtime.processes import HostsError

FULL_ERROR = "HYDRA_FULL_ERROR"
# These come with a message that is meant for the user.
_PLAIN = (
    HydraException,
    ValueError,
    TypeError,
    OSError,
    FloatingPointError,
    MemoryError,
    HostsError,
)
_LAUNCHER_EXTRAS = {"joblib": "joblib", "submitit_local": "submitit", "submitit_slurm": "submitit"}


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


def unknown_key(key: str, keys: Iterable[str]) -> str:
    return f"There is no key '{key}'.{suggestion(key, keys)}"


def check_choice(key: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise ConfigError(key, f"must be {' or '.join(choices)}, not {value!r}.")


def check_at_least(key: str, value: int | None, least: int) -> None:
    if value is not None and value < least:
        raise ConfigError(key, f"must be at least {least}, not {value}.")


@contextmanager
def blame_key(key: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, OSError) as error:
        raise ConfigError(key, error) from error


@contextmanager
def blame_arguments(keys: Mapping[str, str]) -> Iterator[None]:
    """Name the config key in the library's own checks, whose messages start with the argument."""
    try:
        yield
    except (TypeError, ValueError) as error:
        argument, _, problem = str(error).partition(" ")
        if argument in keys:
            raise ConfigError(keys[argument], problem) from error
        raise


@contextmanager
def errors_as_messages(show_traceback: bool) -> Iterator[None]:
    """End the program with one message if the block fails."""
    if show_traceback:
        yield
        return
    os.environ[FULL_ERROR] = "1"  # so that Hydra raises, and does not print a traceback itself
    try:
        with exit_on_error():
            yield
    finally:
        os.environ.pop(FULL_ERROR, None)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """If the block fails, say why, and end this process and any that it has joined."""
    try:
        yield
    except KeyboardInterrupt as error:
        heartbeat.fail(error, lambda: print_error("interrupted"))
        sys.exit(heartbeat.INTERRUPTED)
    except Exception as error:
        heartbeat.fail(error, functools.partial(print_error, explain(error)))
        sys.exit(heartbeat.FAILED)


def print_error(message: str) -> None:
    print(f"probgraph: {message}", file=sys.stderr)


def explain(error: BaseException) -> str:
    """What the user should be told of `error`."""
    cause = (error.__cause__ or error.__context__) if isinstance(error, HydraException) else error
    if isinstance(cause, OmegaConfBaseException) and cause.full_key:
        file = re.match(r"In '[^']*': ", str(error))
        return (file[0] if file else "") + _explain_key(cause)
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        return _explain_choice(error.missing_cfg_file, error.options)
    if isinstance(error, OverrideParseException):
        return f"Cannot read the override '{error.override}': {error.message.splitlines()[0]}"
    if isinstance(error, _PLAIN) and str(error):
        return str(error).strip()
    return f"{type(error).__name__}: {error}\nSet {FULL_ERROR}=1 to see the traceback."


def flatten_config(config: Any, prefix: str = "") -> dict[str, Any]:
    """The leaves of plain containers by dotted key. A list is a leaf, unless it holds mappings."""
    if isinstance(config, list) and any(isinstance(x, dict) for x in config):
        config = dict(enumerate(config))
    if not isinstance(config, dict):
        return {prefix[:-1]: config}
    parts = [flatten_config(value, f"{prefix}{name}.") for name, value in config.items()]
    return {key: value for part in parts for key, value in part.items()}


def _explain_choice(path: str, options: Iterable[str] | None) -> str:
    group, _, choice = path.rpartition("/")
    if group == "hydra/launcher" and (extra := _LAUNCHER_EXTRAS.get(choice)):
        return f"This launcher needs a plugin. Install it with: pip install 'probgraph[{extra}]'"
    if not options:
        return f"There is no config '{path}'. Name the folder of your own with --config-dir."
    if choice.endswith(".py"):
        return f"For a model in a Python file, set model=custom model.path={path.split('/', 1)[1]}."
    return (
        f"There is no {group} '{choice}'.{suggestion(choice, options)} "
        f"The choices are {', '.join(options)}."
    )


def _explain_key(error: OmegaConfBaseException) -> str:
    key = str(error.full_key)
    if isinstance(error, ConfigAttributeError | ConfigKeyError) and error.parent_node is not None:
        leaves = flatten_config(OmegaConf.to_container(error.parent_node._get_root()))
        if key.startswith("model.") and "model.use_inference" in leaves:  # a forecaster's keys
            own = ", ".join(leaf for leaf in leaves if leaf.startswith("model."))
            return (
                f"There is no key '{key}': this model has {own}. For a key of the SEIR model, add "
                "model=seir, and for one of the renewal model, model=renewal."
            )
        keys = [*leaves, *(leaf.partition(".")[0] for leaf in leaves)]
        return unknown_key(key, keys)
    return str(ConfigError(key, str(error).splitlines()[0]))
