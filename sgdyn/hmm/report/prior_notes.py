"""What a summary says where the prior, and not the data, has decided the groups."""

from collections.abc import Iterator

import numpy as np

from sgdyn._base.types import Floats
from sgdyn.hmm.bayes.emission_prior import EmissionPrior
from sgdyn.hmm.bayes.prior import GroupPrior
from sgdyn.hmm.components.group_spec import GroupSpec
from sgdyn.hmm.report.group_tables import group_label

_LARGEST_PRIOR_SHARE = 0.25  # of a group's variance, before the summary says so
_FAR = 5  # standard deviations of the data and the prior together, which no chance explains


def prior_notes(spec: GroupSpec, given: GroupPrior, values: Floats, sizes: Floats) -> Iterator[str]:
    """Yield the notes, given the posterior means of the values and the groups' sizes."""
    sample = spec.sample
    whole = EmissionPrior(given, spec.emission, sample.center, sample.scale)
    if (prior := whole.normal) is None:
        return
    emission, values = prior.emission, values[whole.normal_places]
    spread = np.sqrt(1 + np.einsum("kii->ki", np.linalg.inv(prior.precision)))
    if (distances := (abs(prior.mean) / spread).max(axis=0)).max() > _FAR:
        units = "standard deviations" if given.standardize else "the data's units"
        yield (
            f"The prior's mean of {sample.variables[distances.argmax()]} is far from all the "
            f"data. It was read in {units}; see `standardize`."
        )
    tied = emission.covariance == "tied"
    rows = np.full(emission.k_groups, sample.n_rows) if tied else sizes
    # A variance's posterior mean is its scatter, the prior's scale included, over this.
    divisor = prior.df + rows - emission.n_variables - 1
    scatter = emission.variances(values) * divisor[:, None]
    shares = np.einsum("kii->ki", prior.scale) / scatter
    shares[rows < 2 * emission.least_rows] = 0
    if (share := min(shares.max(), 1)) > _LARGEST_PRIOR_SHARE:
        k, j = np.unravel_index(shares.argmax(), shares.shape)
        yield (
            f"The prior supplies {share:.0%} of the variance of {sample.variables[j]} in "
            f"{group_label(spec.groups[k])}, and so shapes the groups. Take logarithms "
            "of a skewed variable, or lower the prior's cov_scale, and compare with fit()."
        )
