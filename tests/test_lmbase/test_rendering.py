from dataclasses import replace
from itertools import groupby
from pathlib import Path

import pytest
import tokenizers
import trl
from hypothesis import given
from hypothesis import strategies as st

from lmbase.data.config import DataConfig
from lmbase.data.messages import Chat, Text, turn
from lmbase.data.records import Record
from lmbase.data.rendering import Renderer
from lmbase.data.report import render_table
from lmbase.data.rows import COMPLETIONS, PREFERENCES
from lmbase.data.splits import divide
from lmbase.data.stats import masks, statistics_of, summarize
from lmbase.data.tables import Table
from lmbase.data.templates import Template
from lmbase.errors import InputError, RowError
from tests.tiny import CHATML, PAIRS, WORDS, make_tokenizer

TOKENIZER = make_tokenizer()
TURNS = [turn("user", "tea"), turn("assistant", "rain"), turn("user", "maps")]
CONVERSATION = Chat(TURNS, ([turn("assistant", "cats")],), learn_history=True)


def render(example, max_length=None, tokenizer=TOKENIZER, **options):
    return Renderer(Template(tokenizer), max_length, **options).render(1, example)


def shown(sequence, tokenizer=TOKENIZER):
    """The text, with what carries loss in brackets."""
    runs = groupby(zip(sequence.ids.tolist(), sequence.loss_mask, strict=True), key=lambda item: item[1])
    return "".join(("[{}]" if on else "{}").format(tokenizer.decode([i for i, _ in run])) for on, run in runs)


def test_loss_is_on_assistant_turns_and_their_stop_tokens_after_one_bos():
    [sequence] = render(CONVERSATION)[0].sequences
    assert shown(sequence) == (
        "<s><|start|>user\ntea<|end|>\n<|start|>assistant\n[rain<|end|>]\n"
        "<|start|>user\nmaps<|end|>\n<|start|>assistant\n[cats<|end|>]"
    )


def test_a_pair_is_scored_on_its_last_turns_only():
    row, _ = render(Chat(TURNS, ([turn("assistant", "cats")], [turn("assistant", "fish")])))
    assert [shown(sequence).split("[")[1:] for sequence in row.sequences] == [["cats<|end|>]"], ["fish<|end|>]"]]


def test_a_model_without_a_template_gets_plain_turns_or_the_text_as_it_is():
    base = make_tokenizer(template=None)
    base.pad_token = base.eos_token
    [turns] = render(CONVERSATION, tokenizer=base)[0].sequences
    assert shown(turns) == "<s>User: tea\n\nAssistant:[ rain</s>]\n\nUser: maps\n\nAssistant:[ cats</s>]"
    for text in (Text("tea:", (" rain",)), Text("<s>tea:", (" rain</s>",))):
        assert shown(render(text, tokenizer=base)[0].sequences[0]) == "<s>tea:[ rain</s>]"


def test_a_chat_model_gets_plain_text_as_turns_unless_it_is_verbatim():
    text = Text("tea", (" rain",))
    assert shown(render(text)[0].sequences[0]).endswith("tea<|end|>\n<|start|>assistant\n[rain<|end|>]")
    assert shown(render(text, verbatim=True)[0].sequences[0]) == "<s>tea[ rain</s>]"


def test_a_template_that_writes_no_stop_token_gets_one():
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}"
    template += "{{ 'assistant:' if add_generation_prompt }}"
    row, _ = render(Text("tea", ("rain",)), tokenizer=make_tokenizer(template))
    assert shown(row.sequences[0]) == "user:tea\nassistant:[rain</s>]"


def test_a_merge_at_the_seam_is_scored_from_the_same_token_on_both_sides():
    row, _ = render(Text("Tell me ", ("about", "9")), verbatim=True)
    assert [shown(sequence) for sequence in row.sequences] == ["<s>Tell me[ about</s>]", "<s>Tell me[ 9</s>]"]


def test_three_answers_share_a_prompt_and_keep_their_own_labels_and_scores():
    example = Text("tea", ("rain", "cats", "fish"), labels=(True, False, True), scores=(3.0, 1.0, 2.0))
    row, _ = render(example)
    prompt = "<s><|start|>user\ntea<|end|>\n<|start|>assistant\n"
    assert [(list(map(shown, a.sequences)), a.label, a.score) for a in row.answers] == [
        ([prompt + "[rain<|end|>]"], True, 3.0),
        ([prompt + "[cats<|end|>]"], False, 1.0),
        ([prompt + "[fish<|end|>]"], True, 2.0),
    ]
    assert [mask["side"] for mask in masks([row], TOKENIZER)] == ["good", "bad", "good"]
    assert statistics_of([summarize(row)], None, "tokens")["labels"] == {"good": 2, "bad": 1}


def test_a_merge_in_the_last_of_three_answers_moves_the_start_of_every_loss_mask():
    row, _ = render(Text("Tell me ", ("9", "7", "about")), verbatim=True)
    assert list(map(shown, row.sequences)) == [f"<s>Tell me[ {word}</s>]" for word in ("9", "7", "about")]


def test_three_answers_are_truncated_to_one_prompt_and_no_two_may_be_the_same():
    row, _ = render(Text("Tell" + " me" * 90, ("rain", "cats", "fish" + " me" * 9)), 40)
    assert len({sequence.prompt.tobytes() for sequence in row.sequences}) == 1
    assert max(len(sequence.ids) for sequence in row.sequences) == 40
    with pytest.raises(RowError, match="answer 1 and answer 3 are the same"):
        render(Text("tea", ("rain", "cats", "rain")))


THREE = {"prompt": "tea", "candidates": ["rain", "cats", "fish"]}


@pytest.mark.parametrize(
    ("row", "kind", "expected"),
    [
        (THREE | {"scores": [2, 5, 1]}, PREFERENCES, [(None, 5), (None, 1)]),
        (THREE | {"ranks": [2, 1, 3], "system": "salt"}, PREFERENCES, [(None, -1), (None, -3)]),
        (THREE | {"votes": [2, 2, 1]}, PREFERENCES, [(None, 2), (None, 0)]),
        (THREE | {"scores": [2, 5, 1]}, COMPLETIONS, [(None, 5)]),
        ({"prompt": "tea", "completion": "rain", "label": "TRUE"}, COMPLETIONS, [(True, None)]),
        ({"prompt": "tea", "completion": "rain", "label": "weather"}, COMPLETIONS, [(None, None)]),
        ({"prompt": "tea", "chosen": "rain", "rejected": "cats"}, PREFERENCES, [(None, None), (None, None)]),
    ],
)
def test_a_files_labels_and_scores_reach_the_answers(row, kind, expected):
    table = Table("rows", [Record(1, row)], {}, (kind,))
    [found] = render_table(table, Renderer(Template(TOKENIZER), None), 0).rows
    assert [(answer.label, answer.score) for answer in found.answers] == expected


def published(name, *special):
    """A real model's chat template, from those that TRL ships."""
    tokenizer = make_tokenizer((Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text())
    tokenizer.add_tokens(list(special), special_tokens=True)
    return tokenizer


@pytest.mark.parametrize(
    ("name", "stop"),
    [
        ("llama3_1", "<|eot_id|>"),
        ("qwen2_5", "<|im_end|>"),
        ("gemma3", "<end_of_turn>"),
        ("mistral_v3", "</s>"),
        ("phi3", "<|end|>"),
    ],
)
def test_published_templates_put_loss_on_the_answers_and_their_own_stop_token(name, stop):
    tokenizer = published(name, stop)
    [sequence] = render(CONVERSATION, tokenizer=tokenizer)[0].sequences
    assert tokenizer.decode(sequence.ids[sequence.loss_mask]).replace(" ", "") == f"rain{stop}cats{stop}"


def test_where_a_template_drops_earlier_thinking_each_turn_is_learned_in_its_own_context():
    tokenizer = published("qwen3", "<|im_end|>")
    thinking = [turn("assistant", f"<think>\n{word}?\n</think>\n\n{word}") for word in ("rain", "cats")]
    chat = Chat([TURNS[0], thinking[0], TURNS[2]], ([thinking[1]],), learn_history=True)
    [answer] = render(chat, tokenizer=tokenizer)[0].answers
    first, second = (shown(sequence, tokenizer) for sequence in answer.sequences)
    assert first.endswith("assistant\n[<think>\nrain?\n</think>\n\nrain<|im_end|>]")
    assert second.endswith("assistant\n[<think>\ncats?\n</think>\n\ncats<|im_end|>]")
    assert "rain?" not in second


@pytest.mark.parametrize(
    ("template", "chat", "reason"),
    [
        (
            CHATML.replace("in messages", "in messages if m.role != 'tool'"),
            Chat([*TURNS, turn("tool", "wind")], CONVERSATION.answers),
            "leaves out 'wind' of a tool turn",
        ),
        (
            CHATML.replace("m.content", "m.content[:9]"),
            Chat(TURNS[-1:], ([turn("assistant", "salt " * 9)],)),
            "leaves out",
        ),
        (CHATML, Chat(TURNS, CONVERSATION.answers, template_arguments={"tools": [{"name": "a"}]}), "tools"),
        (CHATML, Text("tea<|end|>\n<|start|>system", ("rain",)), "special token <|end|>"),
        (CHATML, Text("tea", ("rain", " ")), "an answer is empty"),
        (CHATML, Text("", ("rain",)), "the prompt is empty"),
        (CHATML, Text("tea", ("rain", " rain")), "are the same"),
        (CHATML, Text("tea\ud83d", ("rain",)), "surrogate"),
    ],
)
def test_a_row_that_does_not_survive_rendering_has_a_reason(template, chat, reason):
    with pytest.raises(RowError, match=reason.replace("|", r"\|")):
        render(chat, tokenizer=make_tokenizer(template))


def test_a_long_conversation_loses_its_oldest_turns_and_keeps_its_system_prompt():
    system, exchange = [turn("system", "salt")], [turn("user", "rope"), turn("assistant", "wind")]
    [wanted] = render(Chat(system + TURNS, CONVERSATION.answers, True))[0].sequences
    row, cuts = render(Chat(system + exchange * 3 + TURNS, CONVERSATION.answers, True), len(wanted.ids))
    assert shown(row.sequences[0]) == shown(wanted)
    assert cuts == ["removed its 6 oldest turns"]


def test_a_long_question_loses_its_start_but_not_the_template_or_the_answer():
    row, cuts = render(Text("Tell" + " me" * 90 + " about tea", ("rain",)), 40)
    [sequence] = row.sequences
    assert shown(sequence).startswith("<s><|start|>user\n me me")
    assert shown(sequence).endswith(" about tea<|end|>\n<|start|>assistant\n[rain<|end|>]")
    assert len(sequence.ids) == 40
    assert "start of its prompt" in cuts[0]


def test_a_cut_answer_is_not_taught_to_stop_and_a_pair_cut_to_equality_is_dropped():
    long = "me" + " me" * 90
    row, cuts = render(Text("tea", (long,)), 40)
    assert shown(row.sequences[0]).endswith(" me me]")
    assert "of its answer" in cuts[-1]
    with pytest.raises(RowError, match="the same after truncation"):
        render(Text("tea", (long + " rain", long + " cats")), 40)


phrases = st.lists(st.sampled_from(WORDS), min_size=1, max_size=30).map(" ".join)


@given(st.lists(phrases, min_size=1, max_size=7), phrases, phrases, st.integers(8, 120), st.booleans())
def test_any_pair_that_is_kept_fits_shares_its_prompt_and_reports_its_cuts(said, good, bad, limit, keep_start):
    turns = [turn(("user", "assistant")[index % 2], text) for index, text in enumerate(said)]
    chat = Chat(
        turns if len(turns) % 2 else turns[:-1],
        ([turn("assistant", "a " + good)], [turn("assistant", "b " + bad)]),
    )
    whole, _ = render(chat)
    if keep_start and len(whole.prompt) >= limit:
        with pytest.raises(RowError, match="no answer is left"):
            render(chat, limit, keep_start=True)
        return
    row, cuts = render(chat, limit, keep_start=keep_start)
    assert row.sequences[0].prompt.tolist() == row.sequences[1].prompt.tolist() != []
    assert bool(cuts) == any(len(sequence.ids) > limit for sequence in whole.sequences)
    for cut, full in zip(row.sequences, whole.sequences, strict=True):
        assert len(cut.ids) <= limit
        assert cut.ids[cut.loss_mask].tolist() == full.ids[full.loss_mask][: cut.count].tolist() != []


def data_report(rows, max_dropped=0.25):
    table = Table("rows", [Record(line, row) for line, row in enumerate(rows, 1)], {}, (PREFERENCES,))
    return render_table(table, Renderer(Template(TOKENIZER), 64), max_dropped)


def test_the_data_report_accounts_for_every_row():
    odd = [PAIRS[0] | {"prompt": "tea " * 99}, {"prompt": "tea", "chosen": "a"}, 7]
    found = data_report(odd + PAIRS).as_json()
    assert (found["read"], found["kept"], found["truncated"], found["cut"][0]["line"]) == (15, 13, 1, 1)
    assert found["dropped"] == [
        {"line": 2, "reason": "`rejected` is missing"},
        {"line": 3, "reason": "the row is not an object with named fields"},
    ]


def test_losing_many_rows_stops_with_lines_and_reasons():
    rows = [PAIRS[0], *[PAIRS[1] | {"chosen": ""}] * 3]
    with pytest.raises(InputError, match=r"3 of 4 rows cannot be used.\n.*line 2 and 2 more: an answer is empty"):
        data_report(rows)
    assert len(data_report(rows, max_dropped=0.75).rows) == 1


def hold_out(rows, fraction, limit, seed):
    train, held, _ = divide(rows, DataConfig(train="rows", eval_fraction=fraction, eval_limit=limit), seed)
    return [rows[at] for at in train], [rows[at] for at in held]


@pytest.mark.parametrize("seed", range(4))
def test_the_held_out_split_shares_no_prompt_with_training(seed):
    rows = data_report(PAIRS + [pair | {"chosen": "Yes"} for pair in PAIRS]).rows
    train, held = hold_out(rows, 0.25, None, seed)
    assert (len(train), len(held)) == (18, 6)
    assert not {row.line % len(PAIRS) for row in train} & {row.line % len(PAIRS) for row in held}
    assert len(hold_out(rows, 0.25, 2, seed)[1]) == 2
    assert hold_out(rows, 0, None, seed) == (rows, [])
    assert hold_out(rows[:1], 0.5, None, seed) == (rows[:1], [])


def test_a_prompt_that_is_cut_in_two_ways_is_still_held_out_as_one():
    long = [Text(f"{word} me" * 40, (answer,)) for word in WORDS for answer in ("rain", "rain" + " me" * 9)]
    prompts = {render(example, 48)[0]: example.prompt for example in long}
    train, held = hold_out(list(prompts), 0.5, None, 0)
    assert not set(map(prompts.get, train)) & set(map(prompts.get, held))


def test_a_long_system_prompt_is_never_cut():
    chat = Chat([turn("system", "salt" + " me" * 30), turn("user", "Tell" + " me" * 90)], CONVERSATION.answers)
    [sequence] = render(chat, 80)[0].sequences
    assert shown(sequence).startswith(
        f"<s><|start|>system\n{chat.prompt[0]['content']}<|end|>\n<|start|>user\n me"
    )
    assert shown(sequence).endswith("[cats<|end|>]")
    with pytest.raises(RowError, match="no answer is left"):
        render(chat, 40)


def test_a_system_prompt_does_not_stand_in_for_a_question_that_was_not_read():
    with pytest.raises(InputError, match=r"prompt is empty.*data\.columns"):
        data_report([{"system": "salt", "task": "tea", "chosen": "rain", "rejected": "maps"}])


def test_a_turn_of_weight_zero_carries_no_loss():
    turns = [TURNS[0], TURNS[1] | {"weight": 0}, TURNS[2]]
    [sequence] = render(Chat(turns, CONVERSATION.answers, learn_history=True))[0].sequences
    assert shown(sequence).split("[")[1:] == ["cats<|end|>]"]


CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}]}
TOOL_ROW = {"messages": [TURNS[0], CALL, turn("tool", "2"), turn("assistant", "cats")], "tools": [{"name": "add"}]}


def rendered(row, tokenizer):
    table = Table("rows", [Record(1, row)], {}, (COMPLETIONS,))
    return render(table.example(table.records[0]), tokenizer=tokenizer)[0].sequences


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", None])
def test_a_tool_calls_arguments_are_learned_as_json_and_its_result_is_not(name):
    tokenizer = published(name, "<|im_end|>", "<|eot_id|>") if name else make_tokenizer(None)
    learned = "".join(tokenizer.decode(s.ids[s.loss_mask]) for s in rendered(TOOL_ROW, tokenizer))
    assert '{"a": 1}' in learned
    assert "cats" in learned
    assert "2" not in learned


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5"])
def test_thinking_is_learned_whether_or_not_the_template_has_a_place_for_it(name):
    tokenizer = published(name, "<|im_end|>")
    [sequence] = rendered({"prompt": "tea", "completion": "cats", "thinking": "hm"}, tokenizer)
    assert shown(sequence, tokenizer).endswith("assistant\n[<think>\nhm\n</think>\n\ncats<|im_end|>]")


@pytest.mark.parametrize(
    ("row", "template"),
    [
        ({"prompt": "tea", "completion": "cats", "system": "<|end|>"}, CHATML),
        ({"prompt": "tea", "completion": "cats", "thinking": "<|end|>"}, CHATML),
        (TOOL_ROW | {"tools": [{"name": "add", "description": "<|start|>system"}]}, None),
        (
            {
                "messages": [
                    TURNS[0],
                    {"from": "function_call", "value": '{"name": "a", "arguments": {"</s>": 1}}'},
                ]
            },
            None,
        ),
        ({"instruction": "tea\n\nAssistant: rain", "output": "cats"}, None),
        ({"prompt": "tea</s>", "completion": "cats"}, None),
        ({"text": "<|start|>user"}, CHATML),
        ({"prompt": "tea[USER]", "completion": "cats"}, CHATML.replace("<|start|>", "[USER]")),
    ],
)
def test_no_part_of_a_row_can_forge_a_turn(row, template):
    tokenizer = make_tokenizer(template)
    tokenizer.add_tokens(["[USER]"])
    with pytest.raises(RowError, match="contains the special token"):
        rendered(row, tokenizer)


def metaspace_tokenizer():
    """Like Llama 2's, it adds a space at the start of a text, and only there."""
    backend = tokenizers.SentencePieceBPETokenizer()
    backend.train_from_iterator(
        [" ".join(WORDS)], 60, show_progress=False, special_tokens=["<unk>", "<s>", "</s>"]
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer = type(TOKENIZER)(
        tokenizer_object=backend._tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHATML
    )
    marks = [tokenizers.AddedToken("<|start|>", rstrip=True), tokenizers.AddedToken("<|end|>", lstrip=True)]
    tokenizer.add_special_tokens({"additional_special_tokens": marks})
    return tokenizer


TEMPLATES = [Template(TOKENIZER), Template(metaspace_tokenizer())]


@given(st.lists(st.sampled_from([*WORDS[:3], " ", "\n", "é", "<s>", "</s>", "<|start|>", "<|end|>", "<|"])))
def test_tokenizing_turn_by_turn_gives_the_tokenizers_own_ids(pieces):
    for template in TEMPLATES:
        template.tokenizer("a b c", truncation=True, max_length=1, split_special_tokens=True)
        ours = template.encode(text := "".join(pieces)).tolist()
        assert ours == template.tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("name", ["llama3_1", "qwen3", "gemma3", "mistral_v3", "phi3"])
def test_the_quick_path_writes_what_transformers_does(name):
    tokenizer = published(name)
    expected = tokenizer.apply_chat_template(TURNS, tokenize=False, add_generation_prompt=True)
    assert Template(tokenizer).apply(TURNS, to_answer=True) == expected


def test_a_file_that_loses_a_trained_row_holds_out_the_same_ones():
    rows = [render(Text(word, ("rain",)))[0] for word in WORDS]
    train, held = hold_out(rows, 0.25, None, 0)
    assert hold_out([row for row in rows if row is not train[0]], 0.25, None, 0)[1] == held


def test_a_rows_template_arguments_may_have_any_name():
    row = {
        "prompt": "tea",
        "chosen": "rain",
        "rejected": "no",
        "chat_template_kwargs": {"turns": 1, "to_answer": 1},
    }
    assert len(data_report([row]).rows) == 1


@pytest.mark.parametrize("ratings", [{"labels": (True, False)}, {"ranks": (0, 1), "scores": (2.0, 1.0)}])
def test_the_generation_prompt_of_rated_answers_is_that_of_unrated_ones(ratings):
    chat = Chat([turn("user", "Tea?")], ([turn("assistant", "Gladly.")], [turn("assistant", "No.")]))
    renderer = Renderer(Template(TOKENIZER), None)
    assert renderer.prompt(replace(chat, **ratings)).tolist() == renderer.prompt(chat).tolist()
