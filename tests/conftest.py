import os

import pytest
from hypothesis import settings

from fake_slurm import FakeSlurm
from postgres_lab import postgres
from sites import Site

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_settings(tmp_path_factory):
    for name in [name for name in os.environ if name.startswith("ATTRIBUTION_")]:
        del os.environ[name]
    os.environ["ATTRIBUTION_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def postgres_server():
    with postgres() as server:
        yield server


@pytest.fixture
def slurm(tmp_path):
    return FakeSlurm(tmp_path / "slurm")


@pytest.fixture
def site(tmp_path, slurm):
    made = Site(tmp_path / "site", slurm={"bin_folder": slurm.bin, "retries": 0})
    yield made
    made.close()


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.live)])
def any_site(request, site):
    """Once for each kind of database."""
    if request.param == "postgresql":
        site.configure(database_url=request.getfixturevalue("postgres_server").new_database())
    return site
