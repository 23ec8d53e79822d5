"""The entry point: registers the commands, and prints user errors without a traceback."""

import io
import logging
import sys

import typer

from pathal.cli import benchmark, campaign, reports
from pathal.common.errors import PathalError
lazy from pathal.cli.listing import format_listing

app = typer.Typer(
    help="Does active learning save annotation in pathology? Measure it, then use it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (*benchmark.COMMANDS, *reports.COMMANDS, *campaign.COMMANDS):
    app.command()(command)


@app.command("list")
def list_components() -> None:
    """List the strategies, datasets, learners, encoders and presets."""
    print(format_listing())


def main() -> None:
    """Run the command line, and exit with status 1 on a `PathalError` or an `OSError`."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the terminal's encoding may lack ±
    _configure_logging()
    try:
        app(prog_name="pathal")
    except OSError as error:
        sys.exit(
            f"Error: {error.filename}: {error.strerror}" if error.filename else f"Error: {error}"
        )
    except PathalError as error:
        sys.exit(f"Error: {error}")


def _configure_logging() -> None:
    """Send the package's INFO records to stdout, and its warnings and errors to stderr."""
    info_handler, warning_handler = map(logging.StreamHandler, (sys.stdout, sys.stderr))
    info_handler.addFilter(lambda record: record.levelno < logging.WARNING)
    warning_handler.setLevel(logging.WARNING)
    logger = logging.getLogger("pathal")
    logger.setLevel(logging.INFO)
    logger.handlers = [info_handler, warning_handler]
    logger.propagate = False  # libraries add handlers to the root logger
