"""The files beside a trainer's arrays that go with them. They are copied, never loaded."""

from iobench.core.urls import join
from iobench.formats import registry
from iobench.formats.checksums import file_checksum
from iobench.formats.targets import TARGETS
from iobench.formats.writing import Target
from iobench.reading.source import Source
from iobench.sources.catalog import Skipped
from iobench.sources.conventions import PICKLE_SUFFIX
from iobench.sources.converted import ConvertedCatalog
from iobench.sources.walking import walk


def sidecar_files(source: Source, target: Target) -> dict[str, str]:
    """Return their paths, by their names in the result."""
    fs = source.fs
    if target.is_container or not fs.is_folder(source.path) or registry.by_content(fs, source.path):
        return {}
    names = (name for name, _ in walk(fs, source.path, Skipped()) if name.lower().endswith(PICKLE_SUFFIX))
    return {name: join(source.path, name) for name in names}


def compare_sidecars(source: Source, result: ConvertedCatalog) -> dict[str, str]:
    """Compare the files that a conversion copies with the checksums of their copies."""
    manifest, problems = result.manifest, {}
    if result.array_names == [""]:
        return {}
    copied = dict(zip(manifest.strings("file_names"), manifest.column("file_hash").tolist()))
    for name, path in sidecar_files(source, TARGETS[manifest.header.request["to"]]).items():
        try:
            if copied.get(name) != file_checksum(path, source.fs):
                problems[f"file {name}"] = "differs" if name in copied else "is missing"
        except OSError as error:
            problems[f"file {name}"] = f"cannot be read in the source: {error.strerror}"
    return problems
