"""`cache list` and `cache clear`."""

from tilewise import _core


def summary() -> str:
    if not _core.cache_folder():
        return "cache: none, since there is no home folder; set TILEWISE_CACHE_DIR"
    kernels, size = _core.stored_kernels()
    configs = sum(entry is not None for _, entry, _ in _core.stored_configs())
    return (
        f"cache: {_core.cache_folder()}\n  compiled kernels: {kernels} ({size / 1e6:.1f} MB)\n  tuned passes: {configs}"
    )


def list_cache() -> None:
    print(summary())
    device = None
    files = _core.stored_configs()
    for entry in (entry for _, entry, _ in files if entry is not None):
        key = entry.key
        if key.device != device:
            print(f"\n{(device := key.device)}")
        sizes = f"up to {key.matrices} x {key.queries} x {key.keys}"
        dims = f"D {key.head_dim} and {key.value_dim}, groups of {key.group}"
        print(f"  {key.pass_name} on {key.kernels}:", "; ".join(filter(None, [key.mask, key.features, key.dtypes])))
        print(f"    {dims}, {sizes}: {entry.config} ({comparison(entry.seconds, entry.built_in_seconds)})")
    for path, _, fault in files:
        if fault:
            print(f"\nignored {path!r}: {fault}")


def comparison(seconds: float, built_in_seconds: float) -> str:
    time = f"{seconds * 1e3:.3f} ms"
    return (
        f"{time}, {built_in_seconds / seconds:.2f} times the built-in speed" if 0 < seconds < built_in_seconds else time
    )


def clear_cache(*, kernels: bool, tuned: bool) -> None:
    if kernels:
        print(f"removed compiled kernels: {_core.clear_kernels()}")
    if tuned:
        print(f"removed tuned passes: {_core.clear_configs()}")
