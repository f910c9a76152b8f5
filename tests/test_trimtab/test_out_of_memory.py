"""Running out of the machine's memory gives advice, whichever library notices. Each error here is a real one."""

import mmap

import numpy as np
import pyarrow
import pytest
import torch

import trimtab
from align.training.trainer import PackedTrainer
from lmbase.memory import OutOfMemory, minding_memory

TOO_MUCH = 2**60
WAYS = {
    "python": lambda *_, **__: bytearray(TOO_MUCH),
    "torch": lambda *_, **__: torch.empty(TOO_MUCH, dtype=torch.uint8),
    "c++": lambda *_, **__: torch.empty(2**55, device="meta").tensor_split(2**55),
    "numpy": lambda *_, **__: np.empty(TOO_MUCH, np.uint8),
    "arrow": lambda *_, **__: pyarrow.allocate_buffer(TOO_MUCH),
    "mmap": lambda *_, **__: mmap.mmap(-1, TOO_MUCH),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("place", "advice"),
    [
        ("align.training_inputs.open_sources", "data.limit"),
        ("transformers.AutoModelForCausalLM.from_pretrained", "trimtab check"),
    ],
    ids=["reading", "loading"],
)
def test_the_command_gives_advice_in_one_message(command, monkeypatch, way, place, advice):
    monkeypatch.setattr(place, WAYS[way])
    status, _, error = command("run", "r.yaml")
    assert status == 1
    assert error.splitlines()[-1].startswith("Error: The machine ran out of memory")
    assert advice in error
    assert "GPU" not in error


@pytest.mark.parametrize("task", ["sweep", "pipeline"])
def test_a_workflow_stops_and_says_it_once(recipe, monkeypatch, task):
    monkeypatch.setattr(PackedTrainer, "train", WAYS["python"])
    output = recipe.pop("output")
    sweep = {"recipe": recipe, "space": {"lora.r": [2, 4]}, "minimize": "eval.loss"}
    with pytest.raises(trimtab.TrainingError) as caught:
        trimtab.run({"task": task, "output": output} | (sweep if task == "sweep" else {"stages": {"a": recipe}}))
    assert str(caught.value).count("ran out of memory") == 1


def test_a_row_that_quotes_such_an_error_is_not_one():
    with pytest.raises(trimtab.InputError), minding_memory():
        raise trimtab.InputError("line 3: 'Cannot allocate memory' is not a role.")
    with pytest.raises(OutOfMemory), minding_memory():
        raise RuntimeError("unable to mmap 9 bytes from file <a>: Cannot allocate memory (12)")
