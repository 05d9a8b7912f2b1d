import pytest

from autofit.errors import BadInput
from autofit.hardware.budget import Budget
from autofit.hardware.cards import find_card
from autofit.hardware.link import NO_P2P_SHARE, parse_link, read_link
from autofit.hardware.nvml import SWITCH, Gpu
from autofit.setup import Setup
from autofit.trace.timing import COLLECTIVE_SHARE, NETWORK_BYTES_PER_S, Hardware


@pytest.mark.parametrize(
    ("text", "card", "gbs", "measured"),
    [
        ("nvlink", "h100", 450, False),
        ("NVLink", "a800", 200, False),
        ("NVLink bridge", "3090", 56.2, False),
        ("pcie", "a100", 31.5, False),
        ("pcie", "gh200", 63, False),
        ("pcie3", "h100", 15.8, False),
        ("PCIe Gen4", "h100", 31.5, False),
        ("pcie5", "h100", 63, False),
        ("pcie5", "t4", 15.8, False),
        ("pcie4x8", "4090", 15.75, False),
        ("pcie-no-p2p", "4090", 31.5 * NO_P2P_SHARE, False),
        ("PCIe 4.0 x16 without P2P", "4090", 31.5 * NO_P2P_SHARE, False),
        ("300GB/s", "t4", 300, True),
        ("3.9 gb/s", "t4", 3.9, True),
        ("NVLink (NV18), all-reduce 328 GB/s", "h200", 328, True),
        ("PCIe with P2P, all-reduce 9.5 to 11.3 GB/s", "1080 ti", 10.4, True),
        ("two NVLink pairs joined through host memory, all-reduce 12 GB/s", "a6000", 12, True),
    ],
)
def test_links_as_people_name_them(text, card, gbs, measured):
    link = parse_link(text, find_card(card))
    assert (link.gbs, link.measured) == (pytest.approx(gbs), measured)


@pytest.mark.parametrize(
    "text", ["", "fast", "300", "300GB", "0GB/s", "-3GB/s", "1,200GB/s", "pcie9", "1e3GB/s"]
)
def test_other_words_are_refused_with_the_choices(text):
    with pytest.raises(BadInput, match="write nvlink, pcie"):
        parse_link(text, find_card("h100"))


def test_bits_and_a_link_that_the_card_lacks_are_refused():
    with pytest.raises(BadInput, match="divide it by 8"):
        parse_link("200Gb/s", find_card("h100"))
    with pytest.raises(BadInput, match="RTX 4090 has no NVLink"):
        parse_link("nvlink", find_card("4090"))


def gpu(uuid, nvlinks=(), capability=(8, 6), pcie=(4, 16), **more):
    sizes = {"total_bytes": 1, "free_bytes": 1}
    return Gpu(uuid=uuid, name="", capability=capability, nvlinks=nvlinks, pcie=pcie, **sizes, **more)


def read(*gpus):
    link = read_link(gpus)
    return link.name, pytest.approx(link.gbs, rel=0.001)


@pytest.mark.parametrize(
    ("capability", "links", "gbs"), [((8, 0), 12, 300), ((9, 0), 18, 450), ((10, 0), 18, 900)]
)
def test_a_switch_gives_a_card_all_its_links(capability, links, gbs):
    assert read(*(gpu(uuid, [SWITCH] * links, capability) for uuid in "abc")) == ("NVLink", gbs)


def test_nvlink_counts_only_among_the_chosen_cards():
    a, b, c, d = (gpu(uuid, [peer] * 4) for uuid, peer in ("ab", "ba", "cd", "dc"))
    assert read(a, b) == ("NVLink", 56.25)
    assert read(a, c) == read(a, b, c, d) == ("PCIe 4.0 x16", 31.5)
    mesh = [gpu(uuid, [peer for peer in "abcd" if peer != uuid] * 4, (8, 0)) for uuid in "abcd"]
    assert (read(*mesh[:2]), read(*mesh)) == (("NVLink", 100), ("NVLink", 300))


def test_the_slowest_slot_counts():
    assert read(gpu("a"), gpu("b", pcie=(3, 4))) == ("PCIe 3.0 x4", 3.95)
    assert read(gpu("a", no_p2p_with=["b"]), gpu("b")) == ("PCIe 4.0 x16 without P2P", 31.5 * NO_P2P_SHARE)
    assert read_link([gpu("a"), gpu("b", pcie=None)]) is None


def all_reduce_rate(text, nodes=1):
    card = find_card("h100")
    budget = Budget(card=card, gpus=2, nodes=nodes, link=text and parse_link(text, card))
    return Hardware.of(budget, Setup()).transfer_bytes_per_s["all_reduce"]


def test_a_nominal_rate_is_discounted_and_a_measured_one_is_not():
    """On two cards an all-reduce's bus bandwidth is the size over the time."""
    assert all_reduce_rate("328GB/s") == 328e9
    assert all_reduce_rate("pcie4") == pytest.approx(31.5e9 * COLLECTIVE_SHARE)
    assert all_reduce_rate(None) == pytest.approx(all_reduce_rate("nvlink"))
    assert all_reduce_rate("328GB/s", nodes=2) < NETWORK_BYTES_PER_S
