import json
import socket
from functools import partial
from itertools import count

import pytest
from checkpoints import without_report
from huggingface_hub import close_session, constants, snapshot_download
from stand_in_hub import running_hub

from quantkit import quantize

SENTENCE = "the a model rounds each weight to its nearest code and moves on, 42 times (or more)."


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """A JSONL file of eight rows of a few hundred bytes."""
    words = SENTENCE.split()
    rows = [" ".join(words[(i * j * j + j) % len(words)] for j in range(60)) for i in range(8)]
    path = tmp_path_factory.mktemp("data") / "rows.jsonl"
    path.write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))
    return path


@pytest.fixture
def convert(tmp_path, text):
    """`quantize` with a small calibration and no quality report, giving the folder."""
    folders = (tmp_path / f"out-{i}" for i in count())

    def call(model, recipe="int4", **options):
        defaults = {"out": next(folders), "data": text, "samples": 8, "seq_len": 64}
        return quantize(model, recipe, **defaults | options).out

    with without_report():
        yield call


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in, to which all of the Hub's client is pointed, with a cache and a token."""
    with running_hub() as hub:
        settings = {"ENDPOINT": hub.endpoint, "HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False}
        settings["HF_TOKEN_PATH"] = str(tmp_path / "no-token")
        files = "/{repo_id}/resolve/{revision}/{filename}"
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = hub.endpoint + files
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        download = partial(snapshot_download, endpoint=hub.endpoint, cache_dir=tmp_path / "cache")
        monkeypatch.setattr("quantkit.formats.source.snapshot_download", download)
        monkeypatch.setenv("HF_TOKEN", "hf_write")
        close_session()  # it may hold a connection from an earlier test
        connect = socket.create_connection

        def only_to_it(address, *arguments, **options):
            assert address == hub.server_address, f"A request was about to go to {address}."
            return connect(address, *arguments, **options)

        monkeypatch.setattr(socket, "create_connection", only_to_it)
        yield hub
