"""How compiled code is run: XLA settings, the compile cache, devices and hosts."""
