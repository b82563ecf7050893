"""The one exception that the command line reports without a traceback."""


class UsageError(Exception):
    """Something the user can put right; the message gives the cause and the fix."""
