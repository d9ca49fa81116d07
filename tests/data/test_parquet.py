import contextlib
import itertools
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.examples import CLASSES, DATA, assert_holds, encode, write_parquet, write_shard
from wdd.data.images.sources.parquet_tables import read_tables
from wdd.errors import InputError

IMAGES, LABELS = DATA["test"]
SHARD = "train-00001-of-00003.parquet"


def with_test_shard(root, images=IMAGES, labels=LABELS, **options):
    write_shard(root / "train.parquet", *DATA["train"], classes=options.pop("train_classes", CLASSES))
    write_shard(root / "test.parquet", images, labels, **options)
    return root


@pytest.mark.parametrize(
    "name",
    [
        "{split}-{shard:05}-of-00003.parquet",
        "plain_text/{split}-{shard:05}-of-00003.parquet",
        "data/{split}-{shard:05}-of-00003-9f{shard}c1.parquet",
        "snapshots/0b27/plain_text/{split}-{from_one}-of-3.PARQUET",
        "default/{split}/{shard:04}.parquet",
        "{split}.parquet/part.{shard}.parquet",
        "{split}.parquet/part-{shard:05}-3fa8-4562-c000.snappy.parquet",
        "my data 猫 [1]/pets_{split}_{from_one}.parquet",
    ],
)
def test_layouts(root, load, name):
    loaded = load(write_parquet(root, name=name))
    assert_holds(loaded)
    assert loaded.classes == CLASSES


def test_shards_are_read_in_the_order_of_their_numbers(root, load):
    for number, (image, label) in enumerate(zip(*DATA["train"], strict=True)):
        write_shard(root / f"train-{number}.parquet", [image], [label])
    write_shard(root / "validation.parquet", IMAGES, LABELS)
    assert_holds(load(root))


@pytest.mark.parametrize(
    ("image", "label"), [("image", "fine_label"), ("Image", "labels"), ("photo", "kind")]
)
def test_column_names(root, load, image, label):
    for split, (images, labels) in DATA.items():
        write_shard(root / f"{split}.parquet", images, labels, image, label, coarse_label=labels // 2)
    assert_holds(load(root))


@pytest.mark.parametrize("named", [False, True])
def test_plain_tables_with_no_metadata(root, load, named):
    root.mkdir()
    for split, (images, labels) in DATA.items():
        column = pa.array([CLASSES[label] for label in labels]).dictionary_encode() if named else labels
        table = pa.table({"image": [encode(image) for image in images], "label": column})
        pq.write_table(table, root / f"{split}.parquet")
    loaded = load(root)
    assert_holds(loaded)
    assert loaded.classes == (CLASSES if named else ["0", "1", "2"])


def test_withheld_test_labels_give_way_to_validation(root, load, refusal):
    with_test_shard(root, labels=[-1] * 6)
    assert "label -1 is out of range" in refusal(root)
    write_shard(root / "validation.parquet", IMAGES, LABELS)
    assert_holds(load(root))


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize("shard", range(3))
def test_missing_shard(root, load, refusal, split, shard):
    load(write_parquet(root))
    (root / f"{split}-{shard:05}-of-00003.parquet").unlink()
    assert f"Shard {shard} is missing beside {root / split}" in refusal(root)


@pytest.mark.parametrize("name", ["{shard:04}.parquet", "part-{shard:05}-3fa8-4562-c000.snappy.parquet"])
@pytest.mark.parametrize("missing", [[0], [1], [0, 1]])
def test_gap_in_shards_that_give_no_total(root, refusal, name, missing):
    write_parquet(root, name="{split}/" + name)
    for shard in missing:
        (root / "train" / name.format(shard=shard)).unlink()
    assert f"Shard {missing[0]} is missing" in refusal(root)


def test_a_number_in_a_lone_files_name_is_no_shard_number(root, load):
    for split, (images, labels) in DATA.items():
        write_shard(root / f"{split}_{len(images)}.parquet", images, labels)
    assert_holds(load(root))


@pytest.mark.parametrize(
    "copy",
    ["train-00001-of-00003 (1).parquet", "train-00003-of-00004.parquet", "train.parquet", "x-train.parquet"],
)
def test_no_shard_is_counted_twice(root, refusal, copy):
    shutil.copy(write_parquet(root) / SHARD, root / copy)
    assert copy in refusal(root)


@pytest.mark.parametrize("other", ["train_10k.parquet", "train/data.parquet"])
def test_a_whole_split_is_not_joined_to_another_copy(root, refusal, other):
    write_shard(with_test_shard(root) / other, *DATA["train"])
    assert "not shards of one series" in refusal(root)


@pytest.mark.parametrize("name", ["train_part2.parquet", "test2.parquet", "train/more/0003.parquet"])
def test_a_file_that_may_be_a_shard_is_not_passed_over(root, refusal, name):
    write_shard(write_parquet(root, name="{split}/{shard:04}.parquet") / name, IMAGES, LABELS)
    assert str(root / name) in refusal(root)


def test_splits_of_two_data_sets_are_not_paired(root, refusal):
    write_shard(root / "cats_train.parquet", *DATA["train"])
    write_shard(root / "dogs_test.parquet", IMAGES, LABELS)
    assert "different data sets" in refusal(root)


def test_other_splits_are_unused(root, load):
    for name in ("train_extra-00000-of-00001", "unlabeled", "latest"):
        write_shard(root / f"{name}.parquet", IMAGES, LABELS)
    assert_holds(load(write_parquet(root)))


@pytest.mark.parametrize("about", ["[]", '{"info": null}', '{"info": {"features": {"label": null}}}'])
def test_metadata_that_declares_nothing(root, load, about):
    for shard in list(with_test_shard(root).iterdir()):
        pq.write_table(pq.read_table(shard).replace_schema_metadata({"huggingface": about}), shard)
    assert load(root).classes == ["0", "1", "2"]


def test_a_blank_name_is_no_class(root, refusal):
    for split in DATA:
        write_shard(root / f"{split}.parquet", IMAGES, [*"aabb", "", " "], classes=None)
    assert "train.parquet, row 4 has no label" in refusal(root)


def test_a_name_that_is_not_declared(root, refusal):
    message = refusal(with_test_shard(root, labels=[*CLASSES, "dog", "ant", "ant"]))
    assert "row 3: label 'dog' is not among the class names" in message


@pytest.mark.parametrize("split", ["train", "test"])
def test_missing_split(root, refusal, split):
    assert "but no" in refusal(write_parquet(root, {split: DATA[split]}))


@pytest.mark.parametrize("keep", [0, 100, -10])
def test_truncated_shard(root, refusal, keep):
    shard = write_parquet(root) / SHARD
    shard.write_bytes(shard.read_bytes()[:keep])
    assert f"{shard} cannot be read as Parquet" in refusal(root)


def test_a_damaged_footer_is_refused_or_harmless(root):
    shard = write_parquet(root) / SHARD
    content = shard.read_bytes()
    footer = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    # The schema, the row counts and the start of the metadata.
    for place, bit in itertools.product(range(footer, footer + 700, 2), (4, 128)):
        shard.write_bytes(content[:place] + bytes([content[place] ^ bit]) + content[place + 1 :])
        with contextlib.suppress(InputError):
            train = read_tables([shard], [[root / "test-00001-of-00003.parquet"]], check=len).train
            assert len(list(train.images())) == len(train.labels) == 4


@pytest.mark.parametrize(("cell", "cause"), [(b"junk", "is corrupt"), (None, "is missing")])
def test_bad_image(root, refusal, cell, cause):
    images = [*IMAGES[:4], cell, IMAGES[5]]
    assert f"test.parquet, row 4 {cause}" in refusal(with_test_shard(root, images))


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        (3, "row 5: label 3 is out of range"),
        (-1, "row 5: label -1 is out of range"),
        (10**15, "is out of range"),
        (None, "row 5 has no label"),
        (1.5, "must be an integer or a name"),
    ],
)
def test_bad_label(root, refusal, last, cause):
    assert cause in refusal(with_test_shard(root, labels=[0, 0, 1, 1, 2, last]))


def test_labels_that_count_from_one(root, refusal):
    data = {split: (images, labels + 1) for split, (images, labels) in DATA.items()}
    assert "label 3 is out of range" in refusal(write_parquet(root, data, classes=None))


def test_empty_class(root, refusal):
    assert "class 'dog' is empty" in refusal(write_parquet(root, classes=[*CLASSES, "dog"]))


def test_classes_that_differ(root, refusal):
    assert "test.parquet: 'dog'" in refusal(with_test_shard(root, classes=["ant", "bee", "dog"]))
    assert "differ in order" in refusal(with_test_shard(root, classes=CLASSES[::-1]))
    unnamed = with_test_shard(root, labels=np.minimum(LABELS, 1), classes=None, train_classes=None)
    assert "train.parquet: 2" in refusal(unnamed)


def test_no_rows(root, refusal):
    assert "test.parquet has no rows" in refusal(with_test_shard(root, [], []))


def test_unknown_columns(root, refusal):
    message = refusal(write_parquet(root, label="kind", classes=None))
    assert "needs a column named label or fine_label or labels, but has img, kind" in message
