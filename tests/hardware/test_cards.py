import pytest

from autofit.errors import BadInput
from autofit.hardware.cards import all_cards, card_for, find_card, typical_card
from autofit.hardware.machine import Gpu
from autofit.sizes import GIB, MIB


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("t4", "T4"),
        ("Tesla T4", "T4"),
        ("3090", "RTX 3090"),
        ("rtx3090", "RTX 3090"),
        ("rtx_3090_ti", "RTX 3090 Ti"),
        ("1080ti", "GTX 1080 Ti"),
        ("a10", "A10"),
        ("NVIDIA A10G", "A10G"),
        ("a10g 24gb", "A10G"),
        ("a100", "A100 SXM4 40GB"),
        ("A100-80GB", "A100 SXM4 80GB"),
        ("a100 80g", "A100 SXM4 80GB"),
        ("a10080gb", "A100 SXM4 80GB"),
        ("a100sxm40gb", "A100 SXM4 40GB"),
        ("a100sxm480gb", "A100 SXM4 80GB"),
        ("NVIDIA A100-SXM4-80GB", "A100 SXM4 80GB"),
        ("NVIDIA A100 80GB PCIe", "A100 PCIe 80GB"),
        ("V100-16GB", "V100 SXM2 16GB"),
        ("Tesla V100-PCIE-32GB", "V100 PCIe 32GB"),
        ("Tesla P100-PCIE-16GB", "P100 PCIe 16GB"),
        ("RTX 3080 Ti", "RTX 3080 Ti"),
        ("RTX 3080 Ti 16GB", "RTX 3080 Ti Laptop"),
        ("NVIDIA GeForce RTX 3080 Ti Laptop GPU", "RTX 3080 Ti Laptop"),
        ("RTX 2060", "RTX 2060"),
        ("RTX 2060 8GB", "RTX 2060 Super"),
        ("4060ti16gb", "RTX 4060 Ti 16GB"),
        ("NVIDIA H100 80GB HBM3", "H100 SXM5 80GB"),
        ("NVIDIA H100 PCIe", "H100 PCIe 80GB"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada"),
    ],
)
def test_names_as_people_type_them(typed, name):
    assert find_card(typed).name == name


@pytest.mark.parametrize(
    ("name", "vram_gb", "box_gb"),
    [("a100", 30, 40), ("a100", 40, 40), ("a100", 41, 80), ("a100", 99, 40), ("3080 ti", 16, 16)],
)
def test_the_budget_picks_among_sizes(name, vram_gb, box_gb):
    assert find_card(name, vram_gb * GIB).box_gb == box_gb


@pytest.mark.parametrize(("typed", "near"), [("3091", "RTX 3090"), ("t4 8gb", "T4 16GB"), ("", "such as T4")])
def test_an_unknown_card_gets_near_matches(typed, near):
    with pytest.raises(BadInput, match=near):
        find_card(typed)


def test_every_card_is_found_by_its_name_and_has_plausible_figures():
    for card in all_cards():
        assert find_card(card.name) == card
        assert card.memory_bytes <= card.box_gb * GIB <= 1.12 * card.memory_bytes + 0.1 * GIB, card.name
        assert card.fp32_tflops <= card.tf32_tflops <= card.half_tflops, card.name
        assert card.link_gbs >= card.pcie_gbs
        assert (card.half_tflops == card.fp32_tflops) == (card.capability < (7, 0))
        assert card.capability >= (8, 0) or card.tf32_tflops == card.fp32_tflops


def test_memory_is_the_reported_total_or_follows_the_rule():
    assert find_card("t4").memory_bytes == 15636365312
    assert find_card("1080 ti").memory_bytes == 11178 * MIB
    assert find_card("3070").memory_bytes == 7700 * MIB
    assert find_card("a10").memory_bytes == 22400 * MIB


@pytest.mark.parametrize(
    ("vram_gb", "name", "capability", "smallest"),
    [
        (8, "RTX 3070", (7, 5), "3070"),
        (10.5, "GTX 1080 Ti", (6, 1), "2080 ti"),
        (11, "GTX 1080 Ti", (6, 1), "2080 ti"),
        (16, "T4", (7, 0), "t4"),
        (24, "RTX 3090", (8, 6), "a10"),
        (80, "A100 SXM4 80GB", (8, 0), "a100 pcie 80gb"),
        (500, "H200", (9, 0), "h200"),
    ],
)
def test_a_typical_card_has_only_what_its_peers_have(vram_gb, name, capability, smallest):
    card = typical_card(int(vram_gb * GIB))
    assert (card.name, card.capability) == (name, capability)
    assert card.memory_bytes == find_card(smallest).memory_bytes


def gpu(name, capability, total_mib):
    return Gpu(uuid="GPU-1", name=name, capability=capability, total_bytes=total_mib * MIB, free_bytes=0)


def test_a_card_here_keeps_its_own_name_and_memory():
    card, known = card_for(gpu("NVIDIA GeForce RTX 3080", (8, 6), 12040))
    assert known
    assert (card.name, card.box_gb, card.memory_bytes) == ("NVIDIA GeForce RTX 3080", 12, 12040 * MIB)
    assert card.bandwidth_gbs == 912


def test_an_unknown_card_borrows_rates_from_its_generation():
    card, known = card_for(gpu("NVIDIA H20", (9, 0), 97285))
    assert not known
    assert (card.box_gb, card.capability) == (96, (9, 0))
    assert card.half_tflops == find_card("h100").half_tflops
