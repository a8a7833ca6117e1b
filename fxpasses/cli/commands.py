"""The commands. torch is imported inside them, so that `--help` and simple errors come at once."""

from __future__ import annotations

import argparse
import json
import logging
import os
import sys
import traceback
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

import fxpasses
from fxpasses import viz
from fxpasses.cli.importing import import_file, import_name
from fxpasses.diagnostics.wording import format_bytes, plural, visible
from fxpasses.errors import CompileError, FxpassesError
from fxpasses.viz.scene import DETAILS

OK, CHECK_FAILED, ERROR = 0, 1, 2

ModelCall = tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]  # a model, and its arguments


class CommandError(FxpassesError):
    """What was typed cannot be done."""


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        status: int = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `fxpasses explain ... | head`; Python would complain again on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return ERROR
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # the user's sys.exit() too: 0 and 1 must keep meaning that a check passed or failed
        if args.traceback:
            traceback.print_exc()
        else:
            print(f"fxpasses: error: {_one_line(error)}", file=sys.stderr)
        return ERROR
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fxpasses", description="See where and why a model is cut into CUDA graphs.")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)

    explain = commands.add_parser(
        "explain",
        help="compile a model, and report its partitions, cuts and kernels",
        description="Compiles a model, calls it once, and reports its partitions, cuts and kernels. Needs no GPU.",
        epilog="Exit status: 0 if all is well, 1 if --max-partitions is exceeded, 2 on an error.",
    )
    explain.set_defaults(run=_explain)
    add = explain.add_argument
    add("model", help="a file from torch.export.save, or MODULE:FUNCTION, which returns (model, args[, kwargs])")
    add("--import", dest="imports", action="append", default=[], metavar="MODULE", help="import it first, for its ops")
    add("--split-op", dest="split_ops", action="append", default=[], metavar="OP", help="cut at ns::op; repeatable")
    add("--option", dest="options", action="append", default=[], metavar="KEY=VALUE", help="a backend option")
    add("--train", action="store_true", help="keep autograd on, to show the backward graph too")
    add("-o", "--output", type=Path, metavar="FILE", help=f"write the diagram: {', '.join(viz.SUFFIXES)}")
    add("--detail", choices=DETAILS, help="of the diagram (default: suits its size)")
    add("--json", action="store_true", help="print the report as JSON")
    add("--max-partitions", type=_count, metavar="N", help="fail if there are more than N capturable partitions")

    demo = commands.add_parser("demo", help="compile a small decoder, check it against eager, and draw it")
    demo.set_defaults(run=_demo)
    add = demo.add_argument
    add("-o", "--output", type=Path, default="plan.svg", metavar="FILE", help="the diagram (default: %(default)s)")
    add("--detail", choices=DETAILS, help="of the diagram (default: suits its size)")
    add("--layers", type=_count, default=4, metavar="N", help="of the decoder (default: %(default)s)")

    cache = commands.add_parser("cache", help="show or empty the cache of compiled code")
    cache.set_defaults(run=_cache)
    cache.add_argument("action", choices=("info", "clear"))

    for command in (explain, demo, cache):
        command.add_argument("--traceback", action="store_true", help="show an error in full")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, 0 or more, but got {text!r}")
    return int(text)


def _explain(args: argparse.Namespace) -> int:
    if args.output:
        viz.check_suffix(args.output)
    options = dict(map(_option, args.options))
    if args.split_ops:
        if "split_ops" in options:
            raise CommandError("Give the ops with --split-op or with --option split_ops=..., but not with both.")
        options["split_ops"] = args.split_ops
    load = _loader(args.model)
    with redirect_stdout(sys.stderr):  # what the user's code prints must not end up inside the JSON
        for name in args.imports:
            _import(name)
        model, inputs, keywords = load(args.model)

        import torch

        from fxpasses.backend import explain

        before = fxpasses.stats().eager_calls
        with torch.set_grad_enabled(args.train):
            report = explain(model, options=options)(*inputs, **keywords)
    print(report.to_json() if args.json else report)
    if args.output:
        print(f"Wrote {viz.render(report, args.output, detail=args.detail)}", file=sys.stderr)
    count = sum(partition.capturable for plan in report.plans for partition in plan.partitions)
    if args.max_partitions is not None and count > args.max_partitions:
        found = plural(count, "capturable partition")
        print(f"fxpasses: {found}, but --max-partitions is {args.max_partitions}", file=sys.stderr)
        return CHECK_FAILED
    if args.max_partitions is not None and (reasons := fxpasses.stats().eager_calls - before):
        print(f"fxpasses: a graph ran eagerly ({', '.join(reasons)}), so --max-partitions fails", file=sys.stderr)
        return CHECK_FAILED
    return OK


def _demo(args: argparse.Namespace) -> int:
    viz.check_suffix(args.output)

    from fxpasses.cli import demo

    return OK if demo.run(args.output, layers=args.layers, detail=args.detail) else CHECK_FAILED


def _cache(args: argparse.Namespace) -> int:
    from fxpasses import cache

    info = cache.info()
    if args.action == "clear":
        cache.clear()
        print(f"Removed {format_bytes(info.bytes)} from {info.path}")
    else:
        used = f"{format_bytes(info.bytes)} of {format_bytes(info.limit)}"
        print(f"path     {info.path}\nentries  {info.entries}\nsize     {used}")
    return OK


def _option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise CommandError(f"--option takes KEY=VALUE, as in interpret=true, but got {text!r}.")
    try:
        return key, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return key, value


def _loader(target: str) -> Callable[[str], ModelCall]:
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


def _load_file(path: str) -> ModelCall:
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
            cause = _root_cause(logged[0] if logged else error)
            raise CommandError(
                f"Cannot load {path}: {cause}. If it has custom ops, --import the module that registers them."
            ) from error
    return _exported_call(program, path)


def _load_function(target: str) -> ModelCall:
    import torch

    module, _, name = target.rpartition(":")
    function = getattr(_import(module), name, None)
    if not callable(function):
        raise CommandError(f"{module} has no function {name!r}. Name one that returns (model, args).")
    match function():
        case torch.export.ExportedProgram() as program:
            return _exported_call(program, target)
        case (model, tuple() | list() as inputs) if callable(model):
            return model, inputs, {}
        case (model, tuple() | list() as inputs, dict() as keywords) if callable(model):
            return model, inputs, keywords
    raise CommandError(
        f"{target} must return (model, args), (model, args, kwargs) or an ExportedProgram, where args is a tuple."
    )


def _exported_call(program: Any, origin: str) -> ModelCall:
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


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return _first_line(error).partition(". ")[0].rstrip(".")


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def _one_line(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return visible(
            f"Your code called sys.exit({'' if error.code is None else repr(error.code)}) before the report was made "
            '(--traceback shows where). Remove the call, or put it under `if __name__ == "__main__":`.'
        )
    if isinstance(error, FxpassesError | OSError) and not isinstance(error, CompileError):  # which holds whole kernels
        return visible(" ".join(str(error).split()))
    cause = getattr(error, "inner_exception", error)  # Dynamo wraps what a backend raises
    return visible(f"{type(cause).__name__}: {_first_line(cause)} (--traceback shows where)")
