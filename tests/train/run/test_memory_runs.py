import pathlib
import signal

import pytest
from support.training import Diary, at, checkpoints, counter, learner, loaders, numbers, values

import singe
from singe import train


def outcome(trainer, model):
    return values(model), values(trainer.best()), values(trainer.ema()), trainer.history


def test_a_run_in_memory_writes_nothing_and_continues_bit_for_bit(capsys):
    options = {"epochs": 3, "accumulate": 2, "jit": True, "ema": 0.5, "metrics": [train.AUROC()]}
    diary, ctrl_c = Diary(), at(3, 1, lambda _: signal.raise_signal(signal.SIGINT))
    trainer = learner(
        directory=False, display="plain", callbacks=[diary, at(2, 1), ctrl_c], **options
    )
    trainer.fit(*loaders())
    assert len(trainer.history) == 1
    with pytest.raises(KeyboardInterrupt, match=r"only in memory, after batch 1 of epoch 3.*again"):
        trainer.fit(*loaders())
    found = outcome(trainer, trainer.fit(*loaders()))
    assert trainer.directory is None and not list(pathlib.Path().iterdir())
    assert "Continuing the run in memory after batch 1 of epoch 2." in capsys.readouterr().out

    on_disk = learner(callbacks=[whole := Diary()], **options)
    assert found == outcome(on_disk, on_disk.fit(*loaders()))
    assert diary.notes == whole.notes


def dipping(**options):
    """Its best epoch is the second."""
    return counter(valid_step=lambda model, _: train.Output(abs(model.w - 2)), **options)


def test_patience_and_fitting_again():
    trainer, loader = dipping(directory=False, epochs=9, patience=2), numbers([0])
    with pytest.raises(singe.SingeError, match="Call fit first"):
        trainer.best()
    assert (trainer.fit(loader, loader).w.item(), trainer.best().w.item()) == (4, 2)
    with pytest.warns(singe.SingeWarning, match="finished early.*restart=True"):
        assert trainer.fit(loader, loader).w.item() == 4
    with pytest.raises(singe.SingeError, match=r"items was 1 and is now 3.*restart=True"):
        trainer.fit(numbers([0] * 3), loader)
    assert trainer.fit(numbers([0] * 3), loader, restart=True).w.item() == 9
    assert (len(trainer.history), trainer.best().w.item()) == (3, 3)


def test_it_may_start_from_a_file_and_inherits_the_best_model():
    loader = numbers([0])
    dipping(epochs=3).fit(loader, loader)
    trainer = dipping(directory=False, epochs=5, callbacks=[at(4, 1)])
    ends = [trainer.fit(loader, loader, resume_from=checkpoints()[-1]).w.item() for _ in range(2)]
    assert (ends, trainer.best().w.item()) == ([4, 5], 2)


def test_tensorboard_needs_a_directory_of_its_own():
    with pytest.raises(singe.SingeError, match="give TensorBoard a directory"):
        counter(directory=False, callbacks=[train.TensorBoard()])
    counter(directory=False, callbacks=[train.TensorBoard("curves")]).fit(numbers([0]))
    (folder,) = pathlib.Path().iterdir()
    assert b"train/loss" in next(folder.iterdir()).read_bytes()


def test_true_is_no_directory():
    with pytest.raises(singe.SingeError, match="a path, None or False, got bool"):
        counter(directory=True)
