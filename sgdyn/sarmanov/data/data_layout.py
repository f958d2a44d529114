"""What a model remembers of its data: the names, and how to read new rows in the same way."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from sgdyn._base.checks import require_frame, show, to_floats
from sgdyn._base.formulas import Context, Terms, complete_rows
from sgdyn._base.limits import require_counts
from sgdyn._base.saving import State
from sgdyn._base.types import Floats
from sgdyn.sarmanov.data import inputs
from sgdyn.sarmanov.data.absorbed import Absorbed, complete_levels
from sgdyn.sarmanov.data.count_rows import Rows


@dataclass(frozen=True)
class DataLayout:
    """The names of the counts and regressors, and how to build the designs again for new rows."""

    count_names: list[str]
    regressor_names: list[list[str]]  # one list a design
    design_of: list[dict[str, int]]  # for each count, the design of each role that has one
    # Under "offset" and "exposure", for each count: a column's name, True for values that were
    # given themselves, or False for none.
    sources: dict[str, list[str | bool]]
    labelled: list[bool]  # whether each design came with column names
    only_ones: list[bool]  # whether each design is a column of ones
    terms: list[Terms] = field(default_factory=list)  # one a design, for a model from formulas
    left_sides: list[Terms] = field(default_factory=list)  # those formulas' counts
    dependence_design: int | None = None  # the design of every pair's dependence, if that varies
    absorbed: Absorbed | None = None  # the factors after a formula's |

    def regressors(self, position: int, role: str = "mean") -> list[str]:
        """Return the names of the regressors in one of a count's predictors."""
        return self.regressor_names[self._places(position)[role]]

    def _places(self, position: int) -> dict[str, int]:
        """Return the designs that bear on a count, by role, with any of the dependence."""
        shared = {} if self.dependence_design is None else {"dependence": self.dependence_design}
        return self.design_of[position] | shared

    def state(self) -> State:
        """Return plain data for `from_state`."""
        return vars(self) | {
            "terms": [terms.state() for terms in self.terms],
            "left_sides": [terms.state() for terms in self.left_sides],
            "absorbed": self.absorbed and self.absorbed.state(),
        }

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Undo `state`."""
        left_sides = [Terms(**side) for side in state["left_sides"]]
        terms = [Terms(**terms) for terms in state["terms"]]
        absorbed = Absorbed.from_state(state["absorbed"]) if state.get("absorbed") else None
        return replace(cls(**state), terms=terms, left_sides=left_sides, absorbed=absorbed)

    def new_rows(
        self, exog: Any, transform: bool, given: dict[str, Any], context: Context, counts: bool
    ) -> Rows:
        """Read new rows; `given` holds the caller's "offset" and "exposure"."""
        if self.terms and transform:
            rows = self._evaluate(require_frame(exog), given, context, counts)
        elif self.absorbed:
            raise ValueError(
                "With absorbed effects new rows need their levels: leave transform on."
            )
        else:
            rows = self._match(exog, given, counts)
        if counts:
            labels = pd.DataFrame(rows.counts, rows.labels, self.count_names, copy=False)
            require_counts(rows.counts, labels)
        return rows

    def with_vectors(self, rows: Rows, given: dict[str, Any]) -> Rows:
        """Put the caller's offsets and exposures in place of the rows' own."""
        replaced = {}
        for what, vectors in (("offset", rows.offsets), ("exposure", rows.exposures)):
            values = inputs.vectors_per_count(given[what], len(vectors), what)
            read = inputs.keep(inputs.read_vectors(values, what, rows.index, None, True), rows.used)
            replaced[what] = [
                old if new is None else new for old, new in zip(vectors, read, strict=True)
            ]
        rows = replace(rows, offsets=replaced["offset"], exposures=replaced["exposure"])
        complete = inputs.present([*rows.offsets, *rows.exposures], len(rows))
        return rows if complete.all() else rows.keeping(complete)

    def _evaluate(
        self, data: pd.DataFrame, given: dict[str, Any], context: Context, counts: bool
    ) -> Rows:
        offsets, exposures = self._vectors(given, data.index, data, True)
        sides = self.left_sides if counts else []
        used = inputs.present([*offsets, *exposures], len(data))
        for terms in [*self.terms, *sides]:
            used &= complete_rows(terms.formula, data)
        if self.absorbed:
            used &= complete_levels(self.absorbed.factors, data)
        values = np.empty((used.sum(), len(self.count_names) * counts))
        designs: list[Floats] = [np.empty((0, len(names))) for names in self.regressor_names]
        if used.any():
            complete = data if used.all() else data[used]
            designs = [
                terms.borrowing(context).evaluate(complete).to_numpy() for terms in self.terms
            ]
            if counts:
                values = np.hstack([inputs.read_counts(side, complete, context) for side in sides])
        offsets, exposures = inputs.keep(offsets, used), inputs.keep(exposures, used)
        rows = Rows(values, designs, offsets, exposures, np.ones(len(values)), data.index, used)
        if self.absorbed:
            return self.absorbed.attach(
                rows, self.absorbed.read(data if used.all() else data[used])
            )
        return rows

    def _match(self, exog: Any, given: dict[str, Any], counts: bool) -> Rows:
        """Read designs: a table or one a count, or a dict of those by role, with any "counts"."""
        by_role = exog if isinstance(exog, dict) and "mean" in exog else {"mean": exog}
        means = inputs.designs_per_count(by_role["mean"], len(self.count_names))
        tables: dict[int, Any] = {}
        frames: dict[int, pd.DataFrame] = {}
        for position, roles in enumerate(map(self._places, range(len(means)))):
            for role, design in roles.items():
                table = inputs.designs_per_count(by_role.get(role), len(means))[position]
                if table is None and design in frames:
                    continue
                if table is None:
                    n_rows = len(frames[roles["mean"]])
                    table = self._stand_in(means[position], n_rows, position, role)
                frame = self._match_columns(table, position, role)
                if design in frames and not np.array_equal(frames[design], frame, equal_nan=True):
                    raise ValueError("Counts that were fitted on one design need one new design.")
                tables[design], frames[design] = table, frame
        values = self._match_counts(by_role) if counts else frames[0].iloc[:, :0]
        parts = [values, *(frames[design] for design in sorted(frames))]
        index = inputs.common_index([*tables.values(), by_role.get("counts")], parts)
        arrays = [to_floats(part.set_axis(index)) for part in parts]
        labelled = any(isinstance(table, pd.DataFrame | pd.Series) for table in tables.values())
        offsets, exposures = self._vectors(given, index, by_role["mean"], labelled)
        used = inputs.present([*arrays, *offsets, *exposures], len(index))
        (numbers, *designs), weights = inputs.keep(arrays, used), np.ones(used.sum())
        offsets, exposures = inputs.keep(offsets, used), inputs.keep(exposures, used)
        return Rows(numbers, designs, offsets, exposures, weights, index, used)

    def _stand_in(self, table: Any, n_rows: int, position: int, role: str) -> Any:
        """Return a design that the caller left out, if it is ones or is in the mean's table."""
        design = self._places(position)[role]
        if self.only_ones[design]:
            return np.ones((n_rows, 1))
        if isinstance(table, pd.DataFrame) and self.labelled[design]:
            return table
        raise ValueError(
            f"The {role} of {show(self.count_names[position])} has regressors of its own. Give the "
            f"new designs as {{'mean': ..., {role!r}: ...}}."
        )

    def _match_counts(self, by_role: dict[str, Any]) -> pd.DataFrame:
        table = by_role.get("counts", by_role["mean"])
        if isinstance(table, pd.DataFrame):
            named = table.rename(columns=str)
            if set(self.count_names) <= set(named):
                return named[self.count_names]
        if "counts" in by_role:
            frame = inputs.as_frame(table, "y")
            if frame.shape[1] == len(self.count_names):
                return frame
        raise ValueError(
            f"The new data need the counts ({', '.join(self.count_names)}): as columns beside the "
            "regressors, or as {'counts': ..., 'mean': ...}."
        )

    def _vectors(
        self, given: dict[str, Any], index: pd.Index, data: Any, labelled: bool
    ) -> list[list[Floats | None]]:
        """Read the offsets and the exposures, from the caller or from the fit's columns."""
        vectors = []
        for what in ("offset", "exposure"):
            values = inputs.vectors_per_count(given[what], len(self.count_names), what)
            for position, source in enumerate(self.sources[what]):
                if values[position] is not None or source is False:
                    continue
                if source is True or not isinstance(data, pd.DataFrame) or source not in data:
                    column = "" if source is True else f", or include the column {show(source)}"
                    raise ValueError(
                        f"{show(self.count_names[position])} was fitted with an {what}, so the new "
                        f"rows need one too. Pass `{what}=`{column}."
                    )
                values[position] = source
            vectors.append(inputs.read_vectors(values, what, index, data, labelled))
        return vectors

    def _match_columns(self, table: Any, position: int, role: str) -> pd.DataFrame:
        names = self.regressors(position, role)
        if isinstance(table, pd.DataFrame) and self.labelled[self._places(position)[role]]:
            table = table.rename(columns=str)
            for name in names:
                if name not in table:
                    raise ValueError(f"The new data lack the regressor {show(name)}.")
            return table[names]
        if np.ndim(table) == 1 and len(names) > 1:
            table = np.asarray(table)[None]
        frame = inputs.as_frame(table, "x")
        if frame.shape[1] != len(names):
            raise ValueError(
                f"{show(self.count_names[position])} has {len(names)} regressors "
                f"({', '.join(names)}), but the new data have {frame.shape[1]} columns."
            )
        return frame
