import shutil

import pytest

from quantkit.formats.workspace import Workspace

NAMES = ["config.json", "model.safetensors", "tokenizer.json"]


def write(out):
    workspace = Workspace(out)
    workspace.check()
    with workspace.claim({}):
        folder = workspace.stage()
        for name in NAMES:
            (folder / name).write_text(name)
        workspace.publish()


def test_a_stop_while_files_move_into_an_empty_folder_leaves_none_there(tmp_path, monkeypatch):
    def move(source, target):
        if source.name == "config.json":
            raise KeyboardInterrupt
        source.rename(target)

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "move", move)
        with pytest.raises(KeyboardInterrupt):
            write(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [".partial"]
    write(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == NAMES
