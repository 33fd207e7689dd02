from pathlib import Path

import pytest

from beam3r.errors import InputError
from beam3r.io.files import Staging, describe


def test_files_take_their_names_only_at_the_end(tmp_path):
    with Staging() as staging:
        staging.add(tmp_path / "a/b/first.mha").write_text("1")
        staging.add(tmp_path / "second.mha").write_text("2")
        assert not list(tmp_path.rglob("*.mha"))
    assert {path.name: path.read_text() for path in tmp_path.rglob("*.*")} == {"first.mha": "1", "second.mha": "2"}


@pytest.mark.parametrize("failure", [InputError, KeyboardInterrupt, SystemExit])
def test_a_failure_keeps_the_old_file_and_leaves_nothing_new(tmp_path, failure):
    (old := tmp_path / "old.mha").write_text("old")
    with pytest.raises(failure), Staging() as staging:
        staging.add(old).write_text("new")
        staging.add(tmp_path / "a/b/new.mha")
        raise failure
    assert list(tmp_path.iterdir()) == [old]
    assert old.read_text() == "old"


def test_errors_name_the_real_file_not_the_hidden_one(tmp_path):
    with pytest.raises(OSError) as caught, Staging() as staging:
        raise OSError(28, "No space left on device", str(staging.add(tmp_path / "dose.mha")))
    assert describe(caught.value) == f"{tmp_path / 'dose.mha'}: No space left on device"


@pytest.mark.parametrize("name", ["folder", "file/dose.mha"])
def test_an_impossible_output_fails_when_it_is_reserved(tmp_path, name):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=name):
        Staging().add(tmp_path / name)


def test_a_replaced_file_keeps_its_permissions(tmp_path):
    (path := tmp_path / "dose.mha").touch(0o600)
    with Staging() as staging:
        staging.add(path).write_text("new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o600)


@pytest.mark.parametrize("renamed_first", [False, True])
def test_a_stop_between_two_renames_leaves_no_mix_of_old_and_new(tmp_path, monkeypatch, renamed_first):
    replace = Path.replace

    def interrupted(hidden, path):
        if path.name != "1.mha" or renamed_first:
            replace(hidden, path)
        if path.name == "1.mha":
            monkeypatch.undo()
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt), Staging() as staging:
        for number in range(3):
            (path := tmp_path / f"{number}.mha").write_text("old")
            staging.add(path).write_text("new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["new"] * 3
