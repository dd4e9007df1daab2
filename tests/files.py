"""For tests that must load no JAX, as `helpers` does."""


def contents(folder):
    """Every file's bytes and time of change."""
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()
    }
