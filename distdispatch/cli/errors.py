"""Errors that the command line reports in one line."""


class UsageError(Exception):
    """The command line is wrong. The exit status is 2."""
