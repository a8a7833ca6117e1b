"""The commands. torch is imported inside them, so that `--help` and simple errors come at once."""

from __future__ import annotations

import argparse
import json
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import fxpasses
from fxpasses import viz
from fxpasses.cli.models import CommandError, as_a_call, is_saved_file, read_model
from fxpasses.diagnostics.wording import first_line_of, format_bytes, plural, visible
from fxpasses.errors import CompileError, FxpassesError
from fxpasses.viz.scene import DETAILS

if TYPE_CHECKING:
    from fxpasses.compiler.report import Report

OK, CHECK_FAILED, ERROR = 0, 1, 2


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
    _add_model(explain, "a file from torch.export.save or fxpasses.save")
    add = explain.add_argument
    add("--train", action="store_true", help="keep autograd on, to show the backward graph too")
    add("--profile", action="store_true", help="call it again and again, to time each kernel, library call and cut")
    add("-o", "--output", type=Path, metavar="FILE", help=f"write the diagram: {', '.join(viz.SUFFIXES)}")
    add("--detail", choices=DETAILS, help="of the diagram (default: suits its size)")
    add("--json", action="store_true", help="print the report as JSON")
    add("--max-partitions", type=_count, metavar="N", help="fail if there are more than N capturable partitions")

    build = commands.add_parser(
        "compile",
        help="compile a model, and save it for fxpasses.load",
        description="Compiles a model for every range of its sizes, and saves it. With --target, it needs no GPU.",
    )
    build.set_defaults(run=_compile)
    _add_model(build, "a file from torch.export.save")
    add = build.add_argument
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="the file to write, such as model.fxp")
    add("--target", dest="targets", action="append", metavar="CARD", help="build for it, as sm_90; repeatable")
    add("--no-weights", action="store_true", help="leave out the weights of the state dict")

    demo = commands.add_parser("demo", help="compile a small decoder, check it against eager, and draw it")
    demo.set_defaults(run=_demo)
    add = demo.add_argument
    add("-o", "--output", type=Path, default="plan.svg", metavar="FILE", help="the diagram (default: %(default)s)")
    add("--detail", choices=DETAILS, help="of the diagram (default: suits its size)")
    add("--layers", type=_count, default=4, metavar="N", help="of the decoder (default: %(default)s)")

    cache = commands.add_parser("cache", help="show or empty the cache of compiled code")
    cache.set_defaults(run=_cache)
    cache.add_argument("action", choices=("info", "clear"))

    for command in (explain, build, demo, cache):
        command.add_argument("--traceback", action="store_true", help="show an error in full")
    return parser


def _add_model(command: argparse.ArgumentParser, files: str) -> None:
    add = command.add_argument
    add("model", help=f"{files}, or MODULE:FUNCTION, which returns (model, args[, kwargs])")
    add("--import", dest="imports", action="append", default=[], metavar="MODULE", help="import it first, for its ops")
    add("--split-op", dest="split_ops", action="append", default=[], metavar="OP", help="cut at ns::op; repeatable")
    add("--option", dest="options", action="append", default=[], metavar="KEY=VALUE", help="a backend option")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, 0 or more, but got {text!r}")
    return int(text)


def _explain(args: argparse.Namespace) -> int:
    if args.output:
        viz.check_suffix(args.output)
    before = fxpasses.stats().eager_calls
    report = _saved_report(args) if is_saved_file(args.model) else _new_report(args)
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


def _new_report(args: argparse.Namespace) -> Report:
    options = _options(args)
    with redirect_stdout(sys.stderr):  # what the user's code prints must not end up inside the JSON
        model, inputs, keywords = as_a_call(read_model(args.model, args.imports), args.model)

        import torch

        with torch.set_grad_enabled(args.train):
            return fxpasses.explain(model, options=options, profile=args.profile)(*inputs, **keywords)


def _saved_report(args: argparse.Namespace) -> Report:
    if args.split_ops or args.options or args.train:
        raise CommandError(f"{args.model} is compiled already, so --split-op, --option and --train cannot apply to it.")
    if args.profile:
        raise CommandError(f"{args.model} holds no inputs to call it with. Give --profile the model that it came of.")

    from fxpasses.standalone.loading import report_of

    return report_of(args.model)


def _compile(args: argparse.Namespace) -> int:
    options = _options(args)
    if is_saved_file(args.model):
        raise CommandError(f"{args.model} is compiled already. Name the file from torch.export.save that it came of.")
    if args.output.exists() and os.path.exists(args.model) and args.output.samefile(args.model):
        raise CommandError(f"The output would replace {args.model}. Give -o another name, such as model.fxp.")
    found = read_model(args.model, args.imports)
    model = fxpasses.compile(*(found if isinstance(found, tuple) else [found]), options=options, target=args.targets)
    fxpasses.save(model, args.output, weights=not args.no_weights)
    print(model.plan)
    print(f"Wrote {args.output}", file=sys.stderr)
    return OK


def _options(args: argparse.Namespace) -> dict[str, Any]:
    options = dict(map(_option, args.options))
    if args.split_ops:
        if "split_ops" in options:
            raise CommandError("Give the ops with --split-op or with --option split_ops=..., but not with both.")
        options["split_ops"] = args.split_ops
    return options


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


def _one_line(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return visible(
            f"Your code called sys.exit({'' if error.code is None else repr(error.code)}) before the report was made "
            '(--traceback shows where). Remove the call, or put it under `if __name__ == "__main__":`.'
        )
    if isinstance(error, FxpassesError | OSError) and not isinstance(error, CompileError):  # which holds whole kernels
        return visible(" ".join(str(error).split()))
    cause = getattr(error, "inner_exception", error)  # Dynamo wraps what a backend raises
    return visible(f"{type(cause).__name__}: {first_line_of(cause)} (--traceback shows where)")
