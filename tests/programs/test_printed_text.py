"""Comparing what a program printed: lines, words, numbers, and the parts that vary by themselves."""

import uuid
from collections import Counter
from unittest import mock

import numpy as np
import pytest

from qtool.api.settings import load_config
from qtool.programs import agreement
from qtool.programs.agreement import ChangedLine, by_lines, by_words
from qtool.programs.criteria import Criteria
from qtool.programs.text import lines_of
from qtool.programs.varying import expect, marked

BOTH = pytest.mark.parametrize("compare", [by_lines, by_words])


def difference(compare, first, got, second=None, tolerance=None):
    return compare(expect(lines_of(first), lines_of(first if second is None else second)), lines_of(got), tolerance)


def changed(*arguments, **options):
    found = difference(*arguments, **options)
    return sum(found.changed), sum(found.totals)


def slow_distance(first, second):
    row = list(range(len(second) + 1))
    for count, word in enumerate(first, 1):
        above, row = row, [count]
        for place, other in enumerate(second):
            row.append(min(above[place] + (word != other), above[place + 1] + 1, row[place] + 1))
    return row[-1]


@pytest.mark.parametrize("seed", range(40))
def test_lines_are_a_multiset_and_words_an_edit_distance(seed):
    rng = np.random.default_rng(seed)
    first, got = (
        [" ".join(rng.choice([*"abc", "7"], rng.integers(1, 4))) for _ in range(rng.integers(least, 12))]
        for least in (1, 0)
    )
    texts, larger = ("\n".join(first), "\n".join(got)), max(len(first), len(got))
    assert changed(by_lines, *texts) == (larger - (Counter(first) & Counter(got)).total(), larger)
    assert changed(by_lines, *texts, tolerance=0) == changed(by_lines, *texts)
    assert changed(by_words, *texts) == (slow_distance(*(text.split() for text in texts)), len(texts[0].split()))


@BOTH
def test_empty_lines_and_line_endings_do_not_count(compare):
    assert changed(compare, "a\n\n\nb\n\n", "a \r\nc\r\n") == (1, 2)


@BOTH
@pytest.mark.parametrize(
    ("first", "got", "is_same"),
    [
        ("p=0.30", "p=0.29", True),
        ("p=0.30", "p=0.28", False),
        ("p=0.30", "q=0.30", False),
        ("1e-3", "-0.002", True),
        ("12ms", "12.01ms", True),
        ("img1", "img2", False),
        ("0.5", "nan", False),
        ('{"a":0.5,"b":[1.0,2.0]}', '{"a":0.505,"b":[1.0,1.995]}', True),
        ("00:59.995", "01:00.000", True),
    ],
)
def test_numbers_within_the_tolerance_are_equal(compare, first, got, is_same):
    assert changed(compare, first, got, tolerance=0.01)[0] == (not is_same)
    assert changed(compare, first, got)[0] == 1


def test_close_lines_pair_off_once_in_any_order():
    assert changed(by_lines, "p 1.0\np 1.1\np 5", "p 1.2\np 1.1\np 1.0", tolerance=0.1) == (1, 3)
    assert changed(by_lines, "p 1.0\np 1.1", "p 1.2\np 1.1", tolerance=0.1) == (0, 2)
    assert changed(by_lines, "[ 0.001  2.0]", "[-0.001  2.0]", tolerance=0.1) == (0, 1)


@BOTH
@pytest.mark.parametrize(
    "form",
    [
        "photo {n}: {label} in {ms:.0f} ms",
        "12:00:{ms:06.3f} {label}",
        "{label} 0.{n} ({ms:.1f}ms)",
        "{n},{label},{ms:.1f}",
    ],
)
def test_times_do_not_count_and_the_rest_does(compare, form):
    def run(seed, wrong=()):
        times = np.random.default_rng(seed).uniform(10, 14, 40) / (1 + (seed > 1))
        labels = ["dog" if n in wrong else ["cat", "car", "cow"][n % 3] for n in range(40)]
        return "\n".join(form.format(n=n, label=labels[n], ms=times[n]) for n in range(40))

    assert changed(compare, run(0), run(2), run(1))[0] == 0
    assert changed(compare, run(0), run(2, wrong=(3, 17)), run(1))[0] == 2


@BOTH
def test_a_number_beside_a_time_still_counts(compare):
    form = "encode = {}\ndecode = {}\naccuracy = {}"
    assert changed(compare, form.format(1.2, 3.1, 0.9), form.format(0.5, 1.5, 0.7), form.format(1.3, 3.2, 0.9))[0] == 1


@BOTH
def test_one_unsteady_answer_does_not_free_all_others(compare):
    def run(*wrong):
        return "\n".join(f"query {n} finds {n + 100 * (n in wrong)}" for n in range(50))

    assert changed(compare, run(), run(3, 10, 11, 12), run(3))[0] == 3


@BOTH
def test_a_path_that_varies_is_left_out(compare):
    first, second = "wrote cat to /tmp/ab_x\nend", "wrote cat to /tmp/zzq\nend"
    assert changed(compare, first, "wrote cat to /tmp/kk\nend", second)[0] == 0
    assert changed(compare, first, "wrote dog to /tmp/kk\nend", second)[0] == 1
    assert [marked(line) for line in expect(lines_of(first), lines_of(second)) if line.varies] == ["wrote cat to *"]


def printed_as(form, seed, count=60, wrong=(), shift=0.0, shuffled=False):
    rng, lines = np.random.default_rng(seed), []
    for n in range(count):
        own = {"id": uuid.UUID(bytes=rng.bytes(16)), "tmp": "".join(rng.choice([*"ghijklm"], 9))}
        own |= {"ms": rng.uniform(1, 3), "worker": rng.integers(2), "score": n % 89 / 100 + shift}
        lines.append(form.format(n=n, label="dog" if n in wrong else "cat", index=9 if n in wrong else n % 7, **own))
    return "\n".join(rng.permutation(lines) if shuffled else lines)


@BOTH
@pytest.mark.parametrize(
    "form",
    [
        "{n},{label},{ms:.2f}",
        '{{"id":"{id}","n":{n},"label":"{label}"}}',
        "pool-0_{worker} {n} {label}",
        "/tmp/{tmp} {n} {label} {score:.3f}",
        "\x1b[32m{score:.3f}\x1b[0m {n} {label}",
        "{ms:.1f} ms: class {index}",
        "{tmp}\r{n} {label}",
    ],
)
def test_exactly_the_wrong_answers_count(compare, form):
    first, second, got = printed_as(form, 0), printed_as(form, 1), printed_as(form, 2, wrong=(3, 17), shift=0.002)
    found, count = changed(compare, first, got, second, tolerance=0.005)
    assert found == 2 and count >= 60


@pytest.mark.parametrize("form", ["{id} {n} {label}", "{ms:.4f} {n} {index}", "{tmp} {n} {label}"])
def test_lines_in_any_order_keep_their_answers_behind_a_part_that_varies(form):
    first, second, got = (printed_as(form, seed, wrong=[5] * (seed > 1), shuffled=True) for seed in range(3))
    assert changed(by_lines, first, got, second) == (1, 60)


def test_a_line_with_a_varying_path_may_not_gain_answers():
    assert changed(by_lines, "/tmp/aa: cat", "/tmp/cc: cat dog", "/tmp/bb: cat") == (1, 1)


@pytest.mark.parametrize("form", ["/tmp/{tmp} {n} {label}", "{index} {label} {score:.3f} {ms:.3f}"])
def test_many_lines_take_few_comparisons(form):
    first, second, got = (printed_as(form, seed, 2000, range(0, 2000 * (seed > 1), 4)) for seed in range(3))
    with mock.patch.object(agreement, "_holds", wraps=agreement._holds) as holds:
        assert changed(by_lines, first, got, second, tolerance=0.005) == (500, 2000)
    assert holds.call_count < 20 * 2000


def test_lines_in_another_order_with_times_keep_their_ids():
    first, second = "1 0.5 10.1\n2 0.7 10.2\n3 0.9 10.3", "3 0.9 11.1\n1 0.5 11.2\n2 0.7 11.3"
    assert changed(by_lines, first, "2 0.7 5.0\n3 0.1 5.1\n1 0.5 5.2", second) == (1, 3)


@BOTH
def test_a_line_that_is_all_time_is_no_free_agreement(compare):
    assert changed(compare, "cat\n1.25", "dog\n0.5", "cat\n1.5") == (1, 1)


@BOTH
def test_the_changed_lines_are_shown_side_by_side(compare):
    found = difference(compare, "a b\nc d\ne f\ng h", "a b\nc x\ne f")
    assert list(found.lines) == [ChangedLine(2, "c d", "c x"), ChangedLine(4, "g h", None)]


def test_the_interval_takes_a_line_as_one_draw():
    """A text changes for good at one close call, and so all its words change together."""
    rng, held = np.random.default_rng(0), 0
    first = [" ".join(f"w{line}_{word}" for word in range(20)) for line in range(40)]
    for _ in range(200):
        got = [line.replace("w", "v") if rng.random() < 0.15 else line for line in first]
        found = by_words(expect(first, first), got, None).agreement
        held += found.low <= 85 <= found.high
    assert held >= 186


@pytest.mark.parametrize(
    ("pattern", "score"),
    [(r"acc: (\S+)", 91.5), (r"[\d.]+%", 91.5), (r"^step (\d+)$", 2), (r"(acc): ([\d.]+)", 91.5), ("loss (.*)", None)],
)
def test_the_score_is_the_last_number_captured(pattern, score):
    criteria = Criteria.of(load_config("default", score=pattern))
    assert criteria.score_in("step 1\r\nacc: 80.0%\r\nstep 2\r\nacc: 91.5%\r\nloss nan\r\n") == score
