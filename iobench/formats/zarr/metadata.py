"""The zarr arrays that the planned path recognises with certainty. Every other one goes to zarr-python."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from iobench.core.items import DType, Shape
from iobench.formats.codecs import DECODABLE

_V3_FIELDS = {
    "attributes",
    "chunk_grid",
    "chunk_key_encoding",
    "codecs",
    "data_type",
    "dimension_names",
    "fill_value",
    "node_type",
    "shape",
    "storage_transformers",
    "zarr_format",
}
_V3_DTYPES = {
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128"),
}
_BYTE_ORDERS = {"little": "<", "big": ">"}


@dataclass(frozen=True)
class Sharding:
    chunks_per_shard: Shape
    index_at_end: bool
    index_has_checksum: bool


@dataclass(frozen=True)
class PlainLayout:
    shape: Shape
    dtype: DType
    chunks: Shape
    pipeline: tuple[str, ...]
    fill_value: Any
    key_prefix: str
    separator: str
    sharding: Sharding | None = None

    def key(self, coordinates: Shape) -> str:
        return self.key_prefix + self.separator.join(map(str, coordinates))


def recognise(metadata: dict[str, Any]) -> PlainLayout | None:
    try:
        layout = {2: _v2, 3: _v3}[metadata["zarr_format"]](metadata)
        plain = DECODABLE.issuperset(layout.pipeline) and layout.separator in ("/", ".")
    except (ArithmeticError, AttributeError, KeyError, SyntaxError, TypeError, ValueError):
        return None
    return layout if plain and len(layout.shape) == len(layout.chunks) > 0 else None


def _sizes(sizes: list[Any]) -> Shape:
    _expect(type(sizes) is list and all(type(size) is int for size in sizes))
    return tuple(sizes)


def _expect(condition: object) -> None:
    if not condition:
        raise ValueError


def _fill_value(value: Any, dtype: DType) -> Any:
    _expect(dtype.kind in "fc" or value is None or value == int(value))
    if isinstance(value, list):
        _expect(dtype.kind == "c" and len(value) == 2)
        return dtype.type(complex(*map(float, value)))
    if isinstance(value, str):
        _expect(value in ("NaN", "Infinity", "-Infinity"))
        return dtype.type(float(value))
    if dtype.kind in "iu" and value is not None:  # numpy 1 would wrap it around
        _expect(np.iinfo(dtype).min <= value <= np.iinfo(dtype).max)
    return dtype.type(0 if value is None else value)


def _v2(metadata: dict[str, Any]) -> PlainLayout:
    _expect(isinstance(metadata["dtype"], str))
    dtype = np.dtype(metadata["dtype"])
    _expect(dtype.kind in "biufc" and not metadata.get("filters"))
    _expect(metadata["order"] == "C" or len(metadata["shape"]) == 1)
    compressor = metadata["compressor"]
    _expect(compressor is None or compressor["id"] != "crc32c")
    return PlainLayout(
        _sizes(metadata["shape"]),
        dtype,
        _sizes(metadata["chunks"]),
        () if compressor is None else (compressor["id"],),
        _fill_value(metadata["fill_value"], dtype),
        "",
        "." if metadata.get("dimension_separator") is None else metadata["dimension_separator"],
    )


def _v3(metadata: dict[str, Any]) -> PlainLayout:
    _expect(_V3_FIELDS.issuperset(metadata) and not metadata.get("storage_transformers"))
    _expect(metadata["data_type"] in _V3_DTYPES and metadata["chunk_grid"]["name"] == "regular")
    chunks = _sizes(metadata["chunk_grid"]["configuration"]["chunk_shape"])
    codecs, sharding = metadata["codecs"], None
    if [codec["name"] for codec in codecs] == ["sharding_indexed"]:
        inner = codecs[0]["configuration"]
        shards, chunks, codecs = chunks, _sizes(inner["chunk_shape"]), inner["codecs"]
        _expect(len(shards) == len(chunks) and not any(s % c or s < 1 for s, c in zip(shards, chunks)))
        index_bytes, *index_rest = inner["index_codecs"]
        _expect(index_bytes == {"name": "bytes", "configuration": {"endian": "little"}})
        _expect([codec["name"] for codec in index_rest] in ([], ["crc32c"]))
        sharding = Sharding(
            tuple(shard // chunk for shard, chunk in zip(shards, chunks)),
            {"end": True, "start": False}[inner.get("index_location", "end")],
            bool(index_rest),
        )
    serializer, *compressors = codecs
    _expect(serializer["name"] == "bytes")
    byte_order = _BYTE_ORDERS[serializer.get("configuration", {}).get("endian", "little")]
    dtype = np.dtype(metadata["data_type"]).newbyteorder(byte_order)
    encoding = metadata["chunk_key_encoding"]
    prefixed = {"default": True, "v2": False}[encoding["name"]]
    separator = encoding.get("configuration", {}).get("separator", "/" if prefixed else ".")
    return PlainLayout(
        _sizes(metadata["shape"]),
        dtype,
        chunks,
        tuple(codec["name"] for codec in compressors),
        _fill_value(metadata["fill_value"], dtype),
        f"c{separator}" if prefixed else "",
        separator,
        sharding,
    )
