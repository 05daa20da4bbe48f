"""An exception for each status of the C ABI. Those for files and memory are Python's own."""


class BillfishError(Exception):
    pass


class InvalidArgumentError(BillfishError, ValueError):
    """The call is wrong."""


class UnsupportedError(BillfishError, RuntimeError):
    """The call is right, but nothing here can run it."""


class BadDataError(BillfishError, ValueError):
    """A file or a tensor is damaged, missing or inconsistent."""


class DeviceError(BillfishError, RuntimeError):
    """CUDA reported an error."""
