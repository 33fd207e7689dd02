"""beam3r report"""

from pathlib import Path
from typing import Annotated

import typer

from beam3r.cli.console import log
from beam3r.cli.options import Gamma, GammaCutoff, GammaLocal, GammaMm, GammaPercent


def report(
    image: Annotated[Path, typer.Argument(metavar="IMAGE", help="The CT or MR that the dose lies on.")],
    dose: Annotated[Path, typer.Argument(metavar="DOSE", help="Dose in Gy, on any grid.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="PAGE.html", help="The page to write.")],
    plan: Annotated[
        Path | None, typer.Option("--plan", metavar="PLAN", help="Plan JSON, for the beam's-eye view and depth dose.")
    ] = None,
    machine: Annotated[
        str | None, typer.Option(metavar="NAME|FILE", help="The plan's machine, to draw it. [default: the challenge's]")
    ] = None,
    labels: Annotated[
        Path | None, typer.Option(metavar="MAP", help="Label map or folder of masks, for contours and DVHs.")
    ] = None,
    names: Annotated[Path | None, typer.Option(metavar="JSON", help='The labels\' names: {"1": "spleen"}.')] = None,
    reference: Annotated[
        Path | None, typer.Option(metavar="DOSE", help="Dose in Gy to compare with: difference, gamma and metrics.")
    ] = None,
    title: Annotated[str, typer.Option(metavar="TEXT", help="The page's heading.")] = "Dose report",
    prescription: Annotated[
        float | None,
        typer.Option(metavar="GY", help="The 100 % level. [default: target D95 / 0.95, or else the maximum in tissue]"),
    ] = None,
    target: Annotated[str | None, typer.Option(metavar="N|NAME", help="The target; adds the DVH score.")] = None,
    rbe: Annotated[
        float | None, typer.Option(metavar="FACTOR", help="Divide an RBE-weighted (EFFECTIVE) RTDOSE by this.")
    ] = None,
    gamma: Gamma = True,
    gamma_percent: GammaPercent = 1.0,
    gamma_mm: GammaMm = 1.0,
    gamma_local: GammaLocal = True,
    gamma_cutoff: GammaCutoff = 10.0,
) -> None:
    """Write one self-contained HTML page about a dose.

    It shows three planes, the beam's-eye view, depth dose and DVHs. The page holds the patient's image.

    \b
    Examples:
      beam3r report ct.mha dose.mha -o report.html --plan plan.json
      beam3r report ct.mha dose.mha -o report.html --labels labels.nii.gz --names names.json
      beam3r report mr.mha dose.mha -o report.html --reference mc.mha --gamma-global --gamma-percent 2 --gamma-mm 2
    """
    from beam3r.errors import InputError
    from beam3r.evaluation.gamma import GammaCriteria
    from beam3r.io.images import read_image
    from beam3r.io.label_maps import label_or_name, read_label_map
    from beam3r.io.machines import load_machine, machine_file
    from beam3r.io.plans import read_plan
    from beam3r.report import Study, write_page
    from beam3r.report.structures import read_names

    if machine and not plan:
        raise InputError("--machine: only a plan is drawn with it; add --plan")
    if names and not labels:
        raise InputError(f"{names}: --names needs a label map; add --labels")
    files = {"image": image, "dose": dose, "plan": plan, "labels": labels, "reference": reference}
    study = Study(
        gamma=GammaCriteria(gamma_percent, gamma_mm, gamma_local, gamma_cutoff) if gamma else None,
        names=read_names(names, labels) if names and labels else None,
        plan=read_plan(plan) if plan else None,
        image=read_image(image),
        dose=read_image(dose),
        labels=read_label_map(labels) if labels else None,
        reference=read_image(reference) if reference else None,
        machine=None if machine is None else load_machine(machine),
        title=title,
        prescription_gy=prescription,
        target_label=label_or_name(target),
        rbe=rbe,
        files={
            role: path for role, path in (files | {"names": names, "machine": machine_file(machine)}).items() if path
        },
    )
    write_page(output, study)
    log.info("%s: %.1f MB", output, output.stat().st_size / 1e6)
