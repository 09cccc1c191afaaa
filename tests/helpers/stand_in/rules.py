"""How the stand-in tells of a call that a real driver would refuse, or that would fault on a real GPU."""


class Violation(AssertionError):
    pass


def require(condition, rule, *values):
    """The message is only put together when it is needed, since a model's graphs pass here a million times."""
    if not condition:
        raise Violation(rule.format(*values))
