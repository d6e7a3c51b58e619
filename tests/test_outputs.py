"""The output mechanism replaces only what it published, and survives a kill at any point."""

import itertools
import os
import shutil
import sys

import pytest

from dataset_scripts.outputs import OutputKind, hash_content, open_output, open_output_file

KIND = OutputKind("example", ("summary.json", "report.html", "images/*-out.png"), '"example"')
OLD = {"summary.json": "old", "report.html": "old", "images/1-out.png": "old", "images/2-out.png": "old"}
NEW = {"summary.json": "new", "images/1-out.png": "new"}


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def read_visible_files(directory):
    files = {path.relative_to(directory).as_posix(): path for path in directory.rglob("*") if path.is_file()}
    return {name: path.read_text() for name, path in files.items() if not name.startswith(".")}


def publish_files(directory, files, overwrite=False, kind=KIND, **options):
    with open_output(directory, kind, overwrite, **options) as output, output.publish() as staging_directory:
        write_files(staging_directory, files)


def test_overwrite_replaces_published_files_and_preserves_the_others(tmp_path):
    publish_files(tmp_path, OLD)
    user_files = {"notes.txt": "user", "images/stimulus.png": "user"}
    write_files(tmp_path, user_files)
    with pytest.raises(FileExistsError, match="overwrite"):
        publish_files(tmp_path, NEW)
    assert read_visible_files(tmp_path) == OLD | user_files
    publish_files(tmp_path, NEW, overwrite=True)
    assert read_visible_files(tmp_path) == NEW | user_files


@pytest.mark.parametrize("name", ["summary.json", "report.html", "images/1-out.png", "images", "report.html/a.txt"])
def test_colliding_file_is_rejected_before_the_work(name, tmp_path):
    write_files(tmp_path, {name: "user"})
    with pytest.raises(FileExistsError, match="never replaced"), open_output(tmp_path, KIND, overwrite=True):
        pytest.fail("The work started.")
    assert read_visible_files(tmp_path) == {name: "user"} and len(list(tmp_path.iterdir())) == 1


def test_file_created_during_the_work_is_not_replaced(tmp_path):
    with pytest.raises(FileExistsError), open_output(tmp_path, KIND, True) as output, output.publish() as staging:
        write_files(tmp_path, {"report.html": "user"})
        write_files(staging, OLD)
    assert read_visible_files(tmp_path) == {"report.html": "user"}


def test_output_of_another_kind_is_not_replaced(tmp_path):
    publish_files(tmp_path, OLD)
    with pytest.raises(FileExistsError, match="never replaced"):
        publish_files(tmp_path, {"report.html": "new"}, True, OutputKind("other", ("report.html",), "other"))


def test_output_without_a_record_is_recognized_by_its_marker(tmp_path):
    write_files(tmp_path, OLD | {"summary.json": '{"example": 1}', "images/stimulus.png": "user"})
    publish_files(tmp_path, NEW, overwrite=True)
    assert read_visible_files(tmp_path) == NEW | {"images/stimulus.png": "user"}


def test_second_command_is_rejected_while_the_first_runs(tmp_path):
    with open_output(tmp_path, KIND, False) as output, output.publish() as staging_directory:
        write_files(staging_directory, OLD)
        with pytest.raises(FileExistsError, match="Another process"):
            publish_files(tmp_path, NEW, overwrite=True)
    assert read_visible_files(tmp_path) == OLD


def test_failure_before_any_work_leaves_no_files(tmp_path):
    with pytest.raises(ZeroDivisionError), open_output(tmp_path / "a/b", KIND, False) as output:
        output.run_step("step", lambda: 1 / 0)
    assert not list(tmp_path.iterdir())


def test_steps_are_reused_only_for_the_same_content(tmp_path):
    weights, directory = tmp_path / "weights", tmp_path / "out"

    def run_until_interrupted(content, overwrite=False):
        weights.write_text(content)
        inputs = {"model": hash_content(weights)}
        with pytest.raises(KeyboardInterrupt), open_output(directory, KIND, overwrite, inputs) as output:
            assert output.run_step("step", weights.read_text) == content
            raise KeyboardInterrupt
        return output.reused_step_count

    assert [run_until_interrupted("a"), run_until_interrupted("a")] == [0, 1]
    with pytest.raises(FileExistsError, match="differs in model"):
        run_until_interrupted("b")
    assert run_until_interrupted("b", overwrite=True) == 0


def test_interrupt_while_moving_files_completes_the_new_output(tmp_path, monkeypatch):
    def move_and_interrupt(source, target):
        monkeypatch.undo()
        shutil.move(source, target)
        raise KeyboardInterrupt

    publish_files(tmp_path, OLD)
    monkeypatch.setattr(shutil, "move", move_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        publish_files(tmp_path, NEW, overwrite=True)
    assert read_visible_files(tmp_path) == NEW


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("overwrite", [False, True])
def test_kill_at_any_file_operation_never_marks_a_mixed_output(overwrite, tmp_path):
    def exit_at_operation(index):
        counter = itertools.count()
        events = ("os.rename", "os.remove", "os.mkdir", "os.rmdir")
        sys.addaudithook(lambda event, _: event in events and next(counter) == index and os._exit(1))

    for index in itertools.count():
        directory = tmp_path / str(index)
        if overwrite:
            publish_files(directory, OLD)
        if not (pid := os.fork()):
            try:
                exit_at_operation(index)
                publish_files(directory, NEW, overwrite)
            finally:
                os._exit(0)
        if os.waitpid(pid, 0)[1] == 0:
            break
        files = read_visible_files(directory)
        assert "summary.json" not in files or files in (OLD, NEW)
        if files != NEW:
            publish_files(directory, NEW, overwrite)
            assert read_visible_files(directory) == NEW
            assert [path.name for path in directory.glob(".*")] == [".yomind-example.json"]
    assert index > 8


def test_single_file_shares_its_directory(tmp_path):
    write_files(tmp_path, {"notes.txt": "user"})
    for text in ("result 1", "result 2"):
        with open_output_file(tmp_path / "a[1].txt", "result", text == "result 2") as output, output.publish() as new:
            write_files(new, {"a[1].txt": text})
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"notes.txt": "user", "a[1].txt": "result 2"}
    with (
        pytest.raises(FileExistsError, match="never replaced"),
        open_output_file(tmp_path / "notes.txt", "result", True),
    ):
        pass
