"""The command line: one module for each command. They import the heavy libraries only when run, so help is instant."""

from beam3r.cli.signals import stopping_cleanly


def main(arguments: list[str] | None = None) -> None:
    with stopping_cleanly():  # first, so that a Ctrl-C during the imports is quiet too
        from beam3r.cli.commands import dispatch

        dispatch(arguments)
