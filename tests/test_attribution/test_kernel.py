"""The kernel regression of the head, beside scikit-learn's and beside the linear layer."""

import json
import shutil

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.kernel_ridge import KernelRidge

import trimtab
from attribution.encoder.inputs import EncoderInput
from attribution.encoder.kernel import KernelRegression
from attribution.encoder.losses import Standardizer, distil, principal_components
from tests import tiny


def answers(count):
    """Every answer has two tokens, none of which is in its prompt."""
    features = torch.randn(count, 4 * 3, generator=torch.Generator().manual_seed(0))
    return features, [EncoderInput([1, 2, 3, 4], 1, False, 3)] * count


def test_it_is_kernel_ridge_regression_scaled_halfway_to_the_predicted_length():
    features, inputs = answers(50)
    targets = torch.stack([features[:40, 0].sin(), features[:40, 4] * features[:40, 5]], 1)
    states = (features - features[:40].mean(0)).view(50, 4, 3).double().numpy()
    points = (states / np.linalg.norm(states, axis=2, keepdims=True) * np.sqrt([[1], [1], [0.5], [0.5]])).reshape(
        50, -1
    )
    squares = cdist(points, points[:40], "sqeuclidean")
    kernel = np.exp(-np.sqrt(squares / squares[:40].mean() + 1e-3))
    known = torch.cat([targets, targets.norm(dim=1, keepdim=True).log()], 1).numpy()
    peer = KernelRidge(alpha=0.1, kernel="precomputed").fit(kernel[:40], known - known.mean(0))
    vectors, lengths = np.split(peer.predict(kernel) + known.mean(0), [2], axis=1)
    expected = vectors * np.sqrt(np.exp(lengths) / np.linalg.norm(vectors, axis=1, keepdims=True))
    ours = KernelRegression.fit(features[:40], inputs[:40], targets)(features, inputs)
    assert ours.numpy() == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("anchors", [4096, 300])
def test_it_learns_what_depends_on_prompt_and_answer_together(anchors, monkeypatch):
    monkeypatch.setattr("attribution.encoder.kernel._MOST_ANCHORS", anchors)
    features, inputs = answers(700)
    teacher = (features[:, :3, None] * features[:, None, 3:6]).flatten(1)
    standardizer = Standardizer.of(features[:600], 4)
    heads = (
        KernelRegression.fit(features[:600], inputs[:600], principal_components(teacher[:600], 9))(
            features, inputs
        ),
        distil(standardizer(features[:600]), teacher[:600], 9)(standardizer(features)).detach(),
    )
    truth = (teacher[600:] @ teacher[:600].T).flatten()
    kernel, linear = (np.corrcoef((head[600:] @ head[:600].T).flatten(), truth)[0, 1] for head in heads)
    assert kernel > 0.6 > 0.2 > linear


def test_a_run_that_began_before_the_key_existed_stays_linear(attribution):
    recipe = attribution | {"labels": {"subsets": 0}, "fit": {}}
    runs = {head: trimtab.run(recipe | {"fit": {"head": head}, "output": str(head)}) for head in (None, "linear")}
    record = json.loads((file := runs["linear"].path / "run.json").read_text())
    del record["recipe"]["fit"]["head"]
    linear = trimtab.AirRep.from_pretrained("linear").encode(tiny.LESSONS)
    file.write_text(json.dumps(record | {"status": "running"}))
    for name in ("encoder", "index"):
        shutil.rmtree(runs["linear"].path / name)
    trimtab.run(recipe | {"output": "linear"})
    assert trimtab.AirRep.from_pretrained("linear").encode(tiny.LESSONS) == pytest.approx(linear, abs=1e-5)
    configs = (json.loads((run.path / "encoder/config.json").read_text()) for run in runs.values())
    assert [config["airrep"]["format_version"] for config in configs] == [2, 1]
    assert runs[None].record["recipe"]["fit"]["head"] == "kernel"
