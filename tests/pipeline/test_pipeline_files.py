import pytest

import feedline as fl

ops, sources = fl.ops, fl.sources
EVERY_OP = [
    *(ops.RandomResizedCrop(8), ops.Resize((4, 5), interpolation="bicubic"), ops.Resize(4, 9)),
    *(ops.CenterCrop(3), ops.RandomCrop(2, (1, 2)), ops.Crop(0, 1, 2, 3), ops.RandomIoUCrop()),
    *(ops.RandomZoomOut(), ops.Pad(multiple=8), ops.Truncate(5), ops.GaussianBlur(3, 1e-3)),
    *(ops.RandomErasing(), ops.Map("a.b:c", ["x"]), ops.Normalize(0.5, (1, 2, 3), "float16")),
    ops.Views(
        {"no": [ops.RandomApply([ops.ColorJitter(0.4, hue=0.1), ops.RandomGrayscale()])], "b": []}
    ),
    ops.RandomFlip(0),
]
EVERY_SOURCE = [
    *(sources.ImageFolder("a", ["no", "007", "é"]), sources.ImageList("a", "b", True)),
    *(sources.RecordIO("s3://a/b"), sources.Coco("a", "b"), sources.ImageMasks("a", "b", 0)),
    *(sources.TextLines("a", vocabulary="b"), sources.TextLines("a", vocabulary=["1e3"])),
    *(sources.Images("a"), sources.Images(["a/*.jpg", "b"])),
    *(sources.LibSVM("a", 5, False), sources.WebDataset("{0..1}.tar", ["image", "json"])),
    *(
        sources.Parquet("*", ["x"]),
        sources.Dataset("a:b", ragged=["x"], root="c", n=3, deep={"e": [1.0]}),
    ),
]
VERSION_1 = """\
version: 1
source:
  image_folder: {root: data, classes: [no, 007]}
ops:
  - random_resized_crop: {size: 224, scale: [1e-1, 1]}
  - random_flip
"""
JSON = """{"source": {"ImageFolder": {"root": "data", "classes": ["no", "007"]}},
\t"ops": [{"random_resized_crop": {"size": [224], "scale": [0.1, 1]}}, {"random_flip": null}]}"""


def loaded(root, text):
    (root / "p.yaml").write_bytes(text.encode())
    return fl.Pipeline.load(root / "p.yaml")


@pytest.mark.parametrize("name", ["p.yaml", "p.json"])
@pytest.mark.parametrize("source", EVERY_SOURCE)
def test_what_is_saved_loads_the_same(tmp_path, source, name):
    pipeline = fl.Pipeline(source, EVERY_OP)
    pipeline.save(tmp_path / name)
    assert fl.Pipeline.load(tmp_path / name) == pipeline


@pytest.mark.parametrize("text", [VERSION_1, "\ufeff" + VERSION_1.replace("\n", " \r\n\r\n"), JSON])
def test_version_1_as_people_save_it(tmp_path, text):
    source = sources.ImageFolder(tmp_path / "data", ["no", "007"])
    assert loaded(tmp_path, text) == fl.Pipeline(
        source, [ops.RandomResizedCrop(224, (0.1, 1)), ops.RandomFlip()]
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "random_flip",
            "random_filp",
            "line 6: unknown key 'random_filp'; did you mean 'random_flip'",
        ),
        ("scale", "scales", "line 5: unknown key 'scales'; did you mean 'scale'"),
        ("ops:", "opps:", "line 4: .* did you mean 'ops'"),
        ("size: 224", "size: 0", "line 5: RandomResizedCrop: size must be"),
        ("size: 224, ", "", "line 5: .*missing 1 required"),
        ("size: 224", "size: 224, size: 2", "line 5: 'size' is given twice"),
        ("random_flip", "random_flip: {p: }", "line 6: .*it needs a value"),
        ("version: 1", "version: 2", "line 1: .*upgrade"),
        ("224", "[224", "line 5"),
        ("224", "&a [*a]", "holds itself"),
    ],
)
def test_a_mistake_names_its_line(tmp_path, old, new, message):
    with pytest.raises(fl.SpecError, match=message):
        loaded(tmp_path, VERSION_1.replace(old, new))


def test_declarations_as_people_write_them(tmp_path):
    source = sources.Parquet(tmp_path / "a")
    text = "source:\n  parquet: {pattern: a}\n  declare: "
    short = fl.Pipeline(source.declare({"x": "per-box"}), exif=False)
    assert loaded(tmp_path, text + "{x: per_box}\nexif: no") == short
    long = fl.Pipeline(source.declare(classes={"y": ["no", "007"]}, follows={"z": "on"}))
    assert loaded(tmp_path, text + "{classes: {y: [no, 007]}, follows: {z: on}}") == long
    with pytest.raises(fl.SpecError, match=r"line 3: 'x' is declared as 'mast'.*mean 'mask'"):
        loaded(tmp_path, text + "{x: mast}")
    with pytest.raises(fl.SpecError, match="line 3: Normalize: mean is on the 0 to 1 scale"):
        loaded(tmp_path, "source: {parquet: {pattern: a}}\nops:\n- normalize: {mean: 99, std: 9}")
