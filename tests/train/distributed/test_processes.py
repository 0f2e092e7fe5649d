"""One script under real launchers. A launch plays several scenes of `learner_ranks.py`."""

import json
import pathlib
import shutil
from typing import NamedTuple

import pytest
from support.drawn import batches_seen, drawn_loader
from support.launching import LAUNCHERS, launch
from support.sharing import (
    assert_same_training,
    branching,
    branching_loaders,
    several_fits,
    with_everything,
)
from support.training import checkpoints, values

SCRIPT = pathlib.Path(__file__).parents[2] / "support" / "learner_ranks.py"
FAULTS = ("unlike", "reweighted", "reshuffled", "resplit", "resampled", "diverging")
PAIR = ("whole", "halted", "noisy", "watched", "drawn", "by_length", *FAULTS, "cut_off")


class Job(NamedTuple):
    folder: pathlib.Path
    ranks: int
    printed: str

    def results(self, scene):
        paths = (self.folder / f"{scene}.{rank}.json" for rank in range(self.ranks))
        return [json.loads(path.read_text()) for path in paths]


def played(folder, launcher, ranks, *scenes):
    ended = launch(launcher, ranks, SCRIPT, *scenes, cwd=folder)
    assert ended.returncode == 0, ended.stderr
    return Job(pathlib.Path(folder), ranks, ended.stdout)


@pytest.fixture(scope="module")
def mpi_pair(tmp_path_factory):
    return played(tmp_path_factory.mktemp("pair"), "mpiexec", 2, *PAIR)


@pytest.fixture(scope="module")
def mpi_trio(tmp_path_factory, mpi_pair):
    folder = tmp_path_factory.mktemp("trio")
    shutil.copytree(mpi_pair.folder / "0/run", folder / "0/run")
    return played(folder, "mpiexec", 3, "whole", "resumed", "varied", "everything")


@pytest.fixture(scope="module")
def torchrun_pair(tmp_path_factory):
    return played(tmp_path_factory.mktemp("torchrun"), "torchrun", 2, "whole", "terminated")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """What a run that accumulates arrives at in one process, and its best model."""
    trainer = branching(directory=tmp_path_factory.mktemp("unbroken"), accumulate=2, jit=False)
    return (values(trainer.fit(*branching_loaders())), trainer.history), values(trainer.best())


def continued_alone(folder):
    shutil.copytree(folder, "continued")
    trainer = branching(directory="continued", accumulate=2)
    return values(trainer.fit(*branching_loaders())), trainer.history


@pytest.mark.parametrize("name", ["mpi_pair", "mpi_trio", "torchrun_pair"])
def test_ranks_train_as_one_device_does(request, name):
    job, (training, valid) = request.getfixturevalue(name), branching_loaders()
    alone = branching(monitor="valid/accuracy", jit=False)
    before = alone.evaluate(valid)
    expected = values(alone.fit(training, valid)), alone.history

    results = job.results("whole")
    loaded = [result.pop("loaded") for result in results]
    assert results == [results[0]] * job.ranks
    assert_same_training((results[0]["model"], results[0]["history"]), expected)
    assert_same_training(
        (results[0]["best"], [results[0]["before"], results[0]["after"]]),
        (values(alone.best()), [before, alone.evaluate(valid)]),
    )
    assert sorted(index for own in loaded for index in own) == sorted([*range(17)] * 3)
    assert list(map(len, loaded)) == {2: [27, 24], 3: [21, 18, 12]}[job.ranks]

    assert job.printed.count("epoch 3/3") == job.printed.count("Starting a run") == 1
    assert (job.folder / "0/whole/model.safetensors").exists()
    assert not [path for rank in range(1, job.ranks) for path in job.folder.glob(f"{rank}/*")]


def test_a_script_of_several_fits_does_on_three_ranks_what_it_does_alone(mpi_trio):
    expected = several_fits()
    assert [len(history) for _, history in expected[::2]] == [2, 2, 3]
    for results in mpi_trio.results("varied"):
        for found, alone in zip(results, expected, strict=True):
            assert_same_training(found, alone)


def test_averages_plateaus_states_rankings_and_predictions_are_as_on_one_rank(mpi_trio):
    close, exact = with_everything()
    results = mpi_trio.results("everything")
    assert results == [[results[0][0]] * 3] * 3
    assert_same_training(results[0][0][0], close)
    assert results[0][0][1] == exact
    assert any("batch" in path.name for path in checkpoints(mpi_trio.folder / "0/everything")[2:])


def test_a_stop_on_one_rank_stops_all_after_that_batch(mpi_pair):
    first, second = mpi_pair.results("halted")
    assert first == second
    assert checkpoints(mpi_pair.folder / "0/run")[-1].stem.endswith("00002-batch-000001")


def test_a_checkpoint_from_two_ranks_resumes_on_one(mpi_pair, unbroken):
    assert_same_training(continued_alone(mpi_pair.folder / "0/run"), unbroken[0])


def test_a_checkpoint_from_two_ranks_resumes_on_three(mpi_trio, unbroken):
    for result in mpi_trio.results("resumed"):
        assert_same_training((result["model"], result["history"]), unbroken[0])
        assert_same_training((result["best"], []), (unbroken[1], []))


def test_dropout_and_batch_norm_end_the_same_on_all_ranks_and_resume_bit_for_bit(mpi_pair):
    first, second = mpi_pair.results("noisy")
    assert first == second
    whole, stopped, continued = first
    assert stopped != whole == continued
    assert whole["model"]["0.num_batches_tracked"] == 6


def test_ranks_share_out_the_same_weighted_and_augmented_batches(mpi_pair):
    joined = [first + second for first, second in zip(*mpi_pair.results("drawn"), strict=True)]
    assert joined == batches_seen(drawn_loader())


def test_ranks_predict_by_length_in_the_datasets_order(mpi_pair):
    assert mpi_pair.results("by_length") == [list(range(14))] * 2


def test_callbacks_run_on_every_rank_and_see_its_rows(mpi_pair):
    first, second = mpi_pair.results("watched")
    assert first.pop("seen") == [[5, [0, 1, 2], -2], [1, [3], -5]]
    assert second.pop("seen") == [[5, [3, 4], -2], [1, [], -5]]
    assert first == second
    assert first["epochs"] == 2
    assert (mpi_pair.folder / "0" / first["directory"] / "history.json").exists()


@pytest.mark.parametrize(
    ("scene", "message"),
    [
        ("unlike", "rank 0 to rank 1, train_loader.batch_size was 2 and is now 3"),
        ("reweighted", "rank 0 to rank 1, train_loader.weights was checksum"),
        ("reshuffled", "train_loader gives each process another batch"),
        ("resplit", "valid_loader has other items"),
        ("resampled", "train_loader has other items"),
        ("diverging", "Diverged: the loss is nan at step 2"),
    ],
)
def test_every_rank_hears_of_a_fault(mpi_pair, scene, message):
    for result in mpi_pair.results(scene):
        assert message in result


def test_a_signal_to_one_rank_saves_the_run_and_ends_all(torchrun_pair, unbroken):
    assert torchrun_pair.results("terminated") == ["SystemExit: 143"] * 2
    assert checkpoints(torchrun_pair.folder / "0/run")[-1].stem.endswith("batch-000002")
    assert_same_training(continued_alone(torchrun_pair.folder / "0/run"), unbroken[0])


def test_a_batch_that_a_signal_cuts_off_on_one_rank_is_used_by_none(mpi_pair):
    first, second = mpi_pair.results("cut_off")
    assert first.startswith("KeyboardInterrupt: The run in cut_off is saved after batch 1 of")
    assert second.startswith("KeyboardInterrupt")


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("scene", ["raising", "killed"])
def test_a_failing_rank_ends_the_job_and_the_run_resumes(launcher, scene, unbroken):
    # Ranks wait for a silent one much longer than `launch` waits, so that is not what ends them.
    ended = launch(launcher, 2, SCRIPT, scene, env={"SINGE_TIMEOUT": "3600"})
    printed = ended.stdout + ended.stderr
    assert ended.returncode != 0
    if scene == "raising":
        assert "rank 1 failed with KeyError: 'the cause'" in printed
        assert checkpoints("0/run")[-1].stem.endswith("batch-000002")
    else:
        assert "signal 9" in printed.lower()
    assert checkpoints("0/run")
    assert_same_training(continued_alone("0/run"), unbroken[0])


def test_a_restart_with_a_late_rank_0_resumes():
    script = SCRIPT.with_name("restarted_ranks.py")
    ended = launch("restarting torchrun", 2, script, env={"SINGE_TIMEOUT": "120"})
    assert ended.returncode == 0, ended.stderr
    assert [json.loads(pathlib.Path(f"{r}.json").read_text()) for r in (0, 1)] == [[1, 6]] * 2
    assert "Continuing the run in run after" in pathlib.Path("run/train.log").read_text()
