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
