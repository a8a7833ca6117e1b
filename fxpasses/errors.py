"""What fxpasses raises and warns with."""


class FxpassesError(Exception):
    """The base of the errors below. The code generator, which stands alone, has its own."""


class OptionError(FxpassesError, ValueError):
    """An option's key or value is wrong."""


class OpNameError(FxpassesError, ValueError):
    """An op that was named as a cut is unknown, or cannot be cut."""


class DeviceError(FxpassesError, RuntimeError):
    """A device has no backend, or its driver refused a call."""


class VerificationError(FxpassesError, RuntimeError):
    """A partition's results differ from eager's, a cut op's from its fake's, or a tensor has no memory."""


class VersionError(FxpassesError, RuntimeError):
    """This version of torch or Triton lacks something that fxpasses needs."""


class FxpassesWarning(UserWarning):
    """The result is right, but slower than it could be, or a setting was ignored."""
