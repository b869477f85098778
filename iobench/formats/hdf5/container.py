"""Listing an HDF5 file, and choosing how each of its datasets is read."""

import functools
import json
import os
import re
import weakref
from typing import Any, BinaryIO

import numpy as np

from iobench.core.errors import DamagedError, kind_of
from iobench.core.items import DType, Shape
from iobench.formats.base import Container, Encoding, Listing, StoredArray
from iobench.formats.contiguous import ContiguousArray
from iobench.formats.guarded import Guarded
from iobench.formats.hdf5 import links
from iobench.formats.hdf5.conventions import decode_type, is_data, meaning_of
from iobench.formats.hdf5.datasets import (
    EmptyMatrix,
    LibraryArray,
    Lookup,
    PlannedChunks,
    attrs_of,
    has_plain_chunks,
)
from iobench.formats.hdf5.filters import register_filters
from iobench.formats.hdf5.virtual import VirtualArray, parts_of, source_path
from iobench.formats.listings import Revisits, despite_damage
from iobench.storage.base import Blob, as_file
from iobench.storage.pools import LIBRARY_HANDLES, Held

_MATLAB_INTERNALS = (b"#refs#", b"#subsystem#")


def open_with_h5py(path: str | BinaryIO) -> Any:
    import h5py

    register_filters()
    try:
        return h5py.File(path, "r")
    except OSError as error:
        # Some mounts cannot lock, and all handles of a file in one process must agree on locking.
        if isinstance(error, BlockingIOError) or "lock" not in str(error).replace("block", ""):
            raise
        return h5py.File(path, "r", locking=False)


def _look_up(owner: "weakref.ref[Hdf5File]", blob: Blob, name: str) -> Any:
    """Arrays do not keep their file open in h5py, where it would block a later writer."""
    blob.check()  # offsets from a newer file must never meet the bytes of the old one
    container = owner()
    return (container.h5.get() if container else open_with_h5py(blob.local_path or as_file(blob)))[name]


def _open_unchanged(blob: Blob) -> Any:
    blob.check()
    h5 = open_with_h5py(blob.local_path or as_file(blob))
    # HDF5 checks this only if the process does not have the file open yet, and reads zeros past the end.
    if h5.id.get_filesize() > blob.size_bytes + h5.userblock_size and h5.mode == "r":
        raise EOFError("is truncated: it is shorter than its header states")
    return h5


def _open_source(blob: Blob, name: str) -> StoredArray:
    return Hdf5File(blob).open(name)


class Hdf5File(Container):
    def __init__(self, blob: Blob) -> None:
        self._blob = blob
        self.h5 = Held(LIBRARY_HANDLES, lambda: _open_unchanged(blob))
        self._has_user_block = bool(self.h5.get().userblock_size)  # its offsets vary by version
        self._stamp = f"{hash(blob.version):x}"

    def attrs(self) -> dict[str, Any]:
        return attrs_of(self.h5.get)

    def group_attrs(self, name: str) -> dict[str, Any]:
        group = self.h5.get().get(name or "/")
        return {} if group is None else attrs_of(lambda: group)

    def group(self, name: str) -> tuple[list[str], list[str]]:
        group = self.h5.get()[name or "/"]
        return list(group), list(group.attrs)

    def listing(self) -> Listing:
        listing, root = Listing(), self.h5.get()["/"].id
        self._fileno = root.fileno  # it differs for what lies behind an external link
        self._list_group(root, "", [], listing, Revisits())
        return listing

    def _list_group(
        self, group: Any, prefix: str, ancestors: list[Any], listing: Listing, revisits: Revisits
    ) -> None:
        import h5py

        members: list[bytes] = []
        group.links.iterate(members.append)
        # By name, as a linked file gets a new number each time that it is opened.
        revisits.enter((h5py.h5f.get_name(group), h5py.h5g.get_objinfo(group).objno), len(members))
        for link in members:
            if link in _MATLAB_INTERNALS:
                continue
            name = prefix + os.fsdecode(link)
            try:
                node = h5py.h5o.open(group, link)
            except (KeyError, OSError, RuntimeError) as error:
                if kind_of(error) is not DamagedError:
                    raise
                if not self._is_broken_link(name):
                    listing.names.append(name)  # damage: reading it must fail aloud
                elif re.search(rb"\d", link):  # a numbered link is a shard; others are stale aliases
                    listing.unserved[name] = "is a broken link to a numbered part: its target is missing"
                else:
                    listing.skipped[name] = "is a broken link: its target is missing"
                continue
            if isinstance(node, h5py.h5d.DatasetID):
                self._list_dataset(node, name, listing)
            elif not isinstance(node, h5py.h5g.GroupID) or node == group or node in ancestors:
                continue
            elif h5py.h5a.exists(node, b"MATLAB_sparse"):
                listing.unserved[name] = "is a sparse MATLAB matrix; save it with full()"
            else:
                listing.groups.append(name)
                self._list_group(node, f"{name}/", [*ancestors, group], listing, revisits)

    def _list_dataset(self, dataset: Any, name: str, listing: Listing) -> None:
        try:
            if (shape := dataset.shape) is None:
                raise ValueError("has a null dataspace, which holds no array")
            meaning = meaning_of(dataset)
            dtype, is_plain = decode_type(dataset.get_type().encode())
        except (TypeError, ValueError) as error:
            (listing.unserved if is_data(dataset) else listing.skipped)[name] = str(error)
            return
        listing.names.append(name)
        if not is_plain or meaning.empty_dtype or self._has_user_block or dataset.fileno != self._fileno:
            return
        if (offset := dataset.get_offset()) is not None:
            facts = [dict(meaning.scaling), meaning.dimensions]
            text = json.dumps(facts, default=str) if any(facts) else ""
            listing.hints[name] = " ".join(map(str, (self._stamp, dtype.str, offset, *shape))) + f";{text}"

    def _is_broken_link(self, name: str) -> bool:
        """HDF5 gives one answer for a target that is missing, damaged or out of reach."""
        with despite_damage():
            try:
                self._follow(name)
            except FileNotFoundError:
                return True
        return False

    def _follow(self, name: str) -> tuple[list["Hdf5File"], str]:
        """Return the files through which a name leads, and the name in the last of them."""
        chain = [self]
        while target := links.leaves_for(chain[-1].h5.get().id, name, chain[-1]._blob):
            if len(chain) > links.MOST_LINKS:
                raise FileNotFoundError("is a loop of links")
            chain.append(Hdf5File(self._blob.fs.open(target[0])))
            name = target[1]
        return chain, name

    def named_files(self) -> set[str]:
        """Return the targets of external links, the sources of virtual datasets, and external storage."""
        import h5py

        h5, blob = self.h5.get(), self._blob
        found: set[str] = set()
        members: list[tuple[bytes, int]] = []
        with despite_damage():
            h5.id.links.visit(lambda name, link: members.append((name, link.type)), info=True)
        for name, kind in members:
            with despite_damage():
                if kind == h5py.h5l.TYPE_EXTERNAL:
                    found.add(links.link_target(h5.id, name, blob)[0])
                node = h5py.h5o.open(h5.id, name) if kind == h5py.h5l.TYPE_HARD else None
                if not isinstance(node, h5py.h5d.DatasetID):
                    continue
                settings = node.get_create_plist()
                found.update(path for path, _ in links.raw_storage(node, settings))
                if settings.get_layout() == h5py.h5d.VIRTUAL:
                    found.update(source_path(part, blob) for part in parts_of(settings, node.shape))
        return found

    def _lookup(self, name: str) -> Lookup:
        return functools.partial(_look_up, weakref.ref(self), self._blob, name)

    def _contiguous(self, name: str, offset: int, shape: Shape, dtype: DType) -> StoredArray:
        return ContiguousArray(
            self._blob, offset, shape, dtype, attrs=functools.partial(attrs_of, self._lookup(name))
        )

    def open_hinted(self, name: str, hint: str) -> StoredArray:
        """Looking a dataset up again would cost several times what reading a crop of it does."""
        place, _, facts = hint.partition(";")
        stamp, dtype, offset, *shape = place.split()
        if stamp != self._stamp:
            return self.open(name)
        array = self._contiguous(name, int(offset), tuple(map(int, shape)), np.dtype(dtype))
        if facts:
            scaling, dimensions = json.loads(facts)
            array.encoding = Encoding(scaling)
            array.dimensions = dimensions and tuple(dimensions)
        return array

    def open(self, name: str) -> StoredArray:
        (*linking, last), name = self._follow(name)
        array = last._open_own(name)
        for container in linking:
            array = Guarded(array, container._blob)
        return array

    def _open_own(self, name: str) -> StoredArray:
        import h5py

        dataset = h5py.h5d.open(self.h5.get().id, os.fsencode(name))
        meaning = meaning_of(dataset)
        if meaning.empty_dtype:
            return EmptyMatrix(self._lookup(name), meaning.empty_dtype)
        array = self._stored(dataset, name)
        array.dimensions = meaning.dimensions
        if meaning.scaling:
            array.encoding = Encoding(meaning.scaling)
        return array

    def _stored(self, dataset: Any, name: str) -> StoredArray:
        import h5py

        shape, lookup = dataset.shape, self._lookup(name)
        dtype, is_plain = decode_type(dataset.get_type().encode())
        is_plain = is_plain and not self._has_user_block
        if is_plain and (offset := dataset.get_offset()) is not None:
            return self._contiguous(name, offset, shape, dtype)
        settings = dataset.get_create_plist()
        if is_plain and has_plain_chunks(dataset, settings, shape, dtype.itemsize):
            return PlannedChunks(lookup, self._blob, shape, dtype, settings)
        if settings.get_layout() == h5py.h5d.VIRTUAL:
            attrs = functools.partial(attrs_of, lookup)
            return VirtualArray(h5py.Dataset(dataset), dtype, self._blob, _open_source, attrs)
        return LibraryArray(lookup, self._blob, dtype)
