"""Simulated file corruption, as caused by deletion, a full disk or a crash before a flush."""


def _delete_file(path, rng):
    path.unlink()


def _truncate_file(path, rng):
    path.write_bytes(path.read_bytes()[: rng.integers(max(1, path.stat().st_size))])


def _zero_file(path, rng):
    path.write_bytes(bytes(path.stat().st_size))


def _zero_byte_range(path, rng):
    size = path.stat().st_size
    with path.open("r+b") as file:
        file.seek(rng.integers(size // 4, size // 2 + 1))
        file.write(bytes(size // 3))


CORRUPTIONS = {
    "missing": _delete_file,
    "truncated": _truncate_file,
    "zeroed": _zero_file,
    "partly zeroed": _zero_byte_range,
}


def list_cache_files(directory):
    paths = directory.rglob("*")
    return sorted(path for path in paths if path.is_file() and path.suffix != ".lock")
