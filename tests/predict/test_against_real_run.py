"""Under the CPU's rules, a dry run's peak is a real Trainer run's."""

import runpy
from pathlib import Path

import pytest
from strategy_lab import apart

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "cpu_rules.py"


@pytest.mark.parametrize(
    "case", ["gpt2 method=lora checkpointing=full loss=chunked", "llama zero=3 sub_group=large"]
)
@apart
def test_the_peak_is_within_one_percent(case):
    real_bytes, predicted_bytes = tuple(runpy.run_path(str(BENCHMARK))["compare"](case))
    assert predicted_bytes == pytest.approx(real_bytes, rel=0.01)
