"""Named dimensions, their labels, and the alignment of labelled arrays in a formula."""
