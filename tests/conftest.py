import gc
import os

import pytest
from hypothesis import settings

from helpers import command
from helpers.builders.kube_jobs import Cluster
from helpers.fakes.kubernetes import FakeKubernetes
from helpers.fakes.slurm import FakeSlurm
from helpers.servers.kubernetes import kube_lab
from helpers.servers.postgres import postgres
from helpers.sites import Site

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_settings(tmp_path_factory):
    for name in [name for name in os.environ if name.startswith("ATTRIBUTION_")]:
        del os.environ[name]
    os.environ["ATTRIBUTION_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))
    os.environ["KUBECONFIG"] = str(tmp_path_factory.mktemp("kube") / "missing")
    os.environ.pop("KUBERNETES_SERVICE_HOST", None)


def pytest_collection_finish():
    gc.freeze()  # or every garbage collection walks all the modules and tests


def pytest_runtest_setup(item):
    command.start_new_process = any(map(item.get_closest_marker, ("live", "new_process")))


@pytest.fixture(scope="session")
def postgres_server():
    with postgres() as server:
        yield server


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    fake = FakeSlurm(tmp_path / "slurm")
    fake.answer_in_process(monkeypatch)
    return fake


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


@pytest.fixture(scope="session")
def kube_server():
    with kube_lab() as lab:
        yield lab


@pytest.fixture
def fake_kube(tmp_path):
    with FakeKubernetes(tmp_path / "kubeconfig") as server:
        yield Cluster(server)


@pytest.fixture(params=["fake", pytest.param("apiserver", marks=pytest.mark.live)])
def kube(request):
    """Once with the fake, and once with a real API server and only the shipped role."""
    if request.param == "fake":
        return request.getfixturevalue("fake_kube")
    return Cluster(request.getfixturevalue("kube_server").emptied())


@pytest.fixture
def kueue_site(tmp_path, request):
    cluster = request.getfixturevalue("kube" if "kube" in request.fixturenames else "fake_kube")
    made = Site(tmp_path / "site", scheduler="kueue", settle="0s", kueue=cluster.settings())
    yield made
    made.close()
