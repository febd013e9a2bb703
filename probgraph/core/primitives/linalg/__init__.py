"""The ops of linear algebra, and their derivatives."""
