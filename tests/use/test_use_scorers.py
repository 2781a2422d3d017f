"""The built-in scorers read an answer as a person does."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from fa2_recipes import data
from fa2_recipes.errors import InputError
from fa2_recipes.evaluation import metrics
from fa2_recipes.evaluation.metrics import verifier
from fa2_recipes.evaluation.metrics.metric import Attempt


def score(metric, reply, reference, prompt="Question", **fields):
    question = data.Question("line 1", [{"role": "user", "content": prompt}], None, {}, {}, [], [])
    vars(question).update(fields)
    return metrics.load([metric])[0].score([Attempt(question, reference, reply)])[0]


def wrong(metric, cases, **more):
    return [case for case in cases if score(metric, *case[:2], **more) != case[2]]


MARKED = [
    (r"So \boxed{18} eggs in 3 days.", "18", 1), (r"\boxed{20}, and not 18.", "18", 0),
    ("#### 42\nCheck: 42 / 7 = 6", "42", 1), ("<answer>7</answer> in 2 steps", "7", 1),
    ("It is 56.", r"There are $\boxed{56}$ seats in 7 rows.", 1), ("It is 7.", "<answer>56</answer> in 7 rows", 0),
    ("It is 9.", "4 + 5\n#### 9\nSource: page 3", 1), (r"\boxed{12}. No, I slipped: \boxed{14}", "14", 1),
    (r"\boxed{12}. No, I slipped: \boxed{14}", "12", 0), (r"<answer>\boxed{5} of 8</answer>", "5", 1),
    ("#### Step 1\nAdd them to get 12", "12", 1), ("#### 2. Add them\nThat gives 12", "12", 1),
    (r"Put it in \boxed{}. It is 4", "4", 1), (r"\boxed{3} <answer>4</answer>", "4", 1),
    (r"\boxed{200}. The final answer is 455. It took 2 steps.", "455", 1), (r"$\boxed 5$ of 8", "5", 1),
    ("<answer>72 eggs in 3 days</answer>", "72", 1), (r"\boxed{72 \text{ eggs in 3 days}}", "3", 0),
]  # fmt: skip
SPELLED = [
    ("3*10**5", "300000", 1), ("It is at 3:45", "3:45", 1), ("It is at 4:45", "3:45", 0),
    ("So 2+3 = <<2+3=5>>5", "5", 1),
    ("It takes 3 1/2 hours.", "3.5", 1), ("It takes 3 1/2 hours.", "0.5", 0), ("3½", "7/2", 1),
    (r"\boxed{-1\frac{1}{2}}", "-1.5", 1), (r"$\frac34$", "0.75", 1), (r"It has $25\,000$ people.", "25000", 1),
    ("25\u202f000 people", "25000", 1), ("It is 48 m^2.", "48", 1), ("It is 48 m^2.", "2", 0), ("48 cm³", "48", 1),
    (r"\boxed{48 \text{ m}^2}", "48", 1), ("About 3\xd710^5 km.", "300000", 1), ("3 \xd7 10⁻² s", "0.03", 1),
    (r"$7 \times 10^{5}$", r"2 \times 10^{5}", 0), ("It is 3.5", "3,5", 1), ("It is 5", "3,5", 0),
    ("1234.56", "1.234,56", 1), ("0.125", "0,125", 1), ("1250", "1,250", 1), ("2.5 million", "2500000", 1),
    ("25%", "0.25", 1), ("25%", "25", 1), ("0.25%", "25%", 0), ("0.3333", "1/3", 1), ("0.33", "1/3", 0),
    ("0.0000001", "0.0000002", 0), ("0.3", "0.30000000000000004", 1), (r"\boxed{\$1{,}200}", "1200", 1),
    (r"\boxed{90^\circ}", "90", 1), ("It is **42**.", "42", 1), (r"\boxed{x = 5}", "5", 1), ("", "5", 0),
]  # fmt: skip
FORMULAS = [
    (r"\boxed{3\sqrt{2}}", r"5\sqrt{2}", 0), (r"\boxed{\sqrt{50}}", r"5\sqrt{2}", 1), ("It is 2.", r"\sqrt{2}", 0),
    ("The side is 3√2 long.", "2", 0), (r"The side is 3\sqrt{2} long.", "3", 0), ("It is 3√2.", r"3\sqrt{2}", 1),
    (r"\boxed{4}", r"4\pi", 0), ("The area is 4π.", "4", 0), (r"\boxed{(1, 5)}", "(3, 5)", 0),
    ("The point is (1,5).", "5", 0), (r"\boxed{x^2 + 1}", "2x + 1", 0), ("So it is 2x + 1.", "1", 0),
    (r"\boxed{2^{10}}", "1024", 1), ("There are 2^10 ways.", "10", 0), (r"\boxed{17, 18}", "18", 0),
    (r"\boxed{17 \text{ or } 18}", "18", 0), (r"\boxed{\frac{\sqrt{3}}{2}}", "2", 0), (r"\boxed{5!}", "120", 1),
]  # fmt: skip


@pytest.mark.parametrize("metric", ["number", "math"])
@pytest.mark.parametrize("cases", [MARKED, SPELLED, FORMULAS], ids=["marked", "spelled", "formulas"])
def test_numbers_mean_what_a_person_means(metric, cases):
    assert wrong(metric, cases) == []


def test_number_takes_no_sum_that_is_left_to_do():
    cases = [
        ("5+8", "13", 0), ("It is 5 + 8.", "13", 0), (r"\boxed{6 \times 7}", "42", 0), ("(20 - 7)", "13", 0),
        ("5+8=", "13", 0), ("x = 6*7", "42", 0), ("84 ÷ 2", "42", 0), ("5+8=13", "13", 1), ("8 + 5", "5 + 8", 1),
    ]  # fmt: skip
    assert wrong("number", cases) == []


def test_math_compares_symbolic_answers():
    cases = [
        (r"So $\boxed{(x+1)^2}$.", "x^2 + 2x + 1", 1), (r"\boxed{1, -2}", "-2,1", 1), (r"\boxed{1}", "-2,1", 0),
        (r"\boxed{2} and \boxed{3}", r"\{3, 2\}", 1), (r"\boxed{[0, 1)}", "(0, 1)", 0), (r"\boxed{\pi}", r"\pi", 1),
        (r"<answer>\frac{a}{b}</answer>", "a/b", 1), (r"\boxed{\text{Evelyn}}", "Evelyn", 1), ("x", " ", None),
        (r"It is 7. \boxed{\frac{}{+}}", "7", 0), (r"\boxed{\infty}", r"\infty", 1), (r"\boxed{2xy}", "2xy", 1),
        (r"\boxed{2}", "2xy", 0), (r"\boxed{3}", "3m", 1), (r"\boxed{3}", "3 + 4i", 0),
    ]  # fmt: skip
    assert wrong("math", cases) == []


@pytest.mark.slow
def test_a_hard_answer_is_wrong_and_costs_the_next_one_nothing(monkeypatch):
    assert score("math", r"\boxed{\sqrt{4}}", "2") == 1
    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as other_thread:
        patch.setattr(verifier, "CPU_SECONDS", 0.5)
        assert other_thread.submit(score, "math", r"\boxed{9^{9^{9^{9}}}}", "2").result(timeout=30) == 0
    assert score("math", r"\boxed{\sqrt{9}}", "3") == 1
    os.kill(verifier._worker.started()[0].pid, signal.SIGTERM)
    assert score("math", r"\boxed{\sqrt{16}}", "4") == 1


def test_contains_matches_a_whole_value():
    cases = [
        ("3.5 kg", "5", 0), ("3.5 kg", "3", 0), ("12,000", "12", 0), ("at -8 degrees", "8", 0), ("\u22128", "-8", 1),
        ("pages 7-8", "8", 1), ("5-8", "-8", 0), ("1/2", "2", 0), ("at 10:30", "30", 0), ("There are 5.", "5", 1),
        ("4, 5, 6", "5", 1), ("in C++.", "C", 0), ("in C#", "C", 0), ("in C.", "C", 1), ("Notepad++", "notepad", 0),
        ("It is C, a mammal.", "A", 0), ("A mammal: C", "A", 0), ("It is (A).", "A", 1), ("A is right", "A", 1),
        ("b", "B", 1), (r"\boxed{20}, not 18", "18", 0), ("It is 42", "6 * 7\n#### 42", 1), ("25 000", "25", 0),
        ("in 1969 500 came", "1969", 1), ("non-toxic", "toxic", 0), ("I can't", "can", 0), ("Node.js", "Node", 0),
    ]  # fmt: skip
    assert wrong("contains", cases) == []


@pytest.mark.parametrize(
    "prompt",
    [
        "Which is a metal?\nA. oak\nB. copper\nC. red wool\nD. wool\n\nAnswer with a letter.",
        "Which is a metal? (A) oak (B) copper (C) red wool (D) wool",
    ],
)
def test_choice_takes_the_letter_or_the_text(prompt):
    right = [
        "B", "b", "(B)", "B. copper", "Copper.", "It is copper.", "The answer is B.", "**Answer:** B",
        r"\boxed{\text{B}}", "A metal conducts, so B.", "I think B",
        "Oak is wood, and C is cloth. The answer is (B), not D.",
        "B) copper. Option A is wood.", "<answer>copper</answer> and not oak", "The correct answer is:\n\nB. copper",
    ]  # fmt: skip
    others = ["A", "oak", "", "A or B", "copper or oak", "A. oak\nB. copper", "The answer is A. B is a metal."]
    for reference in ("B", "copper", "(B)", "B. copper"):
        cases = [(reply, reference, int(reply in right)) for reply in right + others]
        assert wrong("choice", cases, prompt=prompt) == []
    assert wrong("choice", [("red wool", "C", 1), ("red wool", "D", 0), ("B", "iron", None)], prompt=prompt) == []


def test_choice_reads_other_lists_of_options():
    assert wrong("choice", [("It is 12", "B", 1), ("B", "12", 1), ("1", "B", 0)], prompt="5 + 7?\nA) 1\nB) 12") == []
    assert wrong("choice", [("2", "copper", 1), ("oak", "2", 0)], prompt="Pick:\n1. oak\n2. copper") == []
    assert wrong("choice", [("It is C.", "C", 1), ("D", "C", 0)], prompt="No list here") == []


def test_choice_learns_from_all_references_where_indices_start():
    asked = data.Question("line 1", [{"role": "user", "content": "1 + 1?\nA. 1\nB. 2\nC. 5"}], None, {}, {}, [], [])

    def scores(*references, reply="B"):
        (metric,), rows = metrics.load(["choice"]), [Attempt(asked, one, reply) for one in references]
        metric.check(rows)
        return metric.score(rows)

    assert (scores("0", "1", "2"), scores("1", "2", "3"), scores("1", "2", "5")) == ([0, 1, 0],) * 3
    assert scores("0", "1", "2", reply="0") == [1, 0, 0]
    with pytest.raises(InputError, match="whether the first is 0 or 1"):
        scores("0", "3")


def test_any_item_of_a_list_is_right_except_for_json():
    listed = {"reference": '["12", "1 dozen"]', "accepted": ["12", "1 dozen"]}
    for metric in ("exact_match", "contains", "number", "math"):
        assert [score(metric, reply, **listed) for reply in ("12", "1 dozen", "13")] == [1, 1, 0], metric
    assert [score("json", reply, **listed) for reply in ("12", '["12","1 dozen"]')] == [0, 1]
    assert [score("choice", reply, '["A", "C"]', accepted=["A", "C"]) for reply in "ABC"] == [1, 0, 1]
