import pytest

from autofit.errors import BadInput
from autofit.job import make_job
from autofit.sizes import GIB, MIB, parse_size


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [
        ("11,5GB", 11.5 * GIB),
        ("11,25 gb", 11.25 * GIB),
        ("0,125GB", 128 * MIB),
        ("1024,500MB", 1024.5 * MIB),
        ("11Gi", 11 * GIB),
        ("512Mi", 512 * MIB),
        ("1Ti", 1024 * GIB),
    ],
)
def test_decimal_commas_and_the_units_of_kubernetes(text, size_bytes):
    assert parse_size(text, "--ram") == size_bytes


def test_a_comma_that_may_group_thousands_is_refused_with_both_readings():
    with pytest.raises(BadInput, match=r"ambiguous.*write 11500MB or 11\.500MB"):
        parse_size("11,500MB", "--vram")


@pytest.mark.parametrize("text", ["11,GB", ",5GB", "1,2,3GB", "1,024.5MB", "11,5", "11iB"])
def test_other_commas_are_refused_with_an_example(text):
    with pytest.raises(BadInput, match=r"--vram .*\dGB"):
        parse_size(text, "--vram")


@pytest.mark.parametrize(("text", "share"), [("80%", 0.8), (" 100 % ", 1), ("12,5%", 0.125), ("0.5%", 0.005)])
def test_a_share_is_a_budget(text, share):
    job = make_job("m", {"vram": text, "ram": text})
    assert (job.vram_share, job.ram_share, job.vram_bytes, job.ram_bytes) == (share, share, None, None)
    assert make_job("m", {"ram": text}).names_a_budget


@pytest.mark.parametrize("text", ["0%", "101%", "-5%", "%", "80%GB"])
def test_other_shares_are_refused(text):
    with pytest.raises(BadInput, match=r"--ram .* is not a share .* like 80%"):
        make_job("m", {"ram": text})
