"""Failures that a user can mend. Each message names the cause and the remedy."""


class DcclError(Exception):
    """An expected failure; the command prints it without a traceback."""


class SettingsError(DcclError):
    """A setting is misspelt, out of range or has no effect."""


class DatasetError(DcclError):
    """A dataset is absent, malformed or unreadable."""


class CacheError(DcclError):
    """A cache is absent, unfinished, damaged, stale or made for something else."""
