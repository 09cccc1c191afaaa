"""Turns views and plans into launches."""
