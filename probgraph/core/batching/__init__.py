"""Running a graph for each row of some inputs, as one graph."""
