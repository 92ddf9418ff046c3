from functools import cache

import pytest
from hypothesis import settings
from tiny import save_tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(variant) is the folder of a model that tests share, and so must not change."""

    @cache
    def make(variant="llama"):
        return save_tiny(tmp_path_factory.mktemp(variant), variant)

    return make
