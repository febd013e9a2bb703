"""Many chains on an accelerator, beside NumPyro's vectorised NUTS."""
