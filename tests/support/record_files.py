"""Small tar and TFRecord files, written without Feedline."""

import io
import struct
import tarfile

import google_crc32c


def shard(path, mode, names):
    with tarfile.open(path, mode) as tar:
        for name in names:
            member = tarfile.TarInfo(name)
            member.size = len(name)
            tar.addfile(member, io.BytesIO(name.encode()))
    return path


def checked(data):
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def record(data):
    return checked(struct.pack("<Q", len(data))) + checked(data)
