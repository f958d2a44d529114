from sgdyn._base.types import Floats, Integers

def assemble(
    designs: list[Floats | None], gradient: Floats, hessian: Floats, ends: Integers
) -> tuple[Floats, Floats]: ...
