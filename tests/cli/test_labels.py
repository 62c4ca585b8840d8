import json
import pprint
from pathlib import Path

import numpy as np
import pytest

SCORES = np.float32([[0.1, 0.3, 0.0, 0.2, 0.25, 0.15]])
LINES = "ant\nbee\ncat\ndog, or hound\nélan\nfox"
NUMBERED = list(enumerate(LINES.split("\n")))
TOP_FIVE = ["0.3000  bee", "0.2500  élan", "0.2000  dog, or hound", "0.1500  fox", "0.1000  ant"]


@pytest.fixture(autouse=True)
def model(command):
    command.use_copy(None)
    np.save("x.npy", SCORES)


def named(command, content):
    Path("labels.txt").write_bytes(content.encode())
    return [line.strip() for line in command.succeeds("run", "x.npy", "--labels", "labels.txt").splitlines()[1:]]


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES + "\n\n \n",
        "\ufeff" + LINES.replace("\n", "\r\n") + "\r\n",
        LINES.replace("\n", "\r"),
        LINES.replace("\n", " \t\n"),
        "\ufeffBackground\n" + LINES,
        *("\n".join(form.format(*pair) for pair in NUMBERED) for form in ("{}  {}", "{}: {}", "{}\t{}", '{},"{}"')),
        *("\n".join(form.format(*pair) for pair in NUMBERED) for form in ("{} {}", "{} - {}", "{}) {}")),
        "index;label\r\n" + "\r\n".join(f"{index};{name}" for index, name in reversed(NUMBERED)),
        "label,index\n" + "\n".join(f'"{name}",{index}.0' for index, name in NUMBERED),
        "index,mid,display_name,notes\n" + "\n".join(f'{index},/m/{index},"{name}",seen' for index, name in NUMBERED),
        "id,name\n" + "\n".join(f"{index + 1},{name}" for index, name in NUMBERED),
        "label\n" + LINES,
        "```\n" + LINES.replace(" ", "\N{NO-BREAK SPACE}") + "\n```",
        pprint.pformat(dict(NUMBERED), width=30),
        json.dumps(dict(NUMBERED), indent=1, ensure_ascii=False),
        "\n".join(f"{index + 1}. {name}" for index, name in NUMBERED),
    ],
)
def test_files_as_people_save_them(command, content):
    assert named(command, content) == TOP_FIVE


def test_background_stays_where_the_model_has_it(command):
    assert named(command, LINES.replace("ant", "background"))[-1] == "0.1000  background"


def test_names_that_start_with_numbers_keep_them(command):
    assert named(command, "\n".join(f"{n} cents" for n in (1, 2, 5, 10, 20, 50)))[0] == "0.3000  2 cents"


@pytest.mark.parametrize(
    "labels",
    [
        "1 star|2 stars|3 stars|4 stars|5 stars|6 stars",
        "6 stars|5 stars|4 stars|3 stars|2 stars|1 star",
        "0 Sterne|1 Stern|2 Sterne|3 Sterne|4 Sterne|5 Sterne",
        "0 people|1 person|2 people|3 people|4 people|5 or more",
        "1 hour|2 days|3 weeks|4 months|5 years|6 decades",
        "1 star (awful)|2 stars (bad)|3 stars (fair)|4 stars (good)|5 stars (great)|6 stars (best)",
        "1:00|2:00|3:00|4:00|5:00|6:00",
    ],
)
def test_counts_in_names_are_no_index(command, labels):
    assert named(command, labels.replace("|", "\n"))[0] == f"0.3000  {labels.split('|')[1]}"


def test_an_index_before_names_with_counts(command):
    assert named(command, "\n".join(f"{n} {n + 1} stars" for n in range(6)))[0] == "0.3000  2 stars"


def test_an_index_may_have_gaps(command):
    assert named(command, "0 ant\n2 cat\n4 elk\n5 fox")[:2] == ["0.3000  class 1", "0.2500  elk"]


def test_a_blank_line_is_a_class_without_a_name(command):
    assert named(command, LINES.replace("bee", ""))[0] == "0.3000  class 1"


@pytest.mark.parametrize("shape", [(6,), (1, 1, 1, 6), (1, 6, 1, 1)])
def test_shapes_of_scores(command, shape):
    np.save("x.npy", SCORES.reshape(shape))
    assert named(command, LINES) == TOP_FIVE


def test_each_item_of_a_batch_is_named(command):
    np.save("x.npy", np.concatenate([SCORES, -SCORES]))
    lines = named(command, LINES)
    assert (lines[:6], lines[6]) == (["item 0", *TOP_FIVE], "item 1")
    assert lines[7].endswith("cat")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\nb\nc\nd\ne", 'add "background" as the first line'),
        (b"a\nb\nc\nd\ne\nf\ng", 'has 7 labels, but the output "x_out" has 6 classes'),
        (b"a\nb\n\nc\nd\ne\nf", "line 3 is blank"),
        (b"id,name\n0,a\n0,b", 'line 3: the column "id"'),
        (b"id,name\n0,\n1,", "needs labels below its header"),
        (b"\n", "holds no labels"),
        (LINES.encode("utf-16"), "not UTF-8"),
        (LINES.encode("latin-1"), "not UTF-8"),
    ],
)
def test_refusals(command, content, message):
    Path("labels.txt").write_bytes(content)
    assert message in command.fails("run", "x.npy", "--labels", "labels.txt")


def test_a_model_without_scores(command):
    np.save("x.npy", np.zeros((1, 6, 6)))
    Path("labels.txt").write_bytes(LINES.encode())
    assert "needs an output of class scores" in command.fails("run", "x.npy", "--labels", "labels.txt")
