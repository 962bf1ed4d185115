"""Weights and adapters are known by their bytes, and blocks under earlier keys still hit."""

import os
import random
import shutil
import threading
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest
from conftest import Store, eventually
from engine import Lora, Start, prompt
from test_engine import write_adapter

from stoker_vllm import contents, weights
from stoker_vllm.client import Hello, Kind, Session
from stoker_vllm.keys import Chain, digest
from stoker_vllm.messages import Part
from stoker_vllm.replicas import arrange
from stoker_vllm.weights import Adapters, read_model

FILES = "a.safetensors", "b.safetensors", "config.json", "hf_quant_config.json", "encoder/model.safetensors"


def write(folder: Path, *names: str) -> Path:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(random.Random(name).randbytes(1000))
    return folder


def flip(file: Path, at: int) -> None:
    """Changes one byte, and neither the size nor the times that can be set."""
    time.sleep(weights.TICK_SECONDS)
    stat, data = file.stat(), bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def identity(path: Path, cache: Path | None = None, code: bool = False) -> bytes:
    return read_model(str(path), time.time() + 1, cache, code)


@pytest.fixture
def model(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    monkeypatch.setattr(contents, "PIECE_BYTES", 300)
    monkeypatch.setattr(contents, "READ_BYTES", 128)
    return write(tmp_path / "models" / "one", *FILES)


@pytest.fixture
def pieces(monkeypatch: pytest.MonkeyPatch) -> list[str]:
    """Has the name of a file for each piece of it that is read."""
    names, hash_piece = [], contents._hash_piece

    def noted(path: Path, *rest: Any) -> bytes:
        names.append(path.name)
        return hash_piece(path, *rest)

    monkeypatch.setattr(contents, "_hash_piece", noted)
    return names


def test_copies_agree_whatever_lies_beside_them(model: Path, tmp_path: Path) -> None:
    copy = write(tmp_path / "two", *reversed(FILES), "README.md", ".gitattributes", "download.py", "notes")
    write(
        copy,
        ".git/x.bin",
        ".cache/a.safetensors",
        "._a.safetensors",
        "original/model.pth",
        "logs/config.json",
    )
    write(copy, "tokenizer.json", "tokenizer_config.json", "generation_config.json", "training_args.bin")
    write(copy, "checkpoint-500/a.safetensors", "configuration.json", "b.safetensors.incomplete")
    (copy / "a.safetensors").rename(tmp_path / "blob")
    (copy / "a.safetensors").symlink_to(tmp_path / "blob")
    (tmp_path / "latest").symlink_to(copy)
    assert identity(model) == identity(copy) == identity(tmp_path / "latest")
    assert identity(model / "a.safetensors") == identity(tmp_path / "blob") != identity(model / FILES[1])
    assert identity(model, code=True) != identity(copy, code=True)


def test_one_byte_anywhere_tells_weights_apart(model: Path, tmp_path: Path) -> None:
    seen = [identity(model, tmp_path / "cache")]
    for name, at in [*((name, 500) for name in FILES), *((FILES[0], at) for at in (0, 128, 299, 300, 999))]:
        flip(model / name, at)
        seen.append(identity(model, tmp_path / "cache"))
    (model / "b.safetensors").rename(model / "c.safetensors")
    assert len({*seen, identity(model)}) == len(seen) + 1


def test_only_changed_files_are_read_again(model: Path, tmp_path: Path, pieces: list[str]) -> None:
    cache = tmp_path / "absent" / "cache"
    identity(model, cache)
    flip(model / "b.safetensors", 0)
    pieces.clear()
    assert identity(model, cache) == identity(model, cache)
    assert pieces == ["b.safetensors"] * 4


def test_engines_that_start_together_read_once(model: Path, tmp_path: Path, pieces: list[str]) -> None:
    engines = [contents.in_background(lambda: identity(model, tmp_path / "cache")) for _ in range(4)]
    assert len({engine.result() for engine in engines}) == 1
    assert len(pieces) == 4 * len(FILES)


@pytest.mark.parametrize("damage", [b"", bytes(130), b"\xff", b"0" * 64 + b" " + b"0" * 64])
def test_a_bad_cache_changes_no_digest(model: Path, tmp_path: Path, damage: bytes) -> None:
    want = identity(model, tmp_path / "cache")
    for file in (tmp_path / "cache").iterdir():
        file.write_bytes(damage)
    assert identity(model, tmp_path / "cache") == want
    assert identity(model, model / "config.json" / "unwritable") == want


def test_the_cache_is_bounded(model: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(contents, "MAX_CACHED", 3)
    identity(model, tmp_path / "cache")
    assert len(list((tmp_path / "cache").iterdir())) == 3


@pytest.mark.parametrize("change", ["a.safetensors", "encoder/model.safetensors", "the parent"])
def test_files_that_the_engine_may_not_have_loaded_are_not_named(model: Path, change: str) -> None:
    time.sleep(weights.TICK_SECONDS)
    started = time.time()
    time.sleep(weights.TICK_SECONDS)
    write(model.parent, "another/model.safetensors")
    assert read_model(str(model), started, None)
    if change in FILES:
        flip(model / change, 0)
    else:
        time.sleep(weights.TICK_SECONDS)
        model = model.parent.rename(model.parent.with_name("live")) / model.name
    with pytest.raises(OSError, match="changed after the engine started"):
        read_model(str(model), started, None)


def test_a_file_that_changes_while_it_is_read_is_not_named(
    model: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    hash_piece = contents._hash_piece

    def racing(path: Path, stat: os.stat_result, start: int) -> bytes:
        if (path.name, start) == ("b.safetensors", 600):
            flip(path, 0)
        return hash_piece(path, stat, start)

    monkeypatch.setattr(contents, "_hash_piece", racing)
    with pytest.raises(OSError, match="b.safetensors has changed"):
        identity(model)


def test_a_part_of_a_model_is_not_named(tmp_path: Path) -> None:
    with pytest.raises(OSError, match="no file of weights"):
        identity(write(tmp_path, "config.json", "weights.unknown"))
    with pytest.raises(OSError, match="only a part"):
        identity(write(tmp_path, "m-00001-of-00002.gguf") / "m-00001-of-00002.gguf")


def test_copies_of_an_adapter_share_blocks(store: Store, start: Start, tmp_path: Path) -> None:
    here, there, other = (
        write_adapter(tmp_path / name, text) for name, text in zip("abc", "112", strict=True)
    )
    write(Path(there), "README.md", "optimizer.pt")
    time.sleep(weights.TICK_SECONDS)
    store.start()
    start().run(prompt(lora_request=Lora("X", here)))
    assert start().run(prompt(lora_request=Lora("X", there, 7))) == 8
    assert start().run(prompt(lora_request=Lora("X", there), cache_salt="s")) == 0
    assert start().run(prompt(lora_request=Lora("X", other))) == 0


def test_an_adapter_newer_than_the_engine_shares_once_the_ranks_have_read_it(
    store: Store, start: Start, tmp_path: Path
) -> None:
    store.start()
    engines = [start() for _ in range(3)]
    loras = [Lora("X", write_adapter(tmp_path / name, "1")) for name in "abc"]
    for engine, lora in zip(engines[:2], loras, strict=False):
        engine.read_adapter(lora)
    assert [e.run(prompt(lora_request=lora)) for e, lora in zip(engines, loras, strict=True)] == [0, 8, 0]


def test_a_slow_adapter_holds_up_neither_steps_nor_its_requests(
    store: Store, start: Start, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    lora = Lora("X", write_adapter(tmp_path / "x", "1"))
    copy = Lora("X", str(shutil.copytree(lora.lora_path, tmp_path / "copy")))
    time.sleep(weights.TICK_SECONDS)
    store.start()
    start().run(prompt(lora_request=lora))
    read, disk = contents.read, threading.Event()
    monkeypatch.setattr(contents, "read", lambda *arguments: disk.wait(60) and read(*arguments))
    engine = start()
    engine.waiting += [waits := prompt(lora_request=copy), plain := prompt()]
    engine.until(lambda: plain.ended)
    monkeypatch.setattr(weights, "HASH_SECONDS", 0)
    assert start().run(prompt(lora_request=copy)) == 0
    disk.set()
    engine.drain()
    assert waits.loaded == 8


def test_released_blocks_hit_until_the_store_has_none(
    store: Store, start: Start, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    kinds: list[dict[str, Any]] = [{}, {"lora_request": Lora("X", write_adapter(tmp_path, "1"))}]
    store.start()
    released = start(released=True)
    for kind in kinds:
        released.run(prompt(**kind))
    released.close()
    engine = start()
    assert engine.run(prompt(cache_salt="s")) == 0
    assert [engine.run(prompt(9, **kind)) for kind in kinds * 2] == [8, 8, 9, 9]

    lookups, lookup = [], Session.lookup

    def counted(session: Session, keys: list[bytes]) -> object:
        lookups.append(keys)
        return lookup(session, keys)

    def cost() -> int:
        lookups.clear()
        engine.run(prompt())
        return len(lookups)

    monkeypatch.setattr(Session, "lookup", counted)
    assert cost() == 2
    eventually(lambda: store.blocks("active") == 0)
    store.reset()
    eventually(lambda: cost() == 1)


def test_both_released_forms_of_replicas_hit(store: Store, start: Start) -> None:
    store.start()
    start(ranks=2, replicas=2, released=True, share_replicas=False).run(prompt(start=100))
    start(ranks=2, replicas=2, released=True).run(prompt(start=200))
    engine = start(ranks=2, replicas=2)
    assert [engine.run(prompt(start=first)) for first in (100, 200)] == [8, 8]


@pytest.mark.parametrize("updated", [False, True])
def test_an_engine_uses_the_store_while_its_weights_are_hashed(
    store: Store, start: Start, updated: bool
) -> None:
    store.start()
    start().run(prompt(start=100))
    engine = start(released=True)
    assert [engine.run(prompt(start=first)) for first in (100, 0, 0)] == [0, 0, 8]
    if updated:
        engine.scheduler.weights_changed()
    engine.waiting.append(running := prompt(30, start=300))
    engine.until(lambda: running.num_computed_tokens)
    contents.in_background(lambda: engine.scheduler.share(engine.hello)).result()
    engine.drain()
    assert [engine.run(prompt(start=first)) for first in (0, 200)] == [0 if updated else 8, 0]
    assert start().run(prompt(start=200)) == (0 if updated else 8)
    eventually(lambda: store.blocks("active") == 0)


def test_released_values(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """The code of versions 0.1 and 0.2 gave these. test_tensors.py has the namespace."""
    lora, stat = Lora("X", write_adapter(tmp_path, "1")), Path.stat
    times = {"st_size": 1, "st_mtime_ns": 2, "st_ctime_ns": 3, "st_ctime": 0.5}
    with monkeypatch.context() as patch:
        patch.setattr(Path, "stat", lambda *a, **k: SimpleNamespace(st_mode=stat(*a, **k).st_mode, **times))
        adapter = Adapters(time.time() + 1).identify(lora).hex()
    assert adapter == "6ad49f45bbdc45f9902e427ff7b0a155714ac78cb95a6dace1257ded090c5f71"
    for files, name, salt, key in (
        ("", "", "", "c48d321de6d03f7e822782ee4eb357e6"),
        ("", "", "s", "67a0361262f269762e9a64065025ad0e"),
        (adapter, "X", "", "c1e6878d803eab94fea83ea5dec72aa8"),
    ):
        assert Chain(digest(f"{1:032x}", files), 4, range(9), name, salt).keys(2)[1].hex() == key

    apart, once = Kind("1" * 32, 60), Kind("ddc3760bd44d5280236d9a680fbc674e", 30)
    parts = {(stage, rank): Part(10 * (stage + 1), "", "", 2) for stage in (0, 1) for rank in (0, 1)}
    hello = Hello("", "", "", 0, 16, 60, "0" * 32, (apart,))
    assert arrange(hello, parts)[0].earlier == (once, apart)
    unhashed, _ = arrange(replace(hello, namespace=apart.namespace), parts)
    assert (unhashed.namespace, unhashed.earlier) == (once.namespace, (apart,))


def test_the_digest_of_a_model_is_fixed(tmp_path: Path) -> None:
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate((64 << 20) + 1)
    assert identity(tmp_path).hex() == "16cbe1df51db13fc1e83444388b46901a13deac96a5f95b2631ca36dfe141479"
