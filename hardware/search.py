"""Filters the catalog by words, for a listing. It never resolves a name."""

from roller.hardware.catalog import aliases, builtin, gpu_names
from roller.hardware.fleets import fleets_of
from roller.hardware.gpu import GPU
from roller.hardware.spelling import words


def matching(query: str) -> list[GPU]:
    """The products with each of the query's words in a name, architecture, kind or fleet."""
    wanted = words(query.lower().replace("sm_", "sm")).split()
    gpus = [builtin(name) for name in gpu_names()]
    return [gpu for gpu in gpus if all(word in _description(gpu) for word in wanted)]


def _description(gpu: GPU) -> str:
    names = gpu.name, *aliases(gpu.name), *fleets_of(gpu.name), gpu.kind
    # The catalog's names leave out this brand, which users know the cards by.
    brand = "geforce" if "nvidia-consumer" in names else ""
    return " ".join([*map(words, names), gpu.arch.replace("_", ""), brand])
