"""The reference that results are checked against."""
