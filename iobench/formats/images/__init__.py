"""Images, as `(channels, height, width)` in their own dtype. docs/images.md gives the rules."""

from dataclasses import dataclass

from iobench.formats.base import IMAGES, HeaderFormat, Library, StoredArray
from iobench.formats.images import pillow, tiff
from iobench.storage.base import Blob

_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


@dataclass
class ImageFormat(HeaderFormat):
    """The content decides the decoder: ImageNet has a PNG that is named `.JPEG`."""

    name: str
    suffixes: tuple[str, ...]
    magic: tuple[bytes, ...] = ()
    gives_way = True

    @property
    def kind(self) -> str:
        return IMAGES

    def describe(self, blob: Blob) -> StoredArray:
        head = blob.head(32)
        return tiff.describe(blob) if head.startswith(_TIFF_MAGIC) else pillow.PillowImage(blob, head)

    def libraries(self) -> tuple[Library, ...]:
        return (
            Library("tifffile", tiff.load) if self.magic == _TIFF_MAGIC else Library("Pillow", pillow.load),
        )


IMAGE_FORMATS = (
    ImageFormat("jpeg", (".jpg", ".jpeg"), (b"\xff\xd8\xff",)),
    ImageFormat("png", (".png",), (b"\x89PNG",)),
    ImageFormat("webp", (".webp",)),
    ImageFormat("bmp", (".bmp",)),
    ImageFormat("tiff", (".tif", ".tiff"), _TIFF_MAGIC),
)
