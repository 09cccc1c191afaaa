"""The command line, and what it checks and times with."""
