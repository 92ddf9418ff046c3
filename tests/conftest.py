import gc
import logging
import os
import sys
from functools import cache
from unittest import mock

import pytest
import torch
from hypothesis import settings

# Only a run that names tests/gpu sees a GPU: the other tests expect the CPU's exact results.
# A worker of pytest-xdist has no arguments, and inherits this.
if "PYTEST_XDIST_WORKER" not in os.environ and "tests/gpu" not in " ".join(sys.argv[1:]):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
# Triton reads this when it is imported, which transformers may do.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from tiny import save_tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or each of the many collections between models would walk all of transformers


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports its objects as leaked


@pytest.fixture(autouse=True)
def _quiet_log():
    """A command lowers the level, and later tests would take its notes for warnings."""
    logging.getLogger("quantkit").setLevel(logging.NOTSET)


@pytest.fixture(autouse=True, scope="session")
def _own_links(tmp_path_factory):
    """Or each tiny model that is quantized would leave a link in the user's cache."""
    links = tmp_path_factory.mktemp("links")
    with mock.patch("quantkit.formats.paths._links", return_value=links):
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(variant) is the folder of a model that tests share, and so must not change."""

    @cache
    def make(variant="llama"):
        return save_tiny(tmp_path_factory.mktemp(variant), variant)

    return make


@pytest.fixture
def forked_ranks(monkeypatch):
    """`tp` and `pp` fork their ranks, which spares each of them seconds of imports."""
    from forked_ranks import fork_python

    handler = "torch.distributed.elastic.multiprocessing.subprocess_handler.SubprocessHandler"
    monkeypatch.setattr(handler, fork_python)
