"""Writers of the files that the data tests read. Protobuf and Pillow do the encoding."""

import io
import random
import struct
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tfrecord import example_pb2


def crc32c(data):
    """Bit by bit from the polynomial, so that it shares nothing with the library under test."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


class Write:
    def __init__(self, folder):
        self.folder = folder

    def file(self, name, data):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # a file system may flush a file that is written over
        path.write_bytes(data)
        return path

    def npy(self, name, array, version=None):
        with open(path := self.file(name, b""), "wb") as file:
            np.lib.format.write_array(file, np.asanyarray(array), version)
        return path

    @staticmethod
    def example(**features):
        """Each value is a list of bytes, or an array of integers or floats."""
        message = example_pb2.Example()
        for name, values in features.items():
            feature = message.features.feature[name]
            if isinstance(values, list):
                holder = feature.bytes_list
            else:
                holder = feature.int64_list if values.dtype.kind == "i" else feature.float_list
                values = values.tolist()
            holder.SetInParent()
            holder.value.extend(values)
        return message.SerializeToString(deterministic=True)

    @staticmethod
    def framed(payloads):
        def checked(data):
            crc = crc32c(data)
            return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

        return b"".join(checked(struct.pack("<Q", len(each))) + checked(each) for each in payloads)

    def numbered(self, numbers):
        return self.framed(self.example(id=np.array([number])) for number in numbers)

    def tar(self, name, members, **options):
        """Each member is a name and its bytes, or a TarInfo."""
        with tarfile.open(
            path := self.file(name, b""), "w:gz" if name.endswith("gz") else "w", **options
        ) as archive:
            for member in members:
                if isinstance(member, tarfile.TarInfo):
                    archive.addfile(member)
                else:
                    (info := tarfile.TarInfo(member[0])).size = len(member[1])
                    archive.addfile(info, io.BytesIO(member[1]))
        return path

    def video(self, name, shades, size=(8, 6), suffix="png"):
        """Frame i is called `i.png`, and is all of one shade."""
        (folder := self.folder / name).mkdir(parents=True)
        for number, shade in enumerate(shades):
            Image.new("RGB", size, (shade,) * 3).save(folder / f"{number}.{suffix}")
        return folder


@pytest.fixture
def write(tmp_path):
    return Write(tmp_path)


@pytest.fixture
def samples():
    folder = Path(__file__).parents[3] / "shared" / "samples"
    if not folder.is_dir():
        pytest.skip("the real sample files are not in ../shared/samples")
    return folder


@pytest.fixture
def mutants():
    """Seeded damage: bytes changed, dropped or added, or the end cut off."""

    def mutate(data, count, within=None):
        dice = random.Random(0)
        for _ in range(count):
            copy = bytearray(data)
            for _ in range(dice.randint(1, 3)):
                at = dice.randrange(min(within or len(data), len(copy) + 1))
                new = dice.choices([dice.randrange(256), *b"\0\x7f\x80\xff\n(,-19"], k=dice.randrange(3))
                copy[at : at + dice.choice([len(new)] * 6 + [0, 1, len(data)])] = new
            yield bytes(copy)

    return mutate
