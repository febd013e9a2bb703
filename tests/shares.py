"""What one device does in a compiled call. XLA's report is of the program that each one runs."""

import re


def executable_of(called):
    """That of a function's last call, or of a trainer's step."""
    if hasattr(called, "_steps"):
        return called._steps._version_for(called._batch(), True)._compiled[0]
    return called._latest._compiled[0]


def flops_of(called):
    return executable_of(called).cost_analysis()["flops"]


def shapes_in(called):
    """The shapes of all the arrays in the program."""
    found = re.findall(r"\b(?:[fsu]\d+|pred)\[([\d,]+)\]", executable_of(called).as_text())
    return {tuple(map(int, lengths.split(","))) for lengths in found}
