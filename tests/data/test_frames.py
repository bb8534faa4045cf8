import io
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from rondel.data import DataError, FrameDataset, Loader, decode_image


def shades(dataset):
    return [(clip[:, 0, 0, 0].tolist(), label) for clip, label in dataset]


def encoded(mode="RGB", kind="JPEG", **options):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 5, 3), np.uint8)
    Image.fromarray(pixels).resize((33, 21)).convert(mode).save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def test_clips_are_consecutive_frames_in_human_order_whatever_lies_beside_them(write, tmp_path, capsys):
    write.video("Run/v", range(100, 104), suffix="PNG")
    write.video("jump/v", range(13)), write.video("jump/short", range(3)), write.video(".cache/v", range(4))
    for stray in "README", "jump/list.txt", "jump/v/Thumbs.db", "jump/v/._0.png", "__MACOSX/jump/v/0.png":
        write.file(stray, b"junk")
    dataset = pickle.loads(pickle.dumps(FrameDataset(tmp_path)))
    assert dataset.classes == ["jump", "Run"] and "jump/short" in capsys.readouterr().err
    assert shades(dataset) == [([*range(at, at + 4)], at // 100) for at in (0, 4, 8, 100)]
    assert (dataset[0][0].shape, dataset[0][0].dtype) == ((4, 3, 6, 8), torch.uint8)
    assert shades(FrameDataset(tmp_path, 11, stride=2)) == [([*range(at, at + 11)], 0) for at in (0, 2)]
    torch.testing.assert_close(list(Loader(dataset, 3, shuffle=False)), list(DataLoader(dataset, 3)))


def test_videos_of_different_sizes_need_a_transform(write, tmp_path):
    write.video("a/v", range(4)), write.video("b/v", range(4), size=(9, 9), suffix="jpg")
    with pytest.raises(
        DataError, match=r"a/v/0.png has shape \(3, 6, 8\), but .*b/v/0.jpg .* in a transform"
    ):
        list(Loader(FrameDataset(tmp_path), 2, shuffle=False))
    ((clips, labels),) = Loader(
        FrameDataset(tmp_path, transform=lambda clip: clip[..., :5, :5]), 2, shuffle=False
    )
    assert clips.shape == (2, 4, 3, 5, 5) and labels.tolist() == [0, 1]


def test_a_damaged_frame_and_a_wrong_layout_are_named(write, tmp_path):
    write.video("a/v", range(3)), write.file("a/v/3.jpg", encoded()[:-40])
    with pytest.raises(DataError, match=r"a/v/3\.jpg cannot be decoded"):
        FrameDataset(tmp_path)[0]
    with pytest.raises(DataError, match="laid out as class/video"):
        FrameDataset(tmp_path / "a")


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("JPEG", mode) for mode in ("RGB", "L", "CMYK")]
    + [("PNG", mode) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")]
    + [("BMP", "RGB"), ("BMP", "L"), ("BMP", "P"), ("WEBP", "RGB"), ("WEBP", "RGBA")],
)
def test_pictures_decode_as_pillow_decodes_them(kind, mode):
    want = np.asarray(Image.open(io.BytesIO(data := encoded(mode, kind))).convert("RGB"))
    np.testing.assert_allclose(decode_image(data).permute(1, 2, 0).int(), want, atol=2 * (mode == "CMYK"))


@pytest.mark.parametrize(
    ("options", "old", "new"),
    [
        ({"progressive": True}, b"\xff\xdb", b"\0\0\xff\xdb"),
        ({"mode": "CMYK"}, b"\xff\xdb", b"\0\0\xff\xdb"),
        ({"mode": "L"}, b"\xff\xd8", b"\xff\xd8\0\0"),
        ({}, b"\xff\xd9", b"\1" * 40 + b"\xff\xd9"),
        ({}, b"JFIF\0\1", b"JFIF\0\2"),
        ({}, b"\x11\0\x3f\0", b"\x11\0\0\0"),
        ({}, b"\xff\xe0\0\x10JFIF\0\1\1\0\0\1\0\1", b"\xff\xee\0\x10Adobe\0\x64\0\0\0\0\7"),
    ],
    ids=["padding", "in CMYK", "at the start", "at the end", "JFIF version", "scan parameters", "Adobe code"],
)
def test_a_harmless_flaw_is_accepted_but_hides_no_missing_end(options, old, new):
    flawed = (clean := encoded(**options)).replace(old, new, 1)
    assert flawed != clean and decode_image(flawed).equal(decode_image(clean))
    with pytest.raises(DataError):
        decode_image(flawed[:-60])


@pytest.mark.parametrize(("progressive", "damage"), [(False, b"\xff\x45"), (True, b"\xff\xc4\0\3\7")])
def test_a_harmless_flaw_hides_no_bad_marker_or_table(progressive, damage):
    with pytest.raises(DataError):
        decode_image(encoded(progressive=progressive)[:-2] + b"\1" * 40 + damage + b"\xff\xd9")


def test_a_jpeg_with_a_hole_in_its_data_is_refused():
    with pytest.raises(DataError, match="Corrupt JPEG data"):
        decode_image((data := encoded())[:-80] + data[-20:])


def test_a_picture_that_claims_a_huge_size_is_refused():
    at = (data := encoded()).index(b"\xff\xc0") + 5
    with pytest.raises(DataError, match="65000x65000 is over the limit"):
        decode_image(data[:at] + (65000).to_bytes(2, "big") * 2 + data[at + 4 :])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP", "WEBP"])
def test_a_picture_cut_anywhere_is_refused(kind):
    data = encoded(kind=kind)
    for length in range(0, len(data) - 20, 7):
        with pytest.raises(DataError):
            decode_image(data[:length])


def test_no_folder_shifts_the_labels_in_silence(write, tmp_path, capsys):
    write.video("walk/v", range(4))
    for stray in "$RECYCLE.BIN/a", "__pycache__/a.pyc", "lost+found/a", "annotations/a.txt":
        write.file(stray, b"junk")
    assert FrameDataset(tmp_path).classes == ["annotations", "walk"]
    assert "still count as classes: annotations" in capsys.readouterr().err


@pytest.mark.parametrize(("height", "refused"), [(16384, False), (16385, True)])
def test_the_limit_of_pixels_is_the_stated_one(height, refused):
    """The file is too short for its size, which is the fault that shows once the limit has let it pass."""
    data = encoded(kind="BMP")
    with pytest.raises(DataError) as caught:
        decode_image(data[:18] + (16384).to_bytes(4, "little") + height.to_bytes(4, "little") + data[26:])
    assert ("over the limit" in str(caught.value)) == refused


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP", "WEBP"])
def test_a_damaged_header_is_an_error_or_a_picture(kind, mutants):
    refused = 0
    for data in mutants(encoded(kind=kind), 100, within=60):
        try:
            assert len(decode_image(data)) == 3
        except DataError:
            refused += 1
    assert refused
