import json
import pathlib

from support.launching import launch

from singe.cli import main

COMMAND = ["train", "pics", "--epochs", "2", "--batch-size", "8"]


def test_under_a_launcher_the_command_is_one_run(pictures, capsys):
    pictures()
    ended = launch("mpiexec", 2, "-m", "singe", *COMMAND)
    assert (ended.returncode, ended.stderr) == (0, "")
    for phrase in ("Training convnet", "among 2 processes", "epoch 2/2", "The run is in"):
        assert ended.stdout.count(phrase) == 1
    (folder,) = pathlib.Path("runs").iterdir()
    assert len(json.loads((folder / "history.json").read_text())) == 2

    assert main([*COMMAND, "--epochs", "3", "--out", str(folder)]) == 0
    assert "after epoch 2" in capsys.readouterr().out


def test_a_folder_that_rank_0_refuses_ends_every_rank(pictures):
    pictures()
    pathlib.Path("taken").mkdir()
    pathlib.Path("taken/config.json").write_text("{}")
    ended = launch("mpiexec", 2, "-m", "singe", *COMMAND, "--out", "taken")
    assert ended.returncode != 0
    assert "singe: error: taken holds config.json" in ended.stderr
    assert "Traceback" not in ended.stderr
