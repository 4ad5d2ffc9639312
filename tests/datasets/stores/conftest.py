import shutil
from uuid import uuid4

import pytest
from servers import Server, environment, forwarding, seaweed
from znn.datasets.stores import access, url


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch, tmp_path):
    """Keep tensorstore from every server but the tests' own, and make its retries quick."""
    pytest.importorskip("tensorstore")
    with Server(lambda _: (404, {}, b"")) as nothing:
        for name, value in environment(nothing.port).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(access, "RETRIES", {"max_retries": 3, "initial_delay": "1ms", "max_delay": "2ms"})
        monkeypatch.setattr(url, "_SECRETS", {})
        monkeypatch.chdir(tmp_path)
        access._context.cache_clear()
        yield


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS's weed is not on PATH")
    with seaweed(tmp_path_factory.mktemp("weed")) as port:
        yield port


@pytest.fixture
def proxy(s3_port, loopback_only, monkeypatch):
    """The proxy through which s3:// leads to SeaweedFS."""
    with Server(forwarding(s3_port)) as server:
        for name, value in environment(server.port).items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def bucket(proxy):
    """The URL of an empty folder in the private bucket."""
    return f"s3://private/{uuid4().hex}"
