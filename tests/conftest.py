"""The tests reach nothing outside this machine: the Hub is a stand-in, and the caches are temporary."""

import atexit
import gc
import os
import shutil
import tempfile

import pytest
from hypothesis import settings

from tests.stand_in_hub import Hub

_HUB, _HOME = Hub(), tempfile.mkdtemp()
atexit.register(shutil.rmtree, _HOME, ignore_errors=True)
for _name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_DATASETS_CACHE"):
    os.environ.pop(_name, None)
os.environ.update(
    HF_ENDPOINT=_HUB.url,
    HF_HOME=_HOME,
    HF_TOKEN="stand-in",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_XET="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    OMP_NUM_THREADS="1",
    CUDA_VISIBLE_DEVICES=os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] if os.environ.get("ON_GPU") else "",
)
os.environ.setdefault("TRITON_INTERPRET", "0" if os.environ.get("ON_GPU") else "1")  # Liger then runs on a CPU.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture
def hub():
    for record in (_HUB.repos, _HUB.branches, _HUB.commits):
        record.clear()
    return _HUB


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def with_quick_collections():
    """Every `train()` collects garbage, which takes longer than a tiny run if it walks all the imported modules."""
    gc.collect()
    gc.freeze()
