"""Chains as the lanes of one compiled program, on any devices.

See docs/inference/many-chains.md.
"""
