import errno
import io
import multiprocessing
import os
import shutil
import subprocess
import sys
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest

import wdd.data.images.cache
import wdd.data.images.decode
from tests.data.examples import (
    DATA,
    assert_holds,
    encode,
    random_data,
    random_split,
    write,
    write_cifar,
    write_folders,
    write_parquet,
)
from wdd.data import memory


@pytest.fixture
def decodings(tmp_path, monkeypatch):
    """Count the decodings, in this process and those forked from it."""
    tally, decode = write(tmp_path / "tally", b""), wdd.data.images.decode.decode

    def counted(*arguments):
        with tally.open("a") as file:
            file.write("|")
        return decode(*arguments)

    monkeypatch.setattr(wdd.data.images.decode, "decode", counted)
    return lambda: tally.stat().st_size


def test_decoded_once_whatever_the_subset_or_the_paths_spelling(root, load, decodings, monkeypatch):
    load(write_folders(root), train_size=3)
    write(root / "lightning_logs/version_0/config.yaml", b"")
    monkeypatch.chdir(root)
    assert_holds(load(".", flip=True))
    assert decodings() == 1


def test_settings_import_no_torch_and_a_cached_load_no_decoder(root, load):
    load("digits"), load(write_parquet(root))
    script = (
        "import sys; from wdd.data import ImageSettings, steps_per_epoch\n"
        "assert 'torch' not in sys.modules; from wdd.data import load_images\n"
        "for source in sys.argv[1:]: load_images(ImageSettings(source))\n"
        "print({'PIL', 'pyarrow', 'sklearn', 'torchvision', 'lightning'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, "digits", root], text=True) == "set()\n"


def test_new_content_with_the_old_size_and_date_is_noticed(root, load, cache):
    first, second = DATA["train"][0][:2]
    path = write(write_folders(root) / "train/ant/0000.png", encode(first, "BMP"))
    before, stat = load(root), path.stat()
    path.write_bytes(encode(second, "BMP"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = load(root)
    np.testing.assert_array_equal(after.train.images[0], second)
    assert after.fingerprint != before.fingerprint
    assert len(list(cache.rglob("*.pt"))) == 1
    assert_holds(before)


def test_a_link_that_is_pointed_at_a_file_of_the_same_size_and_times(root, load, tmp_path, monkeypatch):
    images = DATA["train"][0][:2]
    targets = [write(tmp_path / f"{place}.bmp", encode(image, "BMP")) for place, image in enumerate(images)]
    link, stat = write_folders(root) / "train/ant/0000.png", os.stat

    def in_one_tick(path, **how):
        return stat(
            targets[0] if str(path) == str(link) and how.get("follow_symlinks", True) else path, **how
        )

    monkeypatch.setattr(os, "stat", in_one_tick)
    for target, image in zip(targets, images, strict=True):
        link.unlink()
        link.symlink_to(target)
        np.testing.assert_array_equal(load(root).train.images[0], image)


def test_added_removed_and_renamed_files_are_noticed(root, load):
    load(write_folders(root))
    shutil.copy(root / "train/ant/0000.png", root / "train/ant/new.png")
    assert len(load(root).train) == 13
    (root / "train/ant/new.png").unlink()
    assert_holds(load(root))
    for split in DATA:
        (root / split / "cat").rename(root / split / "cow")
    assert load(root).classes == ["ant", "bee", "cow"]


def test_a_fresh_copy_of_the_source_leaves_the_mapped_file_in_place(root, load, cache):
    load(write_parquet(root))
    [pixels] = cache.rglob("*.pt")
    written = pixels.stat().st_ctime_ns
    assert_holds(load(write_parquet(root)))
    assert pixels.stat().st_ctime_ns == written


def test_a_source_that_changes_while_it_is_read(root, refusal, monkeypatch, cache):
    decode = wdd.data.images.decode.decode

    def decode_beside_a_copy(*arguments):
        write(root / "train/ant/late.png", encode(DATA["train"][0][0]))
        return decode(*arguments)

    monkeypatch.setattr(wdd.data.images.decode, "decode", decode_beside_a_copy)
    assert "changed while it was being read" in refusal(write_folders(root))
    assert not list(cache.rglob("*.pt"))


def test_writing_to_loaded_images_leaves_the_cache_alone(root, load):
    load(write_folders(root)).train.images.zero_()
    assert_holds(load(root))


@pytest.mark.parametrize("pattern", ["*.pt", "*.json"])
@pytest.mark.parametrize("keep", [0, 20, -20])
def test_a_truncated_cache_is_rebuilt(root, load, cache, decodings, pattern, keep):
    load(write_folders(root))
    [file] = cache.rglob(pattern)
    file.write_bytes(file.read_bytes()[:keep])
    assert_holds(load(root))
    assert_holds(load(root))
    assert decodings() == 2


@pytest.mark.parametrize("place", [0.0, 0.5])
def test_a_cache_that_is_damaged_in_place_is_rebuilt(root, load, cache, decodings, place):
    data = random_data(shape=(40, 40, 3))
    load(write_folders(root, data))
    [pixels] = cache.rglob("*.pt")
    with pixels.open("r+b") as file:
        file.seek(int(place * pixels.stat().st_size))
        file.write(bytes(4000))
    assert_holds(load(root), data)
    assert_holds(load(root), data)
    assert decodings() == 2


def test_a_disk_that_fills_leaves_nothing_half_written(root, load, refusal, monkeypatch, cache):
    replacing = wdd.data.images.cache.replacing

    class SmallDisk(io.BytesIO):
        def write(self, content):
            if self.tell() + len(content) > 1500:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(content)

    @contextmanager
    def on_a_small_disk(path):
        with replacing(path):
            yield SmallDisk()

    with monkeypatch.context() as patch:
        patch.setattr(wdd.data.images.cache, "replacing", on_a_small_disk)
        assert "No space left on device.\nGive another folder with --data.cache_dir" in refusal(
            write_folders(root)
        )
    assert {path.name for path in cache.rglob("*") if path.is_file()} <= {"lock"}
    assert_holds(load(root))


def test_the_flag_wins_over_the_variable(root, load, refusal, cache, tmp_path):
    load(write_folders(root), cache_dir=str(tmp_path / "chosen"))
    assert list((tmp_path / "chosen").rglob("*.pt"))
    assert not cache.exists()
    assert "Cannot write the data cache" in refusal(root, cache_dir=str(write(tmp_path / "file", b"")))
    assert "Cannot write the data cache" in refusal(root, cache_dir=str(tmp_path / os.fsdecode(b"caf\xe9")))


def test_a_tilde_that_names_no_user_is_a_plain_name_as_in_a_shell(root, load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    load(write_folders(root), cache_dir="~no-such-user")
    assert list((tmp_path / "~no-such-user").rglob("*.pt"))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_eight_processes_share_one_download_and_one_decoding(server, load, monkeypatch, cache, decodings):
    data = random_data(shape=(32, 32, 3))
    write_cifar(server.folder, data, monkeypatch)
    context = multiprocessing.get_context("fork")
    start = context.Barrier(8)

    def job():
        start.wait()
        assert_holds(load("cifar10"), data)

    jobs = [context.Process(target=job, daemon=True) for _ in range(8)]
    for process in jobs:
        process.start()
    for process in jobs:
        process.join(60)
    assert [process.exitcode for process in jobs] == [0] * 8
    assert (len(server.fetched), decodings(), len(list(cache.rglob("*.pt")))) == (1, 1, 1)


def test_decoding_holds_one_copy_of_the_pixels(root, load):
    data = {"train": random_split(1500, (48, 48, 3)), "test": random_split(6, (48, 48, 3), seed=1)}
    load(write_parquet(root / "imports"))
    write_parquet(root / "large", data)
    tracemalloc.start()
    load(root / "large")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.5 * data["train"][0].nbytes


def test_too_large_for_the_host_is_refused_before_decoding(root, refusal, monkeypatch):
    monkeypatch.delattr(wdd.data.images.decode, "read_pixels")
    message = refusal(write_parquet(root), image_size=1_000_000)
    assert "(18 images of 1000000×1000000), decoded, takes 54.0 TB" in message
    assert "--data.image_size" in message


def test_too_large_for_the_disk_is_refused_before_decoding(root, refusal, monkeypatch):
    monkeypatch.delattr(wdd.data.images.decode, "read_pixels")
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "take 2.6 kB, but" in refusal(write_parquet(root))


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/job/memory.limit_in_bytes")],
)
def test_a_jobs_memory_limit_counts_also_when_the_data_is_cached(
    root, load, refusal, tmp_path, monkeypatch, line, file
):
    load(write_parquet(root))
    monkeypatch.setattr(memory, "_OWN_CGROUPS", write(tmp_path / "own", f"3:cpu:/\n{line}\n".encode()))
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path / "groups")
    write(tmp_path / "groups/job/step/memory.max", b"max\n")
    write(tmp_path / "groups" / file, b"2000\n")
    assert "decoded, takes 2.6 kB, but this host has 2.0 kB" in refusal(root)
