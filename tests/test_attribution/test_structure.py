import re
import subprocess
import sys
from pathlib import Path

import numpy as np

import attribution
import trimtab
from attribution.config import METHODS, MethodInfo
from attribution.corpus import plain_text
from attribution.embedder import Embedder
from attribution.methods.base import Method
from tests import tiny

PACKAGE = Path(attribution.__file__).parent


class AnswerLength(Embedder, Method):
    fingerprint = "length"

    @classmethod
    def build(cls, context):
        return cls()

    @classmethod
    def load(cls, recipe, folder, trust_remote_code):
        return cls()

    def embed(self, answers, progress=None):
        return np.array([[len(plain_text(answer).answer)] for answer in answers], np.float32)


def test_a_method_is_one_class_and_one_entry(monkeypatch):
    # The recipe's choices are fixed at import, so the entry takes the place of another.
    monkeypatch.setitem(METHODS, "random", MethodInfo("length", f"{__name__}:AnswerLength"))
    data = {"train": tiny.write_jsonl(Path("corpus.jsonl"), tiny.LESSONS)}
    run = trimtab.run({"task": "attribution", "method": "random", "data": data, "output": "why"})
    [scores] = trimtab.Attributor.load(run).scores([{"prompt": "Why?", "completion": "No"}])
    assert scores.tolist() == [2 * len(row["completion"]) for row in tiny.LESSONS]


def test_a_subpackage_imports_only_those_before_it():
    order = ["labels", "encoder", "methods", "index", "audit"]
    for position, name in enumerate(order):
        source = "".join(file.read_text() for file in (PACKAGE / name).glob("*.py"))
        imported = set(re.findall(r"(?:from|import) attribution(?:\.| import )(\w+)", source))
        assert "embedder" in imported
        assert not imported & set(order[position + 1 :])


def test_the_package_and_its_entry_points_import_no_torch():
    entries = "attribution.job, attribution.index.selection, attribution.audit.job"
    code = f"import sys, {entries}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=PACKAGE.parent, check=True)


def test_the_package_exports_its_public_names():
    assert (attribution.AirRep, attribution.Attributor) == (trimtab.AirRep, trimtab.Attributor)
