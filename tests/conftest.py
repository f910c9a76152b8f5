import gc
import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if not os.environ.get("TRIMTAB_TEST_GPU"):
    # All but tests/test_gpu hold results to a CPU's fp32. The second variable hides an Apple GPU too.
    os.environ.update(CUDA_VISIBLE_DEVICES="", ACCELERATE_USE_CPU="1", TRITON_INTERPRET="1")
if os.environ.get("STANDIN"):
    import tests.standin  # noqa: F401

import pytest
from filelock import FileLock
from hypothesis import settings

from benchmarks.gpu import results
from lmbase.models.fourbit import import_bitsandbytes
from tests import tiny
from tests.server import serving
from tests.two_processes import torchrun
from trimtab.report import charts

gc.set_threshold(100_000)  # as the command line does
import_bitsandbytes()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
collect_ignore = [] if os.environ.get("TRIMTAB_TEST_GPU") else ["test_gpu"]


def pytest_collection_modifyitems(items):
    for item in items:
        if "shared" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


def pytest_runtest_logreport(report):
    """For `make gpu`. Under xdist, the controller hears of each test too."""
    if (report.failed or (report.passed and report.when == "call")) and "PYTEST_XDIST_WORKER" not in os.environ:
        error = {"error": report.longreprtext[-4000:]} if report.failed else {}
        results.report(report.nodeid, report.passed, seconds=round(report.duration, 1), **error)


@pytest.fixture(autouse=True)
def _frozen_heap():
    """Training collects garbage, and a walk over all that is imported takes longer than a tiny run."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _own_folder_and_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRIMTAB_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def _blank_charts(request, monkeypatch):
    """Drawing takes longer than a tiny run, so only the tests that look at a page do it."""
    if "real_charts" not in request.fixturenames:
        for name in ("curves", "histogram", "histograms", "bars", "scatter"):
            monkeypatch.setattr(charts, name, lambda title, *args, **options: charts.Chart(title, "data:,"))


@pytest.fixture
def real_charts():
    pass


@pytest.fixture
def tokenizer():
    return tiny.make_tokenizer()


@pytest.fixture
def server():
    with serving() as running:
        yield running


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.make_model(hidden_size=64, intermediate_size=64).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def recipe(model_folder, tmp_path):
    """Three steps of BPO with LoRA."""
    return {
        "task": "bpo",
        "model": str(model_folder),
        "data": {
            "train": str(tiny.write_jsonl(tmp_path / "train.jsonl", tiny.PAIRS[:9])),
            "eval": str(tiny.write_jsonl(tmp_path / "eval.jsonl", tiny.PAIRS[9:])),
        },
        "lora": {"r": 4},
        "train": {"learning_rate": 3e-3, "per_device_train_batch_size": 3},
        "samples": {"count": 2, "max_new_tokens": 4},
        "output": str(tmp_path / "run"),
    }


@pytest.fixture(scope="session")
def encoder_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    tiny.make_encoder().save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def attribution(model_folder, encoder_folder, tmp_path):
    """AirRep on the fewest labels."""
    return tiny.attribution_recipe(model_folder, encoder_folder, tmp_path)


@pytest.fixture(scope="session")
def shared(tmp_path_factory, worker_id):
    """The folder in which `two_processes` has run, once for all of pytest's workers."""
    from tests.test_trimtab.shared_recipes import lay_out

    own = tmp_path_factory.getbasetemp()
    folder = (own if worker_id == "master" else own.parent) / "shared"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            lay_out(folder)
            (folder / "stderr.txt").write_text(torchrun(folder, "tests.two_processes", folder).stderr)
    assert (folder / "recipes.pt").exists(), (folder / "stderr.txt").read_text()[-6000:]
    return folder
