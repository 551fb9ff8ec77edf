"""The tool-use, multiple-choice and math rewards."""

import json
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from l2t.errors import UserError
from l2t.rewards import builtin
from tests.scoring import scorer_for


def score(kind, answer, response):
    return builtin.score(response, {"kind": kind, "answer": answer}, timeout_s=10)


def gold(*calls):
    return json.dumps([{"Action": name, "Action_Input": arguments} for name, arguments in calls])


def written(*calls, **style):
    return "\n".join(f"Action: {name}\nAction Input: {json.dumps(arguments, **style)}" for name, arguments in calls)


def test_every_real_tool_use_answer_scores_1(shared):
    rows = [json.loads(line) for line in (shared / "data/tooluse/test.json").read_text().splitlines()]
    responses = [
        "\n".join(
            f"Action: {call['Action']}\nAction Input: {call['Action_Input']}" for call in json.loads(row["answer"])
        )
        for row in rows
    ]
    with scorer_for(rows, workers=2) as scorer:
        rewards = scorer.score(list(zip(responses, rows, strict=True)))
    assert [(reward.score, reward.extras["merged_acc"]) for reward in rewards] == [(1, 1)] * 68


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8) | st.just("Action: x\nAction Input: {"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=6,
)
names = st.sampled_from(["find", "[Optional]update", "get user/v2"])
call_lists = st.lists(st.tuples(names, st.dictionaries(st.text(max_size=4), json_values, max_size=3)), min_size=1)


@given(call_lists, st.randoms(use_true_random=False))
def test_the_same_calls_pass_in_any_order_and_layout(calls, random):
    shuffled = random.sample(calls, len(calls))
    plain = score("tooluse", gold(*calls), written(*calls))
    other = score("tooluse", gold(*calls), "Thought: so\n" + written(*shuffled, indent=2, sort_keys=True) + "\nDone.")
    assert (other.score, other.feedback, other.pred) == (1, "", plain.pred)
    assert score("tooluse", gold(*calls), written(*calls, calls[0])).score == 0


def test_a_wrong_early_call_passes_only_the_merged_comparison():
    expected = gold(("get", {"id": 1}), ("get", {"id": 2}))
    reward = score("tooluse", expected, written(("get", {"id": 9}), ("get", {"id": 2})))
    assert (reward.score, reward.extras) == (0, {"incorrect_format": 0, "merged_acc": 1})
    assert reward.feedback == 'Called: get {"id": 9}; get {"id": 2}\nExpected: get {"id": 1}; get {"id": 2}'


@pytest.mark.parametrize(
    ("response", "correct", "incorrect_format"),
    [
        ('Action: get\r\nAction Input: {"id": 1.0} and so on', 1, 0),
        ('Action: get\nAction Input:\n```json\n{"id": 1}\n```', 1, 0),
        ('My next Action: a lookup.\nAction: get\nAction Input: it is {"id": 1}', 1, 0),
        ('<think>Action: put\nAction Input: {}</think>Action: get\nAction Input: {"id": 1}', 1, 0),
        ('Action: get\nAction Input: {"id": true}', 0, 0),
        ('Action: get\nAction Input: {"id": "1"}', 0, 0),
        ('Action: get\nAction Input: [{"id": 1}]', 0, 0),
        ('Action: get it\nAction Input: {"id": 1}', 0, 0),
        ('Action: get\nAction Input: {"id": "\\ud800"}', 0, 0),
        ("I would call get.", 0, 1),
        ("Action: get\nAction Input: {'id': 1}", 0, 1),
        ('Action: get\nAction Input: {"a": {"id": 1}', 0, 1),
        ('Action: get\nAction Input: {"id": NaN}', 0, 1),
        ('Action: get\nAction Input: {"id": 1}\nAction: put', 0, 1),
        pytest.param("Action: get\nAction Input: " + "[" * 100_000, 0, 1, id="deep"),
    ],
)
def test_tool_use_responses(response, correct, incorrect_format):
    reward = score("tooluse", gold(("get", '{"id": 1}')), response)
    assert (reward.score, reward.acc, reward.extras["incorrect_format"]) == (correct, correct, incorrect_format)
    assert (reward.pred == "") == bool(incorrect_format)
    assert (b'Expected: get {"id": 1}' in reward.feedback.encode()) != bool(correct)


@given(st.sampled_from(string.ascii_uppercase), st.sampled_from(string.ascii_uppercase), st.text())
def test_the_last_answer_tag_decides(answer, chosen, reasoning):
    reward = score("mcq", answer, f"<answer>{answer}</answer>{reasoning}<answer>\n{chosen}\n</answer>")
    assert (reward.score, reward.pred, reward.extras["incorrect_format"]) == (chosen == answer, chosen, 0)
    assert (f"correct answer is {answer}" in reward.feedback) == (chosen != answer)


@pytest.mark.parametrize("response", ["B", "B</answer>", "<answer>B", "<answer></answer>", "<answer>A or B</answer>"])
def test_multiple_choice_without_a_tagged_letter_is_a_format_error(response):
    reward = score("mcq", "B", response)
    assert (reward.score, reward.pred, reward.extras["incorrect_format"]) == (0, "", 1)


@pytest.mark.parametrize(
    ("answer", "response", "correct"),
    [
        ("0.5", r"So $\boxed{\frac{2}{4}}$, in 3 steps.", 1),
        ("(x+1)^2", r"\boxed{x^2+2x+1}", 1),
        (r"2\sqrt2", r"First \boxed{3}. No: \boxed{\sqrt{8}}", 1),
        (r"\{1,2\}", r"\boxed{\left\{2,1\right\}}", 1),
        (r"By symmetry it is $\boxed{4}$, not 5.", r"\boxed{4}", 1),
        ("3 * 4 = 12\n#### 1,000", "The answer is 7? No.\n#### 1000\n\nQuestion: 5 apples", 1),
        ("72", "#### 72 dollars", 1),
        ("7", "#### Step 1\nWe get 3.\n#### Step 2: add\nThat makes 7.", 1),
        ("12", "The answer is 12, as 3*4=12", 1),
        ("7", "Answer: 7 (3+4)", 1),
        ("12", "<answer>12</answer> of 13", 1),
        (r"2\sqrt{3}", r"The answer is 2\sqrt{3}.", 1),
        ("1e-05", r"\boxed{0.00001}", 1),
        (r"\frac{1}{3}", r"\boxed{0.333333}", 1),
        ("2", r"The answer is 2\sqrt{3}.", 0),
        ("3", r"\boxed{3}. No: \boxed{4}", 0),
        ("3", "The answer is 3 or 4", 0),
        ("46", "12 34", 0),
        ("0.0000002", r"\boxed{0.0000001}", 0),
        ("(1, 2]", r"\boxed{(1, 2)}", 0),
    ],
)
def test_math_answers(answer, response, correct):
    reward = score("math", answer, response)
    assert (reward.score, reward.extras["incorrect_format"]) == (correct, 0)
    assert (f"The correct answer is {answer}" in reward.feedback) != bool(correct)


@pytest.mark.parametrize("response", ["", "I cannot say.", r"3, so \boxed{3", r"3 \boxed{}"])
def test_math_without_a_final_answer_is_a_format_error(response):
    reward = score("math", "3", response)
    assert (reward.score, reward.pred, reward.extras["incorrect_format"]) == (0, "", 1)


@given(st.integers(-999, 999), st.integers(1, 9))
def test_equal_numbers_are_one_vote(halves, factor):
    forms = [f"#### {halves / 2}", f"\\boxed{{\\frac{{{halves * factor}}}{{{2 * factor}}}}}"]
    first, second = (score("math", "1000", form) for form in forms)
    assert first.pred == second.pred != ""


def test_an_answer_that_hangs_the_verifier_costs_one_sample():
    row = {"kind": "math", "answer": "3"}
    with scorer_for([row], timeout_s=2) as scorer:
        hung, fine = scorer.score([(r"\boxed{9^{9^{9}} \mod 7^{7^{9}}}", row), (r"\boxed{3}", row)])
    assert "reward.timeout_s" in hung.reason
    assert fine.score == 1


@pytest.mark.parametrize(
    "row",
    [
        {"kind": "essay", "answer": "x"},
        {"kind": "mcq", "answer": "Paris"},
        {"kind": "mcq"},
        {"kind": "math", "answer": " "},
        {"kind": "tooluse", "answer": "get()"},
        {"kind": "tooluse", "answer": "[]"},
        {"kind": "tooluse", "answer": '[{"Action": "get"}]'},
        {"kind": "tooluse", "answer": gold(("get", "{id: 1}"))},
        {"kind": "tooluse", "answer": "[" * 100_000},
        {"kind": "code", "tests": "-"},
        {"kind": "code", "tests": "assert f(1) = 2"},
        {"kind": "code", "tests": {"inputs": [], "outputs": []}},
        {"kind": "code", "tests": {"inputs": ["1"], "outputs": []}},
        {"kind": "code", "tests": {"inputs": ["1"], "outputs": ["1"], "testtype": "functional"}},
        {"kind": "code", "tests": {"inputs": ["one"], "outputs": ["1"], "fn_name": "f"}},
        {"kind": "code", "tests": [{"input": "1"}]},
        {"kind": "code", "tests": 3},
    ],
)
def test_a_malformed_gold_answer_is_refused_with_its_row(row):
    with pytest.raises(UserError, match=r"^rows\.jsonl:2: .{20,300}$"):
        scorer_for([{"kind": "mcq", "answer": "A"}, row])


@pytest.mark.parametrize(
    ("text", "arguments", "correct", "merged"),
    [(" ", {}, 1, 1), ('{"id": 1} (the first)', {"id": 1}, 1, 1), ("{id: 1}", {"id": 1}, 0, 0), ("None", {}, 0, 1)],
)
def test_a_gold_input_that_is_not_json_costs_at_most_its_own_row(text, arguments, correct, merged, capsys):
    rows = [{"kind": "tooluse", "answer": gold(("get", each))} for each in ("{}", text)]
    with scorer_for(rows) as scorer:
        [reward] = scorer.score([(written(("get", arguments)), rows[1])])
    assert (reward.acc, reward.extras["merged_acc"]) == (correct, merged)
    warning = capsys.readouterr().err
    assert warning == "" if correct else "1 of 2 rows" in warning and "rows.jsonl:2" in warning
