"""`topodiag report`: write a run, or one sign-off of several, as HTML, Markdown, JSON and more."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from topodiag.cli.flags import add_baseline, add_waivers
from topodiag.cli.inputs import given_baseline, held_to, is_held_in_a_sign_off
from topodiag.errors import Exit, InputError
from topodiag.journal.reader import open_run
from topodiag.messages import printable
from topodiag.report.formats import BY_SUFFIX, RENDERERS, Format, check_replaceable, render, write_whole
from topodiag.report.headline import verdict_line
from topodiag.report.signoff import reservations
from topodiag.report.spec import SHIPPED, Spec, load_spec, make_signoff_view, make_view

DEFAULT_FILE, SIGNOFF_FILE = "report.html", "sign-off.html"


def configure_report(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments."""
    parser.add_argument(
        "folders",
        nargs="+",
        type=Path,
        metavar="RUN",
        help="a run folder; several give one sign-off",
    )
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument(
        "--format",
        choices=RENDERERS,
        help=f"write this one format (default: by -o's suffix, or RUN/{DEFAULT_FILE}, or ./{SIGNOFF_FILE})",
    )
    formats.add_argument("--json", dest="format", action="store_const", const="json", help="--format json")
    parser.add_argument(
        "--spec", metavar="FILE", help=f"a report definition: a YAML file, or {', '.join(SHIPPED)}"
    )
    parser.add_argument(
        "-o",
        "--output",
        "--out",
        type=Path,
        metavar="PATH",
        help="the file to write (default: standard output), or the folder for --spec's (default: RUN, or .)",
    )
    parser.add_argument(
        "--redact", action="store_true", help="replace host and switch names, addresses and GUIDs"
    )
    parser.add_argument(
        "--redaction-key",
        type=Path,
        metavar="FILE",
        help="redact, and write what each pseudonym means, as JSON",
    )
    add_waivers(parser)
    add_baseline(parser)
    parser.add_argument(
        "--exit-status", action="store_true", help="exit with the verdict's status, not with 0"
    )


def run_report(args: argparse.Namespace) -> int:
    """Write the report."""
    spec = load_spec(args.spec) if args.spec else None
    format = _one_format(args)
    files = _files(args, spec, format)
    key = args.redaction_key
    if key and key.resolve() in {path.resolve() for path in files}:
        raise InputError("the key would replace the report, which leaves the site", "name another file", key)
    baseline = given_baseline(args)
    runs = {name: open_run(folder) for name, folder in _named(args.folders).items()}
    if baseline:
        held = [name for name, run in runs.items() if is_held_in_a_sign_off(run)] or list(runs)
        runs |= {name: held_to(runs[name], baseline) for name in held}
    redacted = args.redact or key is not None
    if len(args.folders) > 1:
        view = make_signoff_view(runs, spec, redacted, args.waivers)
    else:
        view = make_view(next(iter(runs.values())), spec, redacted, args.waivers)
    for path in files:
        check_replaceable(path)
    if key:  # first, so that no report is left without it
        _write_key(key, json.dumps(view.redaction_key, indent=1) + "\n")
    if format and not files:
        sys.stdout.buffer.write(render(view, format).encode(errors="backslashreplace"))
    for path, its_format in files.items():
        replaced = write_whole(path, render(view, its_format))
        print(printable(f"{'Replaced' if replaced else 'Wrote'} {path}"), file=sys.stderr)
    if view.signoff and files:
        details = *reservations(view), *(f"Incomplete: {why}" for why in view.result.incomplete)
        for line in verdict_line(view.result), *(f"  {detail}" for detail in details):
            print(printable(line), file=sys.stderr)
    return Exit[view.result.verdict.upper()] if args.exit_status else Exit.PASS


def _write_key(path: Path, text: str) -> None:
    """Write a redaction's key, but over no other: a report that has left the site may depend on that."""
    if path.is_file() and path.stat().st_size and path.read_bytes() != text.encode():
        raise InputError("exists, and is not this report's key", "give --redaction-key a new name", path)
    write_whole(path, text, private=True)
    print(printable(f"Wrote the key {path}, which should stay on site"), file=sys.stderr)


def _named(folders: Sequence[Path]) -> dict[str, Path]:
    """Return each folder once, under as much of its path's end as tells it from the others."""
    whole = {folder.resolve(): folder for folder in folders}
    depth = 1
    while len({path.parts[-depth:] for path in whole}) < len(whole):
        depth += 1
    return {str(Path(*path.parts[-depth:])): folder for path, folder in whole.items()}


def _files(args: argparse.Namespace, spec: Spec | None, format: Format | None) -> dict[Path, Format]:
    """Return the files to write; none for standard output."""
    if format:
        return {} if args.output in (None, Path("-")) else {args.output: format}
    # A sign-off belongs to none of its runs, and must not replace one's own report.
    own, name = (Path(), SIGNOFF_FILE) if len(args.folders) > 1 else (args.folders[0], DEFAULT_FILE)
    folder = args.output or own
    return {folder / o.file: o.format for o in spec.outputs} if spec else {folder / name: "html"}


def _one_format(args: argparse.Namespace) -> Format | None:
    """Return the one format that is asked for, or None if -o names a folder."""
    if args.format or args.output is None or args.output.is_dir():
        chosen: Format | None = args.format
        return chosen
    chosen = BY_SUFFIX.get(args.output.suffix.lower())
    if not chosen and (not args.spec or args.output == Path("-")):
        raise InputError(f"the name {str(args.output)!r} does not tell the format", "add --format")
    return chosen
