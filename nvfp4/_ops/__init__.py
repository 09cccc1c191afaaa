"""The public types and operations."""
