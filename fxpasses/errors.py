"""What fxpasses raises and warns with."""


class FxpassesError(Exception):
    """The base of all of our errors."""


class OptionError(FxpassesError, ValueError):
    """An option's key or value is wrong."""


class OpNameError(FxpassesError, ValueError):
    """An op that was named as a cut is unknown, or cannot be cut."""


class InputError(FxpassesError, ValueError):
    """A program cannot be compiled without Dynamo, or an argument or a weight is not what it was compiled for."""


class PassError(FxpassesError, RuntimeError):
    """A user's pass failed or left a graph that is not valid, or a rewrite can never match."""


class DeviceError(FxpassesError, RuntimeError):
    """A device has no backend, or its driver refused a call."""


class VerificationError(FxpassesError, RuntimeError):
    """A partition or a pass changes the results, a cut op's differ from its fake's, or a tensor has no memory."""


class VersionError(FxpassesError, RuntimeError):
    """This version of torch or Triton lacks something that fxpasses needs."""


class CompileError(FxpassesError, RuntimeError):
    """The code generator has a bug, or a kernel that it wrote does not build."""


class TritonFailed(CompileError):
    """Triton refused a kernel that we wrote."""


class DoesNotFit(CompileError):
    """Kernels were compiled, and need more than their target has. `reasons` goes by their names."""

    def __init__(self, reasons: dict[str, str]) -> None:
        super().__init__(reasons)
        self.reasons = reasons

    def __str__(self) -> str:
        return "; ".join(f"{name} {reason}" for name, reason in self.reasons.items())


class TemplateError(FxpassesError, ValueError):
    """A template's name or parameters are wrong."""


class LookupTableError(FxpassesError, ValueError):
    """A lookup table cannot be read or written."""


class FormatError(FxpassesError, ValueError):
    """Stored data is damaged, or of another version."""


class NotStorable(FxpassesError, TypeError):
    """Compiled code holds something that belongs to this process."""


class FxpassesWarning(UserWarning):
    """The result is right, but slower than it could be, or a setting was ignored."""
