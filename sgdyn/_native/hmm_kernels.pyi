from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from sgdyn._base.types import Floats, Integers

TILE: int
MOST_PARTS: int
MOST_GROUPS: int
MOST_VARIABLES: int
MOST_CONTROLS: int
MOST_COVARIATES: int
LEAST_PROBABILITY: float
LARGEST_EXPONENT: float
POOLED_MEAN: float
COUNT_FAMILIES: tuple[str, ...]
COUNT_KERNELS: tuple[str, ...]
LARGEST_SERIES_CORRELATION: float
DF_LIMITS: tuple[float, float]

def aligned_zeros(size: int) -> Floats: ...
def stream_samples(bit_generator: np.random.BitGenerator, shapes: Floats) -> Floats: ...

class TileLayout:
    def __init__(
        self, blocks: Integers, part_starts: Integers, step: Integers, live: Floats, seen: Floats
    ) -> None: ...

class Component: ...
class Emission(Component): ...
class Transitions(Component): ...
class Lookup(Emission): ...

class Shift:
    def __init__(
        self,
        k_groups: int,
        controls: Floats,
        n_common: int,
        period: Integers,
        common_period: Integers,
        shares: Floats,
        movable: Floats,
        prior_precision: Floats,
    ) -> None: ...

class Normal(Emission):
    def __init__(
        self,
        rows: Floats,
        holes: Any,
        longest_block: int,
        k_groups: int,
        diagonal: bool,
        tied: bool,
        least_weight: float,
        least_variance: float,
        shift: Shift | None,
        prior: tuple[Floats, ...] | None,
    ) -> None: ...

class Student(Normal):
    def __init__(self, *arguments: Any, df_prior: tuple[float, float] | None = None) -> None: ...

class Categorical(Emission):
    def __init__(
        self,
        rows: Floats,
        first_levels: Integers,
        k_groups: int,
        least_weight: float,
        prior_count: float,
    ) -> None: ...

class Joint(Emission):
    def __init__(
        self, places: Integers, first: Emission, second: Emission | None = None
    ) -> None: ...

class Tabulated(Lookup):
    def __init__(
        self, row_of_cell: Integers, n_distinct: int, k_groups: int, size: int, m_step: Any
    ) -> None: ...

class Margins(Lookup):
    def __init__(
        self,
        level_of_cell: Integers,
        levels: Floats,
        first_levels: Integers,
        k_groups: int,
        dispersed: bool,
        least_weight: float,
    ) -> None: ...

class DependentCounts(Lookup):
    def __init__(
        self,
        row_of_cell: Integers,
        slots: Integers,
        n_rows: int,
        laws: tuple[str, str, Floats, Integers, Integers],
        limits: Floats,
        places: Integers,
        k_groups: int,
        least_weight: float,
        corner_weight: float,
    ) -> None: ...

class Logit(Transitions):
    def __init__(
        self,
        floors: Floats,
        baselines: Integers,
        covariates: Floats,
        reach: Floats,
        ridge: float,
        longest_block: int,
        pairwise: bool,
    ) -> None: ...

class SampledLogit(Logit):
    def __init__(self, *arguments: Any, prior_counts: Floats, prior_precision: Floats) -> None: ...

class Tables(Transitions):
    def __init__(
        self,
        floors: Floats,
        sources: Integers,
        matrix_of_cell: Integers | None,
        frozen: bool,
        origin: bool,
        prior_counts: Floats | None,
    ) -> None: ...

class Stationary(Tables):
    def __init__(self, *arguments: Any) -> None: ...

class WithEnds(Transitions):
    def __init__(
        self,
        shape: tuple[int, ...],
        size: int,
        moves: tuple[Transitions, Integers],
        first: tuple[Any, ...] | None = None,
        exit: tuple[Any, ...] | None = None,
    ) -> None: ...

class Engine:
    @property
    def loglike(self) -> float: ...
    def __init__(
        self,
        layout: TileLayout,
        emission: Emission,
        rule: Transitions,
        mapper: Callable[..., Iterable[Any]] = ...,
    ) -> None: ...
    def set(self, values: Floats) -> bool: ...
    def get(self) -> Floats: ...
    def evaluate(self) -> float: ...
    def expect(self) -> tuple[Floats, Floats]: ...
    def em(self, iterations: int, tol: float) -> int: ...
    def climb(self, iterations: int, tol: float) -> tuple[int, bool]: ...
    def smooth(self, filtered: Floats, smoothed: Floats, loglike: Floats) -> None: ...
    def viterbi(self, path: Integers) -> None: ...

class Round:
    def __init__(self, *arrays: np.ndarray) -> None: ...

class Runner:
    @property
    def totals_size(self) -> int: ...
    @property
    def is_busy(self) -> bool: ...
    def __init__(
        self,
        engine: Engine,
        cells: Integers,
        steps: Integers,
        spell_of_cell: Integers,
        maxiter: int,
        tol: float,
        patience: float,
        blur: float,
    ) -> None: ...
    def work(self, runs: Round, iterations: int, most: int) -> int: ...
    def place(self, values: Floats, groups: Integers | None, steps: int) -> Floats | None: ...

class Sampler(Engine):
    def __init__(
        self,
        layout: TileLayout,
        emission: Emission,
        rule: Transitions,
        pivot: Integers,
        bit_generators: Sequence[np.random.BitGenerator],
        mapper: Callable[..., Iterable[Any]] = ...,
        ascending: Integers = ...,
    ) -> None: ...
    def sweep(self, draws: Floats, agreement: Integers, thin: int) -> bool: ...
    def paths(self) -> Integers: ...

class ScoreCovariance:
    half: Floats
    def __init__(self, n: int, width: int, halved: Floats) -> None: ...
    def add(
        self,
        backward: Floats,
        slopes: Floats,
        smoothed: Floats,
        columns: Integers,
        scores: Floats,
        extra: Floats | None,
        expected: Floats,
        partners: Floats | None,
        history: Floats | None,
    ) -> None: ...

class HistoryFilter:
    def __init__(
        self, of_rows: tuple[np.ndarray, ...], of_model: tuple[np.ndarray, ...]
    ) -> None: ...
    def expect(
        self, evidence: Floats, pairs: Floats, squares: Floats, memory: Floats, predicted: Floats
    ) -> None: ...

def overlaps(one: Integers, other: Integers, n: int) -> tuple[Floats, float]: ...
def best_fitting(fits: np.ndarray, rivals: Integers) -> tuple[Integers, Floats]: ...
def long_run(matrices: Floats) -> tuple[Floats, Floats]: ...
def simulate_paths(cumulative: Floats, rows: Integers, uniform: Floats) -> Integers: ...
def distance_scores(pull: Floats) -> Floats: ...
def expected_scores(
    slopes: Floats,
    smoothed: Floats,
    columns: Integers,
    scores: Floats,
    extra: Floats | None,
    runs: Integers,
    size: int,
) -> Floats: ...
def first_reaching(weights: Floats, table: Floats, level: float) -> tuple[Integers, Floats]: ...
