"""What the code generator raises."""


class CompileError(RuntimeError):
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


class TemplateError(ValueError):
    """A template's name or parameters are wrong."""


class LookupTableError(ValueError):
    """A lookup table cannot be read or written."""
