"""Where HDF5 looks for the files that another one names, and which of those it names."""

import os
import posixpath
from collections.abc import Iterator
from typing import Any

from iobench.core import urls
from iobench.storage.base import Blob

EXTERNAL_PREFIX, VIRTUAL_PREFIX = "HDF5_EXT_PREFIX", "HDF5_VDS_PREFIX"
MOST_LINKS = 16  # HDF5's own limit for one path


def locate(name: str, parent: Blob, prefix_variable: str) -> str:
    """Return the first place in HDF5's order that has the file, or else the one where it is expected."""
    folder = urls.parent(parent.path)
    expected = f"{folder}/{name}" if urls.is_url(folder) else os.path.join(folder, name)

    def places() -> Iterator[str]:
        tail = name
        if urls.is_url(folder):  # a file on a server has no say in which of this machine's files are read
            is_absolute = posixpath.isabs(name) or os.path.isabs(name)
            yield urls.join(folder, os.path.basename(name)) if is_absolute else _resolved(expected)
            return
        if os.path.isabs(name):
            yield name
            tail = os.path.basename(name)
        for prefix in filter(None, os.environ.get(prefix_variable, "").split(os.pathsep)):
            yield os.path.join(prefix.replace("${ORIGIN}", folder), tail)
        yield os.path.join(folder, tail)
        yield os.path.join(os.getcwd(), tail)
        yield os.path.join(os.path.dirname(parent.fs.real_path(parent.path)), tail)

    for place in places():
        try:
            parent.fs.status(place)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            pass  # it may well be there, and opening it reports the failure
        return place
    return next(places()) if urls.is_url(folder) else expected


def _resolved(url: str) -> str:
    scheme, _, rest = url.partition("://")
    host, _, path = rest.partition("/")
    return f"{scheme}://{host}{posixpath.normpath(f'/{path}')}"


def link_target(root: Any, name: bytes, parent: Blob) -> tuple[str, str]:
    file, inner = map(os.fsdecode, root.links.get_val(name))
    return locate(file, parent, EXTERNAL_PREFIX), inner


def leaves_for(root: Any, name: str, parent: Blob) -> tuple[str, str] | None:
    """Return the file into which a name leads through an external link, and the rest of the name."""
    import h5py

    reached, rest, followed = b"/", os.fsencode(name).split(b"/"), 0
    while rest:
        if (part := rest.pop(0)) in (b"", b"."):
            continue
        link = posixpath.join(reached, part)
        if not root.links.exists(link):
            raise FileNotFoundError(f"has nothing named {os.fsdecode(link)}")
        kind = root.links.get_info(link).type
        if kind == h5py.h5l.TYPE_EXTERNAL:
            path, inner = link_target(root, link, parent)
            return path, "/".join([inner, *map(os.fsdecode, rest)])
        if kind != h5py.h5l.TYPE_SOFT:
            reached = link
        elif (followed := followed + 1) > MOST_LINKS:
            raise FileNotFoundError("is a loop of links")
        else:
            target = root.links.get_val(link)
            reached, rest = b"/" if target.startswith(b"/") else reached, [*target.split(b"/"), *rest]
    return None


def raw_storage(dataset: Any, settings: Any) -> Iterator[tuple[str, int]]:
    """Yield each file of a dataset's external storage, with the size that it must have."""
    count = settings.get_external_count()
    left = count and dataset.get_space().get_simple_extent_npoints() * dataset.get_type().get_size()
    for place in range(count):
        name, offset, size = settings.get_external(place)
        if used := min(size, left):
            path = os.path.join(dataset.get_access_plist().get_efile_prefix() or b"", name)
            yield os.path.abspath(os.fsdecode(path)), offset + used
            left -= used
