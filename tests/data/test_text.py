import hashlib
import json
import sys

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.data.examples import write
from wdd.data import Place, TextData, TextSettings, load_data, memory, text
from wdd.data.settings import NAMED_TEXTS
from wdd.errors import InputError

VERSE = "".join(f"Vers {number}: Où est le 猫? 🐈\n" for number in range(40))


@pytest.fixture
def load():
    return lambda source, facts=None, **settings: load_data(
        TextSettings(str(source), **{"context": 8, **settings}), facts
    )


@pytest.fixture
def verse(root):
    return write(root / "verse.txt", VERSE.encode())


def write_tokens(folder, train=range(100), val=range(100, 130), dtype="<u2"):
    for name, tokens in (("train", train), ("val", val)):
        write(folder / f"{name}.bin", np.array(tokens, dtype).tobytes())
    return folder


def counting(train, held_out, **settings):
    """A text in which each token is its own position."""
    parts = (text.Tokens(np.arange(size), "", 0, size - 1) for size in (train, held_out))
    return TextData(TextSettings(**settings), *parts, None, max(train, held_out))


def test_characters_are_tokens_and_the_last_tenth_is_held_out(verse, load):
    data, cut = load(verse), int(0.9 * len(VERSE))
    assert list(data.vocabulary) == sorted(set(VERSE))
    assert (data.num_outputs, data.batches_per_epoch) == (len(set(VERSE)), None)
    spelled = [
        "".join(data.vocabulary[token] for token in part.values) for part in (data.train, data.held_out)
    ]
    assert spelled == [VERSE[:cut], VERSE[cut:]]
    assert json.loads(json.dumps(data.facts)) == data.facts


@pytest.mark.parametrize(
    "saved",
    ["\ufeff" + VERSE, VERSE.replace("\n", "\r\n"), VERSE.replace("\n", "\r"), VERSE.replace("ù", "u\u0300")],
)
def test_a_byte_order_mark_line_endings_and_split_accents_change_nothing(verse, load, saved):
    assert load(write(verse.with_name("saved"), saved.encode())).fingerprint == load(verse).fingerprint


def test_the_fingerprint_follows_the_tokens_in_either_form(verse, root, load):
    data = load(verse)
    train, held_out = data.train.values, data.held_out.values
    assert load(write_tokens(root, train, held_out), train_size=20).fingerprint == data.fingerprint
    assert load(write_tokens(root, train, held_out[::-1])).fingerprint != data.fingerprint
    assert load(write_tokens(root, train[::-1], held_out)).fingerprint != data.fingerprint


def test_windows_start_anywhere_in_the_share_of_the_text_that_is_taken():
    data = counting(100, 30, context=4, batch_size=50, train_size=10)
    batches = [data.train_batches(0, Place()).batch(0, step) for step in range(4)]
    for inputs, targets, share in batches:
        assert (inputs.dtype, inputs.shape, share) == (torch.int64, (50, 4), 1.0)
        assert torch.equal(inputs, inputs[:, :1] + torch.arange(4))
        assert torch.equal(targets, inputs + 1)
    assert torch.cat([batch.inputs[:, 0] for batch in batches]).unique().tolist() == list(range(6))
    assert "90 training tokens" in data.summary["left out"]


def test_a_batch_depends_on_the_seed_and_the_step_alone():
    data = counting(10_000, 100)
    first, second, other = (data.train_batches(seed, Place()) for seed in (0, 0, 1))
    seen = [first.batch(0, step).inputs for step in range(3)]
    assert torch.equal(second.batch(0, 2).inputs, seen[2])
    assert len({tuple(inputs[:, 0].tolist()) for inputs in [*seen, other.batch(0, 0).inputs]}) == 4


@given(world_size=st.integers(1, 5), spare=st.integers(0, 7))
def test_ranks_share_the_one_devices_batch(world_size, spare):
    data = counting(1000, 100, batch_size=world_size + spare)
    whole = data.train_batches(3, Place()).batch(0, 7)
    parts = [data.train_batches(3, Place(rank, world_size)).batch(0, 7) for rank in range(world_size)]
    assert torch.equal(torch.cat([part.inputs for part in parts]), whole.inputs)
    means = [part.inputs.double().mean() * part.share for part in parts]
    assert np.mean(means) == pytest.approx(whole.inputs.double().mean())
    with pytest.raises(InputError, match="Give at least"):
        data.train_batches(3, Place(0, world_size + spare + 1))


@given(length=st.integers(10, 200), context=st.integers(1, 9), world_size=st.integers(1, 4))
def test_each_held_out_token_is_scored_once_as_far_as_whole_windows_reach(length, context, world_size):
    data = counting(100, length, context=context, batch_size=3)
    ranks = [data.held_out_batches(Place(rank, world_size)) for rank in range(world_size)]
    scored = sorted(torch.cat([batch.targets.flatten() for batches in ranks for batch in batches]).tolist())
    assert scored == list(range(1, len(scored) + 1))
    assert length - 1 - context < len(scored) == data.held_out_sizes["test"] * context
    assert {len(list(batches)) for batches in ranks} == {len(ranks[0])}


def test_a_large_held_out_text_is_scored_in_windows_spread_over_all_of_it():
    data = counting(100, 1001, context=10, test_size=45)
    [batch] = data.held_out_batches(Place())
    assert batch.inputs[:, 0].tolist() == [0, 250, 500, 750]
    assert "961 held-out tokens" in data.summary["left out"]


@pytest.mark.gpu
def test_cuda_gets_the_cpus_batches_without_waiting():
    data = counting(1000, 100)
    torch.cuda.set_sync_debug_mode("error")
    try:
        batch = data.train_batches(0, Place(device=torch.device("cuda"))).batch(0, 0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert batch.inputs.is_cuda
    assert torch.equal(batch.targets.cpu(), data.train_batches(0, Place()).batch(0, 0).targets)


def test_token_files_are_read_through_once(root, load, monkeypatch, cache):
    first = load(write_tokens(root))
    assert (first.num_outputs, load(root, vocab_size=192).num_outputs) == (130, 192)
    with monkeypatch.context() as patch:
        patch.delattr(text, "_scan")
        assert load(root).fingerprint == first.fingerprint
    for entry in cache.rglob("*.json"):
        entry.write_bytes(entry.read_bytes()[:20])
    assert load(root).fingerprint == first.fingerprint


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of resident pages")
def test_reading_all_over_a_token_file_holds_none_of_it_in_memory(root, load):
    data = load(write_tokens(root, np.resize(np.arange(100, dtype="<u2"), 2**24)), batch_size=500)
    before = psutil.Process().memory_info().rss
    for step in range(3):
        data.train_batches(0, Place()).batch(0, step)
    assert psutil.Process().memory_info().rss - before < data.train.values.nbytes / 4


def test_a_runs_vocabulary_is_kept_for_another_text(verse, root, load, refusal):
    facts = load(verse).facts
    data = load(write(root / "other", ("est le " * 30).encode()), facts)
    assert data.num_outputs == len(set(VERSE))
    assert "".join(facts["vocabulary"][token] for token in data.train.values[:6]) == "est le"
    assert "outside the run's vocabulary: 'Zz'" in refusal(write(root / "other", b"Zz" * 99), facts=facts)
    assert "token 129, which is outside" in refusal(write_tokens(root), facts=facts)
    assert "trained on prepared tokens" in refusal(verse, facts=load(root).facts)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf", "is empty"),
        (b"a", "its training part has 0 tokens"),
        (b"ab" * 40, "its held-out part has 8 tokens, and --data.context 8 needs 9"),
        (b"\n" * 200, "is blank"),
        (b"a" * 200 + b"\n", "is blank"),
        ("café au lait".encode("latin-1") * 20, "is not UTF-8 text"),
        (VERSE.encode("utf-16"), "is not UTF-8 text"),
        ("plain words".encode("utf-16-le") * 20, "is not UTF-8 text"),
        (np.arange(100, dtype="<u2").tobytes(), "give the folder that holds train.bin"),
    ],
)
def test_a_file_that_is_no_usable_text(root, refusal, content, message):
    assert message in refusal(write(root / "text", content))


@pytest.mark.parametrize(
    ("files", "settings", "message"),
    [
        ({"val": []}, {}, "val.bin is empty"),
        ({"val": range(8)}, {}, "too short"),
        ({"val": range(100)}, {}, "the held-out text is the training text"),
        ({"train": range(99), "dtype": "u1"}, {}, "train.bin is cut short"),
        ({"train": range(100_000, 100_200), "dtype": "<u4"}, {}, "32-bit or 64-bit"),
        ({"dtype": "<i8"}, {}, "32-bit or 64-bit"),
        ({"train": [*range(27)] * 4, "dtype": "<i4"}, {}, "train.bin seems to hold 32-bit"),
        ({"train": [7] * 200}, {}, "is blank"),
        ({}, {"vocab_size": 129}, "token 129, which is outside a vocabulary of 129"),
        ({}, {"train_size": 101}, "only 100 training tokens"),
    ],
)
def test_token_files_that_cannot_be_used(root, refusal, files, settings, message):
    assert message in refusal(write_tokens(root, **files), **settings)


def test_what_is_no_text_source(root, verse, refusal, monkeypatch):
    for source in (root, root / "missing.txt", "cifar10"):
        assert "not a text file, a folder with train.bin and val.bin, or one of shakespeare" in refusal(
            source
        )
    monkeypatch.setattr(memory, "free_memory", lambda device: 1000)
    assert "Prepare it as train.bin" in refusal(verse)


@pytest.mark.parametrize(
    ("field", "value"),
    [("context", 0), ("batch_size", None), ("train_size", 64), ("test_size", 63), ("source", "a\0b")],
)
def test_settings_out_of_range(field, value):
    with pytest.raises(InputError, match=f"--data.{field} "):
        TextSettings(**{field: value})


def test_a_named_text_is_downloaded_once_and_checked(server, load, refusal, monkeypatch, cache):
    checksum = hashlib.sha256(VERSE.encode()).hexdigest()
    monkeypatch.setitem(NAMED_TEXTS, "shakespeare", (server.url + "input.txt", checksum))
    assert "--data.source FILE" in refusal("shakespeare")
    write(server.folder / "input.txt", VERSE.encode()[:-1])
    assert "published checksum" in refusal("shakespeare")
    write(server.folder / "input.txt", VERSE.encode())
    fingerprint = load("shakespeare").fingerprint
    assert (load("shakespeare").fingerprint, len(server.fetched)) == (fingerprint, 3)
    write(cache / "downloads/shakespeare/input.txt", b"damaged" * 99)
    assert (load("shakespeare").fingerprint, len(server.fetched)) == (fingerprint, 4)
