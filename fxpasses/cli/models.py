"""Finds the model that a command line names."""

from __future__ import annotations

import logging
import os
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from fxpasses.cli.importing import import_file, import_name
from fxpasses.diagnostics.wording import root_cause
from fxpasses.errors import FxpassesError
from fxpasses.standalone.archive import is_saved_model

ModelCall = tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]  # a model, and its arguments


class CommandError(FxpassesError):
    """What was typed cannot be done."""


def is_saved_file(target: str) -> bool:
    if not os.path.isfile(target):
        return False
    with open(target, "rb") as file:
        return is_saved_model(file)


def read_model(target: str, imports: Sequence[str]) -> Any:
    """An exported program, or a ModelCall."""
    load = _loader(target)
    for name in imports:
        _import(name)
    return load(target)


def _loader(target: str) -> Callable[[str], Any]:
    """Tells a file from a function, and checks all that can be checked before torch is imported."""
    if os.path.isfile(target):
        if not zipfile.is_zipfile(target):
            raise _not_exported(target)
        return _load_file
    module, _, function = target.rpartition(":")
    if module and function.isidentifier():
        _check_exists(module)
        return _load_function
    raise CommandError(f"No such file: {target}. Name a file from torch.export.save, or a MODULE:FUNCTION.")


def _not_exported(path: str) -> CommandError:
    return CommandError(f"{path} is not an exported program. Write one with torch.export.save(program, path).")


def _load_file(path: str) -> Any:
    import torch

    with zipfile.ZipFile(path) as archive:
        if not any(
            name.endswith(("archive_format", "serialized_exported_program.json")) for name in archive.namelist()
        ):
            raise _not_exported(path)
    with _logged_errors("torch.export") as logged, open(path, "rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")  # about torch's own reader
        try:
            program = torch.export.load(file)
        except Exception as error:
            # torch logs the real cause, tries an older format, and raises about that one.
            cause = root_cause(logged[0] if logged else error).partition(". ")[0].rstrip(".")
            raise CommandError(
                f"Cannot load {path}: {cause}. If it has custom ops, --import the module that registers them."
            ) from error
    return program


def _load_function(target: str) -> Any:
    import torch

    module, _, name = target.rpartition(":")
    function = getattr(_import(module), name, None)
    if not callable(function):
        raise CommandError(f"{module} has no function {name!r}. Name one that returns (model, args).")
    match function():
        case torch.export.ExportedProgram() as program:
            return program
        case (model, tuple() | list() as inputs) if callable(model):
            return model, inputs, {}
        case (model, tuple() | list() as inputs, dict() as keywords) if callable(model):
            return model, inputs, keywords
    raise CommandError(
        f"{target} must return (model, args), (model, args, kwargs) or an ExportedProgram, where args is a tuple."
    )


def as_a_call(program: Any, origin: str) -> ModelCall:
    if isinstance(program, tuple):
        return program
    if program.example_inputs is None:
        raise CommandError(f"{origin} holds no example inputs. Set program.example_inputs = (args, kwargs) first.")
    inputs, keywords = program.example_inputs
    # The example inputs pass the program's guards, so checking them would only add to what is traced.
    return program.module(check_guards=False), inputs, keywords


def _check_exists(module: str) -> None:
    if module.endswith(".py") and not os.path.isfile(module):
        raise CommandError(f"No such file: {module}. Give its path from {os.getcwd()}, or the module's dotted name.")


def _import(name: str) -> ModuleType:
    """Imports a module by its dotted name, or by the path of its .py file."""
    _check_exists(name)
    try:
        return import_file(Path(name)) if name.endswith(".py") else import_name(name)
    except ImportError as error:
        raise CommandError(
            f"Cannot import {name}: {error}. Install it, or run from the folder that holds it."
        ) from error


@contextmanager
def _logged_errors(name: str) -> Iterator[list[BaseException]]:
    """Collects the exceptions that a logger would have printed with their tracebacks."""
    errors: list[BaseException] = []

    def divert(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            errors.append(record.exc_info[1])
        return not record.exc_info

    logger = logging.getLogger(name)
    logger.addFilter(divert)
    try:
        yield errors
    finally:
        logger.removeFilter(divert)
