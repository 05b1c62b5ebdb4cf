"""What the console leaves out."""

import pytest

from halfstep.engine.reporting.callbacks import Run
from halfstep.engine.reporting.console import ConsoleReporter
from halfstep.engine.reporting.summary import describe_ops
from tests.support.evaluations import evaluate, rows_of
from tests.support.runs import metrics_of, train

OPS = ("loss", "accuracy", "optimizer", "norm", "input", "conv")


@pytest.mark.parametrize(
    ("usual", "others", "expected"),
    [
        ("triton", {}, "all fused (Triton kernels)"),
        ("reference", {}, "all reference (stock PyTorch)"),
        ("portable", {"conv": "reference"}, "all fused (portable form), except conv: reference (stock PyTorch)"),
        (
            "reference",
            {"loss": "apex", "optimizer": "apex", "norm": "triton-interpreter"},
            "all reference (stock PyTorch), except loss, optimizer: apex; norm: fused (Triton's interpreter)",
        ),
    ],
)
def test_the_header_names_only_the_ops_that_differ(usual, others, expected):
    assert describe_ops(dict.fromkeys(OPS, usual) | others) == expected


@pytest.mark.parametrize(("num_classes", "end"), [(5, "top-1 50.00%"), (6, "top-1 50.00%  top-5 90.00%")])
def test_top5_is_printed_from_six_classes_on(num_classes, end, capsys):
    console = ConsoleReporter(range(1), str, num_classes)
    console.on_evaluation(Run(), {"val/loss": 1, "val/top1": 50, "val/top5": 90})
    assert capsys.readouterr().out.endswith(f"{end}\n")


def test_the_files_keep_the_top5_of_three_classes(tiny, small_resnet, tmp_path, capsys):
    results = train(*tiny, "train.max_steps=1"), evaluate(tmp_path / "run", tmp_path / "eval")
    printed = capsys.readouterr().out.replace(str(tmp_path), "")
    assert "Weakest classes" in printed
    assert not any(word in printed for word in ("top-5", "top5", "correct5"))
    assert [result["top5"] for result in results] == [100, 100]
    assert metrics_of(tmp_path / "run")[-1]["val/top5"] == 100
    assert "top5" in rows_of(tmp_path / "eval" / "per_class.csv")[0]
