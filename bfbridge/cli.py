"""The `bfbridge` command."""

import argparse
import gc
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import bfbridge
from bfbridge.errors import ModelError

DISAGREEMENT, BAD_INPUT, UNRELIABLE, INTERRUPTED = 1, 2, 3, 130
_METHODS = ("auto", "exact", "smc", "ais", "nested", "forward", "pymc-smc", "supermodel")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bfbridge",
        description="Bayes factors with honest error bars.",
        epilog="Exit codes: 0 fine, 1 the methods disagree, 2 bad input, 3 a result is not reliable.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def on_spec(name: str, summary: str, run: Any) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=run)
        command.add_argument("spec", metavar="SPEC", help="a TOML spec")
        command.add_argument("--data", metavar="FILE", help="apply the spec to this CSV file")
        command.add_argument("--tol", type=float, help="a ceiling on the error of a log value")
        command.add_argument("--max-seconds", type=float, help="return what there is after about this long")
        command.add_argument(
            "--seed", "--random-seed", type=int, dest="random_seed", help="makes the result repeatable"
        )
        command.add_argument("--quiet", action="store_false", dest="progressbar", help="show no progress bar")
        return command

    compare = on_spec("compare", "Say which hypothesis the data favour.", _compare)
    compare.add_argument(
        "--backend", choices=("pymc", "numpyro"), help="estimate by this backend, even if there is a closed form"
    )
    compare.add_argument("--method", choices=_METHODS)
    compare.add_argument("--json", action="store_true", help="print one JSON object")
    compare.add_argument("--save", metavar="FILE", help="also save the result, for bfbridge.load_result")
    compare.add_argument("--by", metavar="COLUMN", help="compare separately for each level of this column")
    report = on_spec("report", "Write one HTML page with the result, a cross-check and prior sensitivity.", _report)
    report.add_argument("-o", "--output", metavar="FILE", required=True, help="the page to write")
    report.add_argument("--backend", choices=("pymc", "numpyro"), help="use this backend alone")
    report.add_argument(
        "--method", choices=(*_METHODS, "savage-dickey"), nargs="+", dest="methods", help="cross-check by these methods"
    )
    check = on_spec("check", "Run every backend and method, and say whether they agree.", _check)
    check.add_argument("--backend", choices=("pymc", "numpyro"), help="check this backend alone")
    check.add_argument(
        "--method", choices=(*_METHODS, "savage-dickey"), nargs="+", dest="methods", help="check these methods alone"
    )
    new = commands.add_parser("new", help="Write out a spec from the library, or list them.")
    new.set_defaults(run=_new)
    new.add_argument("name", nargs="?", metavar="NAME")
    new.add_argument("-o", "--output", metavar="FILE", help="by default, NAME.toml")
    return parser


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    names = ("backend", "method", "methods", "tol", "max_seconds", "random_seed", "progressbar")
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


def _strict(value: Any) -> Any:
    """JSON has no infinity and no NaN."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _compare(arguments: argparse.Namespace) -> int:
    spec = bfbridge.load(arguments.spec, arguments.data)
    if arguments.by is None:
        result: Any = bfbridge.compare(spec, **_options(arguments))
    elif arguments.save:
        raise ModelError("--save holds one comparison, and --by makes several. Use --json to keep them.")
    else:
        result = bfbridge.compare_groups(spec, arguments.by, **_options(arguments))
    print(json.dumps(_strict(result.to_dict()), indent=2) if arguments.json else result)
    if arguments.save:
        result.save(arguments.save)
    return 0 if result.reliable else UNRELIABLE


def _check(arguments: argparse.Namespace) -> int:
    result = bfbridge.cross_check(bfbridge.load(arguments.spec, arguments.data), **_options(arguments))
    print(result)
    return DISAGREEMENT if not result.agrees else 0 if result.reliable else UNRELIABLE


def _report(arguments: argparse.Namespace) -> int:
    spec = bfbridge.load(arguments.spec, arguments.data)
    if Path(arguments.output).resolve() in [
        Path(each).resolve() for each in (arguments.spec, spec.data.source) if each
    ]:
        raise ModelError(f"{arguments.output} is the spec or its data. Name another file, such as report.html.")
    result = bfbridge.write_report(spec, arguments.output, **_options(arguments))
    print(result, f"Wrote {arguments.output}.", sep="\n")
    return DISAGREEMENT if not result.cross_check.agrees else 0 if result.reliable else UNRELIABLE


def _new(arguments: argparse.Namespace) -> int:
    from bfbridge.spec import library

    specs = library()
    if arguments.name is None:
        print(
            *(f"{name:{max(map(len, specs))}}  {bfbridge.load(path).title}" for name, path in specs.items()), sep="\n"
        )
    elif arguments.name not in specs:
        raise ModelError(f"The library has no spec {arguments.name!r}. Use one of: {', '.join(specs)}.")
    else:
        output = Path(arguments.output or f"{arguments.name}.toml")
        with output.open("xb") as file:  # Never over the user's own work.
            file.write(specs[arguments.name].read_bytes())
        print(f"Wrote {output}. Put your data in it, and pass it to `bfbridge compare`.")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if argv is None:  # The process is ours. Imports and tracing make millions of lasting objects, and little garbage.
        gc.set_threshold(200_000)
    try:
        return arguments.run(arguments)
    except (ModelError, OSError) as error:
        print(f"bfbridge: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        print("bfbridge: interrupted", file=sys.stderr)
        return INTERRUPTED
