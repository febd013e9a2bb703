"""The `Distribution` base class, and the functions through which other packages work with one."""
