"""Turns plans and views into launches, and keeps what can be used again."""
