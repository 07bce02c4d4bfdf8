from decimal import Decimal

import pytest

from t5x_like.evaluation.answers import exact_match, f1, final_number


@pytest.mark.parametrize(
    ("output", "answer", "same"),
    [
        ("The  Beatles!", "beatles", True),
        ("U.S.A.", "USA", True),
        ("Caf\u00e9", "cafe\u0301", True),
        ("Paris, France", "Paris", False),
        ("Theatre", "atre", False),
        ("A", "a", True),
        ("the", "A", False),
        ("", "A", False),
        ("", "?", False),
        ("4", "-4", False),
        ("-4", "4", False),
        ("1.5", "15", False),
        ("12", "1/2", False),
        ("-1.5.", "-1.5", True),
        ("$1,000", "1000", True),
    ],
)
def test_exact_match_ignores_case_punctuation_and_articles(output, answer, same):
    assert exact_match(output, answer) is same


def test_f1_counts_shared_words():
    assert f1("the red red boat", "a red car") == pytest.approx(0.4)  # Precision 1/3, recall 1/2.
    assert (f1("", "boat"), f1("Boat.", "boat")) == (0, 1)


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4 = 7. The answer is 7. Then 9 more.", "7"),
        ("The answer is $1,200.50.", "1200.5"),
        ("**Answer:** -3", "-3"),
        ("so 2 are left\n#### 18", "18"),
        ("She has 5-3", "3"),
        ("It takes 2, then 4, then .5 hours", "0.5"),
        ("It is 18.00.", "18"),
        ("No idea.", None),
    ],
)
def test_the_stated_number_wins_and_otherwise_the_last(text, number):
    assert final_number(text) == (number and Decimal(number))
