"""Chains as the lanes of one compiled program, on any devices. See docs/many-chains.md."""
