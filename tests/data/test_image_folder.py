import numpy as np
import pytest
import torch
from PIL import Image

from rondel.data import DataError, ImageDataset, Loader


def picture(write, name, shade, size=(8, 6)):
    Image.new("RGB", size, (shade,) * 3).save(write.file(name, b""), "PNG")


def test_labels_and_order_are_torchvisions(write, tmp_path, capsys):
    """It sorts by code point, and takes a folder's own files before those of the folders in it."""
    names = ["10/a.png", "2/z.JPEG", "2/sub/a.png", "Zebra/10.png", "Zebra/9.png", "ant/a.png"]
    for shade, name in enumerate(names):
        picture(write, name, shade)
    for stray in "ant/._a.png", "ant/notes.txt", "list.png", ".ipynb_checkpoints/a.png", "bee/Thumbs.db":
        write.file(stray, b"x")
    (tmp_path / "cat").symlink_to(tmp_path / "ant")
    dataset = ImageDataset(tmp_path)
    assert dataset.classes == ["10", "2", "Zebra", "ant", "bee", "cat"] and dataset.class_to_idx["ant"] == 3
    ((pictures, labels),) = Loader(dataset, 7, shuffle=False)
    assert pictures.shape == (7, 3, 6, 8) and pictures[:, 0, 0, 0].tolist() == [0, 1, 2, 3, 4, 5, 5]
    assert (
        labels.tolist()
        == dataset.targets.tolist()
        == [label for _, label in dataset]
        == [0, 1, 1, 2, 2, 3, 5]
    )
    said = capsys.readouterr().err
    assert "still count as classes: bee" in said and "counts them: .ipynb_checkpoints" in said


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_every_format_has_pillows_pixels(write, tmp_path, mode):
    pixels = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 7, 3), np.uint8)).convert(mode)
    paths = [write.file(f"a/1.{suffix}", b"") for suffix in ("bmp", "jpg", "png", "ppm", "tiff", "webp")]
    for path in paths:
        pixels.save(path)
    pixels.save(path := write.file("a/2.jpg", b""), "GIF")  # as in sets that were scraped from the web
    for path, (got, _) in zip([*paths, path], ImageDataset(tmp_path), strict=True):  # noqa: B020
        want = torch.from_numpy(np.array(Image.open(path).convert("RGB"))).permute(2, 0, 1)
        torch.testing.assert_close(got, want, atol=2 * (path.name == "1.jpg"), rtol=0)


def test_faults_are_named_and_a_transform_can_even_out_sizes(write, tmp_path):
    with pytest.raises(DataError, match="No picture in"):
        ImageDataset(tmp_path)
    picture(write, "a/1.png", 1), picture(write, "a/2.png", 2, (5, 5))
    with pytest.raises(DataError, match=r"2\.png has \(3, 5, 5\)\. Resize"):
        list(Loader(ImageDataset(tmp_path), 2, shuffle=False))
    ((pictures, _),) = Loader(ImageDataset(tmp_path, lambda pixels: pixels[:, :4, :4]), 2)
    assert pictures.shape == (2, 3, 4, 4)
    write.file("a/3.png", b"II*\0broken")
    with pytest.raises(DataError, match=r"a/3\.png cannot be decoded"):
        ImageDataset(tmp_path)[2]
    (tmp_path / "a/loop").symlink_to(tmp_path)
    with pytest.raises(DataError, match="loop links to a folder that holds it"):
        ImageDataset(tmp_path)
