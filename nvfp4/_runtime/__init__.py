"""Turns plans and views into kernel launches and copies, and caches whatever can be used again."""
