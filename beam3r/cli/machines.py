"""beam3r machines"""

from typing import Annotated

import typer


def machines(
    machine: Annotated[
        str | None, typer.Argument(metavar="[NAME|FILE]", help="Check this machine, and print all of its settings.")
    ] = None,
) -> None:
    """List the shipped machines, or print one as a machine file.

    \b
    Examples:
      beam3r machines
      beam3r machines doserad2026-proton
    """
    from beam3r.io.machines import as_json, load_machine
    from beam3r.machine.catalogue import shipped_machines

    if machine is None:
        for name, shipped in shipped_machines().items():
            print(f"{name:20}{shipped.summary}")
    else:
        print(as_json(load_machine(machine)), end="")
