"""`NestedResult`, and storing, merging, comparing and plotting results."""
