import json

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from attribution.airrep import AirRep
from attribution.corpus import PlainText, plain_text
from attribution.encoder import network, pretrained
from attribution.encoder.head import Head, Lexicon
from attribution.encoder.inputs import EncoderInput, tokenize
from attribution.encoder.losses import backward_in_chunks, ranking_loss
from attribution.encoder.network import Encoder
from attribution.labels.lds import pool
from lmbase.data.messages import Chat, Text, turn
from lmbase.errors import InputError
from lmbase.models.hub import locate_model
from tests import tiny

ROWS = tiny.LESSONS[:7]
TOKENIZER = tiny.make_tokenizer()


def plain_mean(base, row):
    ids = TOKENIZER(f"Question: {row['prompt']}\nAnswer: {row['completion']}", return_tensors="pt").input_ids
    return base(input_ids=ids)[0][0].mean(0).detach()


def stored(folder, layers=None):
    return Encoder.load(locate_model(str(folder)), layers)


@pytest.fixture
def trained(encoder_folder):
    torch.manual_seed(0)
    plain, lexicon = stored(encoder_folder), Lexicon(torch.rand(tiny.VOCABULARY), torch.tensor(2.0))
    return Encoder(plain.base, plain.tokenizer, Head(torch.nn.Linear(32, 8), lexicon, split=True, sharpness=0.5))


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "mpnet", "modernbert", "t5"])
def test_any_encoder_loads_untrained_whole_or_by_half(kind, tmp_path):
    special = {"modernbert": dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)}
    base = tiny.make_encoder(kind, **special.get(kind, {"d_ff": 24, "d_kv": 8} if kind == "t5" else {}))
    base.save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    means = torch.stack([plain_mean(base.get_encoder() if kind == "t5" else base, row) for row in ROWS])
    whole = AirRep.from_pretrained(tmp_path).encode(ROWS)
    assert whole == pytest.approx(torch.nn.functional.normalize(means), abs=1e-5)
    half = stored(tmp_path, layers=1)
    half.save(tmp_path / "half")
    assert stored(tmp_path / "half").fingerprint == half.fingerprint
    first = transformers.AutoModel.from_pretrained(tmp_path / "half")
    assert first.config.num_hidden_layers == 1
    assert all(torch.equal(weight, base.get_parameter(name)) for name, weight in first.named_parameters())
    means = torch.stack([plain_mean(first.get_encoder() if kind == "t5" else first, row) for row in ROWS])
    assert AirRep(half).encode(ROWS) == pytest.approx(torch.nn.functional.normalize(means), abs=1e-5)
    assert not np.array_equal(AirRep(half).encode(ROWS), whole)
    assert np.isfinite(AirRep(half).encode([{"prompt": "tea " * 900, "completion": "x" * 900}])).all()


def test_the_format_of_the_papers_checkpoint_loads(tmp_path):
    base, projector = tiny.make_encoder().bfloat16(), torch.nn.Linear(16, 16).bfloat16()
    weights = {f"bert.{name}": weight for name, weight in base.state_dict().items()}
    save_file(
        weights | {f"projector.{n}": w for n, w in projector.state_dict().items()}, tmp_path / "model.safetensors"
    )
    (tmp_path / "config.json").write_text(json.dumps(base.config.to_dict() | {"model_type": "airrep"}))
    TOKENIZER.save_pretrained(tmp_path)
    expected = projector.float()(torch.stack([plain_mean(base.float(), row) for row in ROWS])).detach()
    released = AirRep.from_pretrained(tmp_path)
    released.save_pretrained(tmp_path / "again")
    for loaded in (released, AirRep.from_pretrained(tmp_path / "again")):
        assert loaded.encode(ROWS) == pytest.approx(expected, abs=1e-5)
    assert stored(tmp_path).sharpness == stored(tmp_path / "again").sharpness == 1


def test_a_saved_encoder_is_the_same_and_its_base_loads_in_plain_transformers(trained, tmp_path):
    trained.save(tmp_path)
    again = stored(tmp_path)
    assert (again.fingerprint, again.sharpness) == (trained.fingerprint, 0.5)
    assert np.array_equal(AirRep(again).encode(ROWS), AirRep(trained).encode(ROWS))
    base = transformers.AutoModel.from_pretrained(tmp_path)
    assert torch.equal(plain_mean(base, ROWS[0]), plain_mean(trained.base, ROWS[0]))


def test_a_newer_or_broken_encoder_is_refused(trained, tmp_path, monkeypatch):
    trained.save(tmp_path)
    (tmp_path / pretrained.HEAD).write_bytes(b"cut")
    with pytest.raises(InputError, match="The head"):
        AirRep.from_pretrained(tmp_path)
    monkeypatch.setattr(pretrained, "FORMAT_VERSION", 0)
    with pytest.raises(InputError, match="newer Trimtab"):
        AirRep.from_pretrained(tmp_path)


def test_a_rows_vector_does_not_depend_on_its_batch_mates(trained):
    encode = AirRep(trained).encode
    assert encode(ROWS) == pytest.approx(np.vstack([encode([row]) for row in ROWS]), abs=1e-5)


def test_what_is_not_a_list_of_rows_is_refused(trained):
    for rows in ([], ROWS[0], "rows.jsonl"):
        with pytest.raises(InputError, match="list of one or more rows"):
            AirRep(trained).encode(rows)


def test_chunked_gradients_are_the_plain_ones(trained, monkeypatch):
    monkeypatch.setattr(network, "_CPU_TOKENS", 100)
    inputs = trained.tokenize([Text(row["prompt"], (row["completion"],)) for row in tiny.LESSONS[:12]])
    subsets, labels = torch.tensor([[3, 4, 5], [5, 6, 7], [8, 9, 3], [10, 11, 4]]), torch.randn(3, 4)

    def embed(places):
        chunk = [inputs[place] for place in places]
        return trained.head(trained.features(chunk, states=2), chunk)

    def loss_of(table):
        return ranking_loss(pool((table[:3] @ table.T)[:, subsets], 1.0), labels)

    chunks = list(trained.batches(inputs))
    ours, chunked = backward_in_chunks(embed, chunks, loss_of), tiny.gradient(trained)
    (plain := loss_of(embed(range(12)))).backward()
    assert len(chunks) > 3
    assert ours == pytest.approx(plain.item())
    assert tiny.distance(chunked, tiny.gradient(trained)) < 1e-4


@given(st.integers(0, 400), st.integers(0, 400))
def test_a_long_row_keeps_the_end_of_its_prompt_and_the_start_of_its_answer(before, after):
    said = PlainText("rain " * before + "why?", "because" + " tea" * after)
    [item] = tokenize(TOKENIZER, [said], 64)
    assert len(item.ids) <= 64
    assert TOKENIZER.decode(item.ids[: item.answer_start]).endswith("why?\nAnswer:")
    assert TOKENIZER.decode(item.ids[item.answer_start :]).startswith(" because")
    assert item.is_truncated == (TOKENIZER.decode(item.ids) != "<s>Question: {}\nAnswer: {}".format(*said))


def test_the_lexicon_matches_the_rare_tokens_that_answers_add_to_their_prompts():
    rows = [[1, 2, 0, 2, 7], [1, 2, 0, 2, 8], [3, 4, 0, 7, 7], [7, 4, 0, 7, 4]]  # two of prompt, three of answer
    inputs = [EncoderInput(ids, 2, False, len(ids)) for ids in rows]
    lexicon = Lexicon.fit(inputs + [EncoderInput([0], 0, False, 1)] * 95, 9, 3.0)
    vectors, weight = lexicon(inputs), np.log(100 / 4) ** 2
    same, twin, reworded, copied = (vectors @ vectors[0]).tolist()
    assert same == reworded == pytest.approx(9 * weight**2 / (1 + weight**2))
    assert (abs(twin) < 0.15 * same, copied) == (True, 0)
    assert not lexicon([EncoderInput([5, 5], 1, False, 2)]).any()


def test_a_special_token_in_a_row_stays_text():
    [item] = tokenize(TOKENIZER, [PlainText("a </s> b", "</s>")], 64)
    assert TOKENIZER.eos_token_id not in item.ids


def test_every_turn_that_carries_loss_is_part_of_the_answer():
    history, last = [turn("user", "a"), turn("assistant", "b"), turn("user", "c")], ([turn("assistant", "d")],)
    assert plain_text(Chat(history, last, learn_history=True)) == ("a\nc", "b\nd")
    assert plain_text(Chat(history, last)) == ("a\nb\nc", "d")
