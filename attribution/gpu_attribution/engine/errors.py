"""Errors whose message is written for the user: one line that names the cause."""


class InputError(Exception):
    """The evidence, or the description of the job, cannot be used."""


class WrongCall(InputError):
    """A usage error: the arguments name something that does not exist, or do not pick one of several jobs."""


class RuleError(Exception):
    """A signature or a rule is broken."""
