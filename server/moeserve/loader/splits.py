"""Refuses a tensor-parallel size that would cut through scale blocks, and names those that would not."""

from collections.abc import Callable

from moeserve.checkpoint.cuts import SplitBlockError
from moeserve.errors import StartupError
from moeserve.parallel.mesh import Group, Meshes


def layout_meshes(tensor_size: int, expert_size: int, last: bool = False) -> Meshes:
    """The first or last rank of a layout that is only being tried out."""
    return Meshes(Group(last * (tensor_size - 1), tensor_size), Group(last * (expert_size - 1), expert_size))


def check_split(build: Callable[[Meshes], object], tensor_size: int, expert_size: int, heads: int) -> None:
    """`build` makes a rank's share of the model on the meta device."""

    def refusal(tensor_size: int, expert_size: int) -> StartupError | None:
        try:
            build(layout_meshes(tensor_size, expert_size))
        except StartupError as error:
            return error
        return None

    error = refusal(tensor_size, expert_size)
    if error is None:
        return
    if not isinstance(error, SplitBlockError):
        raise error
    others = (size for size in range(2, heads + 1) if heads % size == 0 and size != tensor_size)
    sizes = [1, *(size for size in others if not refusal(size, 1 if expert_size == 1 else size))]
    advice = f"--tensor-parallel-size may be {', '.join(map(str, sizes))}"
    if expert_size == 1 and not refusal(tensor_size, tensor_size):
        advice += f", or {tensor_size} with --enable-expert-parallel"
    raise StartupError(f"{str(error).rstrip('.')}: {advice}.")
