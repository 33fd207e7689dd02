import os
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


def test_ctrl_c_during_the_clean_up_leaves_nothing(tmp_path, monkeypatch):
    unlink, interruptions = Path.unlink, iter(range(2))

    def interrupted(path):
        if next(interruptions, None) is not None:
            raise KeyboardInterrupt
        unlink(path)

    monkeypatch.setattr(Path, "unlink", interrupted)
    with pytest.raises(KeyboardInterrupt), Staging() as staging:
        staging.add(tmp_path / "new/dose.mha").write_text("half")
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["ct.mha", "new/../ct.mha", "a/b/../../ct.mha", "link", "hard", "folder/ct.mha"])
def test_an_input_is_known_under_any_name(tmp_path, name):
    (ct := tmp_path / "ct.mha").write_text("CT")
    (tmp_path / "link").symlink_to("ct.mha")
    (tmp_path / "hard").hardlink_to(ct)  # one file under two names, as CT.MHA is where case does not count
    (tmp_path / "folder").symlink_to(".")
    before = set(tmp_path.iterdir())
    with pytest.raises(InputError, match="would overwrite an input"), Staging([None, tmp_path / "link"]) as staging:
        staging.add(tmp_path / name).write_text("dose")
    assert (set(tmp_path.iterdir()), ct.read_text()) == (before, "CT")


def test_a_name_through_a_new_folder_can_be_opened_afterwards(tmp_path):
    with Staging() as staging:
        staging.add(path := tmp_path / "new/../dose.mha").write_text("dose")
    assert path.read_text() == "dose"


@pytest.mark.parametrize("dangling", [False, True])
def test_a_link_stays_and_its_target_is_replaced(tmp_path, dangling):
    (tmp_path / "store").mkdir()
    (link := tmp_path / "dose.mha").symlink_to("store/target.mha")
    if not dangling:
        link.write_text("old")
    with Staging() as staging:
        staging.add(link).write_text("new")
    assert link.is_symlink()
    assert {path.name: path.read_text() for path in (tmp_path / "store").iterdir()} == {"target.mha": "new"}


@pytest.mark.parametrize(("make", "cause"), [(os.mkfifo, "must be a file"), (lambda p: p.symlink_to(p), "links")])
def test_a_pipe_or_a_loop_of_links_is_not_replaced(tmp_path, make, cause):
    make(path := tmp_path / "dose.mha")
    with pytest.raises((InputError, OSError), match=cause), Staging() as staging:
        staging.add(path)
    assert list(tmp_path.iterdir()) == [path] and not path.is_file()


@pytest.mark.parametrize(
    "names",
    [
        ("m.mha", "m.mha/map.mha"),
        ("m.mha/a/map.mha", "m.mha"),
        ("m.mha", "new/../m.mha"),
        ("m.mha", "link"),
        ("m.mha", "M.mha"),
        ("\N{LATIN SMALL LETTER E WITH ACUTE}.mha", "e\N{COMBINING ACUTE ACCENT}.mha"),
    ],
)
def test_outputs_that_clash_are_refused_as_they_are_reserved(tmp_path, names):
    (link := tmp_path / "link").symlink_to("m.mha")
    with pytest.raises(InputError, match="name"), Staging() as staging:
        for name in names:
            staging.add(tmp_path / name)
    assert list(tmp_path.iterdir()) == [link]


def test_a_failure_spares_a_new_folder_that_another_command_will_write_in(tmp_path):
    with Staging() as other:
        with pytest.raises(InputError), Staging() as failing:
            failing.add(tmp_path / "new/a.mha")
            reserved = other.add(tmp_path / "new/b.mha")
            raise InputError
        reserved.write_text("dose")
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["b.mha"]


def test_a_folder_that_vanishes_as_it_is_entered_is_made_again(tmp_path, monkeypatch):
    def too_late(path, **options):
        monkeypatch.undo()
        path.parent.rmdir()
        path.touch(**options)

    (tmp_path / "new").mkdir()
    monkeypatch.setattr(Path, "touch", too_late)
    with Staging() as staging:
        staging.add(tmp_path / "new/b.mha").write_text("dose")
    assert (tmp_path / "new/b.mha").read_text() == "dose"


def test_a_stale_file_goes_only_on_success_and_never_if_it_is_an_input(tmp_path):
    for path in (paths := [tmp_path / "input", tmp_path / "stale"]):
        path.touch()
    with pytest.raises(InputError), Staging() as staging:
        staging.remove(paths[1])
        raise InputError
    assert sorted(tmp_path.iterdir()) == paths
    with Staging(paths[:1]) as staging:
        for path in paths:
            staging.remove(path)
    assert list(tmp_path.iterdir()) == paths[:1]
