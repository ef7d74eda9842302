"""How one pass runs, and the runs that the tuner asks of a back end."""

from typing import NamedTuple


class Config(NamedTuple):
    """Each back end reads the fields that mean something to it, and 0 leaves its built-in choice."""

    tile_queries: int = 0
    tile_keys: int = 0
    warps: int = 0
    stages: int = 0  # slots for the tiles that a strip streams
    blocks: int = 0  # on one multiprocessor at a time
    splits: int = 0  # the most parts of a strip

    def __str__(self) -> str:
        if self.tile_queries:
            tile = f"tiles of {self.tile_queries} x {self.tile_keys}"
        else:
            tile = f"tiles of {self.tile_keys} keys" if self.tile_keys else ""
        counts = zip(self[2:], ("warp", "stage", "block", "split"), strict=True)
        parts = [tile, *(f"{count} {noun}{'s' * (count > 1)}" for count, noun in counts if count)]
        return ", ".join(filter(None, parts)) or "built in"


BUILT_IN = Config()


class Trial(NamedTuple):
    """Asks for a pass with this configuration, whatever has been tuned."""

    config: Config
    compiles_only: bool = False  # it then touches no tensor, and any thread may ask
