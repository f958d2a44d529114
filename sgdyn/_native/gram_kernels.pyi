from sgdyn._base.types import Floats

def assemble(
    designs: list[Floats | None], gradient: Floats, hessian: Floats
) -> tuple[Floats, Floats]: ...
