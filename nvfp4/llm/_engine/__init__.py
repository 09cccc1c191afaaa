"""Runs requests in steps."""
