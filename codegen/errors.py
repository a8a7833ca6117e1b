"""What the code generator raises."""


class CompileError(RuntimeError):
    """The code generator has a bug, or a kernel that it wrote does not build."""


class TemplateError(ValueError):
    """A template's name or parameters are wrong."""


class LookupTableError(ValueError):
    """A lookup table cannot be read or written."""
