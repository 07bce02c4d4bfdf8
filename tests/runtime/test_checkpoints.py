import json
import shutil

import jax
import numpy as np
import pytest

from t5x_like.config.run import CheckpointConfig
from t5x_like.errors import UserError
from t5x_like.runtime import checkpoints
from t5x_like.runtime.checksums import checksum
from t5x_like.runtime.mesh import batch_sharding, make_mesh
from t5x_like.runtime.run_folder import RunFolder

# Random bits do not compress, so they lie in the checkpoint's files as they are.
VALUES = np.random.default_rng(0).integers(0, 2**32, (8, 512), np.uint32)


def test_the_checksum_is_the_stored_formula_on_any_mesh():
    expected = 0
    for (row, column), word in np.ndenumerate(VALUES):
        for place in (row, column):
            word = (int(word) + place) * 0x9E3779B1 % 2**32
            word ^= word >> 15
        expected += word
    for spec in ("data=1", "data=2,fsdp=4"):
        assert int(checksum(jax.device_put(VALUES, batch_sharding(make_mesh(spec))))) == expected % 2**32
    assert checksum(VALUES[::-1]) != checksum(VALUES)


@pytest.fixture
def saved(tmp_path):
    run, parts = RunFolder(tmp_path), {"params": {"w": jax.numpy.asarray(VALUES)}}
    with checkpoints.writer(run, CheckpointConfig()) as saver:
        saver.save(1, parts)
    return run, parts


def test_a_flipped_bit_that_orbax_reads_without_complaint_is_refused(saved):
    run, parts = saved
    (file,) = [f for f in run.checkpoints.rglob("*") if f.is_file() and VALUES[3].tobytes() in f.read_bytes()]
    file.write_bytes(file.read_bytes().replace(VALUES[3, :2].tobytes(), (VALUES[3, :2] ^ np.uint32([1, 0])).tobytes()))
    with pytest.raises(UserError, match="the checksum of its params has changed"):
        checkpoints.restore(run, 1, parts)

    about = run.checkpoints / "1/_CHECKPOINT_METADATA"  # As a checkpoint that has no checksums.
    about.write_text(json.dumps(json.loads(about.read_text()) | {"custom_metadata": {}}))
    assert (checkpoints.restore(run, 1, parts)["params"]["w"] != VALUES).sum() == 1


def test_what_a_kill_left_is_cleared_and_nothing_else(saved):
    run, _ = saved
    for name in ("2.orbax-checkpoint-tmp", "0.pruned", "3.damaged", "1-my-copy"):
        (run.checkpoints / name).mkdir()
    with checkpoints.writer(run, CheckpointConfig()):
        assert sorted(path.name for path in run.checkpoints.iterdir()) == ["1", "1-my-copy", "3.damaged"]


def test_a_run_is_refused_where_orbax_cannot_write():
    with pytest.raises(UserError, match="Give a folder on a disk, or gs://"):
        RunFolder.named("s3://bucket/run")


def test_a_checkpoint_that_cannot_be_reached_is_not_taken_for_damaged(saved, monkeypatch):
    run, parts = saved
    shutil.copytree(run.checkpoints / "1", run.checkpoints / "2")
    load = checkpoints.ocp.load_checkpointables

    def flaky(path, like):
        if path.name == "2":
            raise Exception("Cannot read an array") from ValueError("UNAVAILABLE: CURL error")
        return load(path, like)

    monkeypatch.setattr(checkpoints.ocp, "load_checkpointables", flaky)
    with pytest.raises(UserError, match="Cannot reach the checkpoint"):
        checkpoints.restore_latest(run, parts)
    assert run.saved_steps() == [1, 2]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), MemoryError(), RuntimeError("RESOURCE_EXHAUSTED: 2 GiB")])
def test_an_interruption_or_a_lack_of_memory_is_not_taken_for_damage(saved, monkeypatch, error):
    run, parts = saved
    shutil.copytree(run.checkpoints / "1", run.checkpoints / "2")
    errors, read = [error], checkpoints.ocp.handlers.PyTreeHandler.load

    async def fail():
        raise errors.pop()

    async def load(*arguments):
        return fail() if errors else await read(*arguments)

    # The error arises inside Orbax, which wraps it in one of its own.
    monkeypatch.setattr(checkpoints.ocp.handlers.PyTreeHandler, "load", load)
    with pytest.raises(type(error)):
        checkpoints.restore_latest(run, parts)
    assert run.saved_steps() == [1, 2]


def test_the_message_for_a_file_that_was_cut_short_has_the_readers_own_words(saved):
    run, parts = saved
    for file in run.checkpoints.rglob("d/*"):
        file.write_bytes(file.read_bytes()[:10])
    with pytest.raises(UserError, match=r"OUT_OF_RANGE.*If it is damaged"):
        checkpoints.restore(run, 1, parts)
