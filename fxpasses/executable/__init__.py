"""What the compiler hands the runtime: frozen, typed, plain data. Start reading at `definition`."""

from fxpasses.executable.definition import Executable
from fxpasses.executable.serial import from_bytes, to_bytes
from fxpasses.executable.text import executable_text
from fxpasses.executable.verifier import verify_executable

__all__ = ["Executable", "executable_text", "from_bytes", "to_bytes", "verify_executable"]
