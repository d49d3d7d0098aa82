import pytest

OFFLINE = ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY")


@pytest.fixture(scope="session")
def caches(tmp_path_factory):
    return tmp_path_factory.mktemp("caches")


@pytest.fixture(scope="module", autouse=True)
def offline(caches):
    """No library asks a hub, reports its use, or writes to the user's caches."""
    with pytest.MonkeyPatch.context() as patch:
        for variable in OFFLINE:
            patch.setenv(variable, "1")
        patch.setenv("USE_HUB_KERNELS", "0")
        for variable in ("HF_HOME", "TRITON_CACHE_DIR"):
            patch.setenv(variable, str(caches))
        yield
