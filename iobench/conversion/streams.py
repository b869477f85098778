"""A compressed tar is read once, as a stream, into a plain one that a conversion can read at random."""

import contextlib
import dataclasses
import os
import re
import tarfile
from collections.abc import Iterator

from iobench.conversion.audience import Audience, readers_of
from iobench.conversion.destination import check_apart, nearest_folder
from iobench.conversion.outcomes import Progress
from iobench.conversion.staging import close_files
from iobench.core.errors import Error, blame
from iobench.core.urls import base_name
from iobench.formats.bundles.tar import CompressedTarError
from iobench.reading.reader import Reader, source_of
from iobench.reading.source import Source
from iobench.sources.accounting import refuse_unserved
from iobench.sources.catalog import Skipped
from iobench.sources.options import PathLike, SourceArguments, SourceOptions
from iobench.storage.base import FileSystem, as_file
from iobench.storage.remote.file_system import locate
from iobench.system.signals import scratch_folder

_SUFFIX = re.compile(r"\.(?:tar(?:\.\w+)?|tgz|tbz2|txz)$", re.IGNORECASE)
_PIECE_BYTES = 2**22


def _decompress(fs: FileSystem, file: str, plain: str) -> None:
    """No member is extracted, so no member's name becomes a path."""
    os.makedirs(os.path.dirname(plain), exist_ok=True)
    try:
        with tarfile.open(fileobj=as_file(fs.open(file))) as archive, open(plain, "xb") as stream:
            archive.fileobj.seek(0)
            stream.writelines(iter(lambda: archive.fileobj.read(_PIECE_BYTES), b""))
    except Exception as error:
        raise blame(file, error) from error
    os.utime(plain, ns=(fs.status(file).modified_ns,) * 2)  # keeps the fingerprint, so that work resumes


@contextlib.contextmanager
def readable(
    src: PathLike | Reader, options: SourceArguments, beside: str, progress: Progress
) -> Iterator[tuple[Source, Audience | None]]:
    """Yield the source and, where that is a copy, who may read the original."""
    try:
        source = source_of(src, options)
    except CompressedTarError as error:
        source, found = None, error
    if source:
        yield source.as_stored(), None
        return
    assert not isinstance(src, Reader)
    parsed, files = SourceOptions.parse(options), found.files
    fs, path = locate(src, parsed.storage_options)
    if not found.are_all or not (files == (path,) or fs.is_folder(path)):
        raise Error(
            f"{path}: has the compressed tar {files[0]}, and those are converted only alone or as a "
            "folder of their own; convert that, or decompress them"
        )
    check_apart(fs, [path], beside)
    with scratch_folder(".iobench-", nearest_folder(beside)) as folder:
        for done, file in enumerate(files):
            progress("decompressing", done, len(files))
            name = base_name(file) if file == path else file.removeprefix(f"{path}/")
            plain = f"{folder}/{_SUFFIX.sub('', name).replace('..', '__')}.tar"
            _decompress(fs, file, plain)
        source = Source.open(plain if files == (path,) else folder, dataclasses.replace(parsed, kinds=None))
        source.skipped.extend(found.skipped or Skipped())
        refuse_unserved(path, source.skipped, parsed)
        try:
            yield source.as_stored(), readers_of(fs, path, files)
        finally:
            close_files()
