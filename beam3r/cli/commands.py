"""The list of commands, and how their errors reach the user."""

import sys
from typing import Annotated

import typer

from beam3r.cli.bench import bench
from beam3r.cli.console import log_to_stdout
from beam3r.cli.demo import demo
from beam3r.cli.dose import dose
from beam3r.cli.evaluate import evaluate
from beam3r.cli.import_weights import import_weights
from beam3r.cli.machines import machines
from beam3r.cli.report import report
from beam3r.cli.run import run
from beam3r.cli.sct import sct
from beam3r.cli.serve import serve
from beam3r.cli.simulate import simulate
from beam3r.cli.streams import forgiving_streams
from beam3r.cli.train import train
from beam3r.errors import InputError, is_out_of_memory
from beam3r.io.files import describe

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.command()(demo)
app.command()(dose)
app.command()(machines)
app.command()(sct)
app.command()(report)
app.command()(run)
app.command()(serve)
app.command()(evaluate)
app.command()(simulate)
app.command()(train)
app.command()(bench)
app.command()(import_weights)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"beam3r {version('beam3r')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Photon and proton dose on a CT or an MR. Research software, not a medical device."""


def dispatch(arguments: list[str] | None) -> None:
    try:
        with forgiving_streams():
            log_to_stdout()
            app(arguments, prog_name="beam3r")
    except (InputError, OSError, MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not is_out_of_memory(error):
            raise
        sys.exit(f"error: {describe(error)}")
