"""Concurrent and killed writes leave complete files and no temporary ones."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import create_agent, create_cue_task, learn_task

import everlearn as el
from everlearn.core.files import open_atomically, write_atomically

TIMEOUT = 60


@pytest.fixture(scope="module")
def agents():
    agents = [create_agent(seed=seed) for seed in range(2)]
    for agent in agents:
        learn_task(agent, create_cue_task(), 24)
    return agents


def list_suffixes(directory):
    return sorted(path.suffix for path in directory.iterdir())


def load_digest(directory):
    return el.load(directory, "cpu").digest("cue")


def test_threads_that_save_and_load_always_see_a_complete_agent(agents, tmp_path):
    agents[0].save(tmp_path)

    def save_and_load(index):
        agents[index % 2].save(tmp_path)
        return load_digest(tmp_path)

    with ThreadPoolExecutor(4) as pool:
        digests = set(pool.map(save_and_load, range(40)))
    assert digests <= {agent.digest("cue") for agent in agents}
    assert list_suffixes(tmp_path) == [".json", ".safetensors"]


@pytest.mark.parametrize("restores_first_agent", [False, True])
def test_a_load_retries_if_a_save_deletes_its_weights(
    restores_first_agent, agents, tmp_path, monkeypatch
):
    agents[0].save(tmp_path)
    read_bytes = Path.read_bytes

    def save_and_read_bytes(path):
        monkeypatch.undo()
        agents[1].save(tmp_path)
        try:
            return read_bytes(path)
        finally:
            if restores_first_agent:
                agents[0].save(tmp_path)

    monkeypatch.setattr(Path, "read_bytes", save_and_read_bytes)
    assert load_digest(tmp_path) == agents[0 if restores_first_agent else 1].digest("cue")


def test_a_save_removes_the_files_of_a_killed_save_and_no_user_file(agents, tmp_path, monkeypatch):
    directory, snapshots, replace = tmp_path / "agent", [], Path.replace
    agents[0].save(directory)

    def take_snapshots_around_replace(source, target):
        snapshots.append(shutil.copytree(directory, tmp_path / str(len(snapshots))))
        replace(source, target)
        snapshots.append(shutil.copytree(directory, tmp_path / str(len(snapshots))))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", take_snapshots_around_replace)
        agents[1].save(directory)
    user_files = {"weights-0123456789ab.safetensors", "weights-best.safetensors", ".a.1.partial"}
    empty_agent = create_agent()
    empty_agent.save(tmp_path / "expected")
    assert len(snapshots) == 4
    for snapshot in snapshots:
        assert load_digest(snapshot) in {agent.digest("cue") for agent in agents}
        for name in user_files:
            (snapshot / name).write_text("user data")
        empty_agent.save(snapshot)
        expected = {path.name for path in (tmp_path / "expected").iterdir()} | user_files
        assert {path.name for path in snapshot.iterdir()} == expected


@pytest.mark.skipif(os.name != "posix", reason="It needs POSIX permissions.")
def test_loading_writes_nothing_to_a_read_only_directory(agents, tmp_path):
    agents[0].save(tmp_path)
    os.utime(tmp_path, ns=(0, 0))
    tmp_path.chmod(0o500)
    try:
        assert load_digest(tmp_path) == agents[0].digest("cue")
    finally:
        tmp_path.chmod(0o700)
    assert tmp_path.stat().st_mtime_ns == 0  # Permissions do not restrict root.


def test_a_write_removes_the_temporary_files_of_killed_writes_to_its_path_only(tmp_path):
    for name in (".a[1].onnx.123.partial", ".a[1].onnx.lock.partial", ".b.onnx.123.partial"):
        (tmp_path / name).touch()
    write_atomically(tmp_path / "a[1].onnx", b"content")
    assert {path.name for path in tmp_path.iterdir()} == {"a[1].onnx", ".b.onnx.123.partial"}


def test_overlapping_writes_to_one_path_do_not_mix(tmp_path):
    path, barrier = tmp_path / "file", threading.Barrier(4)

    def write_in_chunks(byte):
        barrier.wait(TIMEOUT)
        with open_atomically(path) as file:
            for _ in range(200):
                file.write(bytes([byte]))
                file.flush()
        return path.read_bytes()

    with ThreadPoolExecutor(4) as pool:
        contents = set(pool.map(write_in_chunks, range(4)))
    assert contents <= {bytes([byte]) * 200 for byte in range(4)}
    assert list(tmp_path.iterdir()) == [path]
