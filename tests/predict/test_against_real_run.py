"""Under the CPU's rules, a dry run's peak is a real Trainer run's."""

import sys
from pathlib import Path

import pytest
from strategy_lab import apart

pytestmark = pytest.mark.slow

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.parametrize(
    "case", ["gpt2 method=lora checkpointing=full loss=chunked", "llama zero=3 sub_group=large"]
)
@apart
def test_the_peak_is_within_one_percent(case):
    sys.path.insert(0, str(BENCHMARKS))
    from cpu_rules import compare

    real_bytes, predicted_bytes = compare(case)
    assert predicted_bytes == pytest.approx(real_bytes, rel=0.01)
