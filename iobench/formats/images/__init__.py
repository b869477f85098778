"""Images, as `(channels, height, width)` in their own dtype. docs/data.md gives the rules."""

from dataclasses import dataclass

from iobench.formats.base import IMAGES, HeaderFormat, Library, StoredArray, StoredPath
from iobench.formats.images import pillow, tiff
from iobench.storage.base import Blob, as_file

_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


@dataclass
class ImageFormat(HeaderFormat):
    """The content decides the decoder: ImageNet has a PNG that is named `.JPEG`."""

    name: str
    suffixes: tuple[str, ...]
    magic: tuple[bytes, ...] = ()
    is_auxiliary = True

    @property
    def kind(self) -> str:
        return IMAGES

    def describe(self, blob: Blob) -> StoredArray:
        return tiff.describe(blob) if blob.head(4) in _TIFF_MAGIC else pillow.PillowImage(blob)

    def libraries(self) -> tuple[Library, ...]:
        return (
            Library("tifffile", tiff.load) if self.magic == _TIFF_MAGIC else Library("Pillow", pillow.load),
        )


class _RareImageFormat(ImageFormat):
    """Its suffixes more often mean something else: `.pcd` a point cloud, `.rgb` raw video."""

    def claims(self, path: StoredPath) -> bool:
        try:
            pillow.open_image(as_file(path.open()))
        except (ImportError, ValueError):
            return False
        except OSError:
            pass  # reading it says what is wrong
        return True


def _suffixes(names: str) -> tuple[str, ...]:
    return tuple(f".{name}" for name in names.split())


# Spelled out, so that listing a folder needs no Pillow. A test holds them against its registry.
IMAGE_FORMATS = (
    ImageFormat("jpeg", _suffixes("jpg jpeg jpe jfif mpo"), (b"\xff\xd8\xff",)),
    ImageFormat("png", _suffixes("png apng"), (b"\x89PNG",)),
    ImageFormat("webp", _suffixes("webp")),
    ImageFormat("bmp", _suffixes("bmp dib")),
    ImageFormat("tiff", _suffixes("tif tiff"), _TIFF_MAGIC),
    ImageFormat("gif", _suffixes("gif"), (b"GIF87a", b"GIF89a")),
    ImageFormat(
        "avif", _suffixes("avif avifs"), tuple(b"\0\0\0%cftypavi" % size for size in range(20, 49, 4))
    ),
    ImageFormat("jpeg2000", _suffixes("jp2 j2c j2k jpc jpf jpx"), (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51")),
    ImageFormat("netpbm", _suffixes("ppm pbm pfm pgm pnm"), tuple(b"P%c\n" % kind for kind in b"123456f")),
    ImageFormat("picture", _suffixes("tga blp dcx dds fits icns ico pcx psd qoi sgi xbm xpm"), (b"qoif",)),
    _RareImageFormat(
        "rare-picture",
        _suffixes("ras bw cur fit flc fli ftc ftu gbr icb iim im msp pcd pxr rgb rgba vda vst"),
    ),
)
