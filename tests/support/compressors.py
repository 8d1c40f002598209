"""Each compression's own compressor, by suffix."""

import bz2
import gzip
import lzma
import sys
import zlib
from functools import partial

import lz4.frame

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": partial(lzma.compress, preset=0),
    "lzma": partial(lzma.compress, format=lzma.FORMAT_ALONE, preset=0),
    "zst": partial(zstd.compress, options={zstd.CompressionParameter.checksum_flag: 1}),
    "lz4": partial(lz4.frame.compress, content_checksum=True),
    "zlib": zlib.compress,
}
