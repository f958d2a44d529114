"""What a summary says of absorbed effects."""

from sgdyn._base.summary import Section
from sgdyn._base.wording import counted
from sgdyn.sarmanov.report.count_findings import Findings


def describe_absorbed(found: Findings, alpha: float) -> Section:
    """Count each factor's levels and the rows left out, and say how the fit is made."""
    spec = found.spec
    if not (absorbed := spec.layout.absorbed):
        return Section()
    sizes = zip(absorbed.names, map(len, absorbed.levels), strict=True)
    note = (
        f"The effects of {' and '.join(absorbed.names)} are absorbed, and average 0 over each "
        "count's events. The slopes are the Poisson's, which need only the right mean."
    )
    if spec.pairs or any(equation.family.dispersion_names for equation in spec.equations):
        note += " The rest comes from the residuals' moments, allowing for what the effects use up."
    if found.fit.errors.cov_type == "cluster" and not found.fit.errors.has_groups:
        note += f" Errors are clustered on {absorbed.names[0]}."
    notes = [note]
    for name, count in zip(spec.count_names, absorbed.counts, strict=True):
        rows, levels = counted(count.n_empty_rows, "row"), counted(count.n_empty_levels, "level")
        parts = [f"{rows} in {levels} where it is always 0"] * (count.n_empty_rows > 0)
        parts += [counted(count.n_separated, "separated row")] * (count.n_separated > 0)
        if parts:
            notes.append(f"Left out for {name}: {', and '.join(parts)}.")
    return Section(facts={f"Levels of {name}": size for name, size in sizes}, notes=notes)
