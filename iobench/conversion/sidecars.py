"""The files beside a trainer's arrays or pictures that go with them. They are copied, never loaded."""

from iobench.core.urls import base_name, join
from iobench.formats import registry
from iobench.formats.checksums import file_checksum
from iobench.formats.targets import TARGETS, TREE_TARGET
from iobench.formats.writing import Target
from iobench.reading.source import Source
from iobench.sources.catalog import Skipped
from iobench.sources.conventions import PICKLE_SUFFIX
from iobench.sources.converted import ConvertedCatalog
from iobench.sources.manifest import Manifest
from iobench.sources.patterns import is_excluded
from iobench.sources.walking import walk
from iobench.storage.base import FileSystem, Kind

_MOST_COPIED_BYTES = 2**29


def sidecar_files(source: Source, target: Target) -> dict[str, str]:
    """Return their paths, by their names in the result."""
    fs = source.fs
    if target.is_container or not fs.is_folder(source.path) or registry.by_content(fs, source.path):
        return {}
    paths = {name: join(source.path, name) for name, _ in walk(fs, source.path, Skipped())}
    if target is TREE_TARGET:
        excluded = is_excluded(source.options)
        others = (name for name in sorted(paths) if name not in source.catalog.keys and not excluded(name))
        return {name: paths[name] for name in others if _describes_pictures(fs, paths[name])}
    return {name: path for name, path in paths.items() if name.lower().endswith(PICKLE_SUFFIX)}


def _describes_pictures(fs: FileSystem, path: str) -> bool:
    """Labels, lists and licences do. Other data, and anything as large as a film, does not."""
    if registry.by_any_suffix(path) and base_name(path) != "metadata.parquet":
        return False
    status = fs.find(path)
    return status is not None and status.kind is Kind.FILE and status.size_bytes <= _MOST_COPIED_BYTES


def compare_sidecars(source: Source, result: ConvertedCatalog) -> dict[str, str]:
    return {} if result.array_names == [""] else compare_copies(source, result.manifest)


def compare_copies(source: Source, manifest: Manifest) -> dict[str, str]:
    """Compare the files that a conversion copies with the checksums of their copies."""
    problems = {}
    copied = dict(zip(manifest.strings("file_names"), manifest.column("file_hash").tolist()))
    for name, path in sidecar_files(source, TARGETS[manifest.header.request["to"]]).items():
        try:
            if copied.get(name) != file_checksum(path, source.fs):
                problems[f"file {name}"] = "differs" if name in copied else "is missing"
        except OSError as error:
            problems[f"file {name}"] = f"cannot be read in the source: {error.strerror}"
    return problems
