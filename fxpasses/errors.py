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
    """A partition's results differ from eager's, or a cut op's from its fake implementation's."""


class FxpassesWarning(UserWarning):
    """The result is right, but slower than it could be."""
