"""Whether a build of torch can run on a card and its driver, and which build can."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

Capability = tuple[int, int]

# The oldest driver for each major version of CUDA
# (docs.nvidia.com/deploy/cuda-compatibility/minor-version-compatibility.html).
OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}
# Before CUDA 13.2 these Jetsons run no cubin but their own (torch.cuda.DEVICE_REQUIREMENT).
_JETSONS = {(5, 3), (6, 2), (7, 2), (8, 7)}
_ARCH = re.compile(r"(sm|compute)_(\d+)(\d)([af]?)")


@dataclass(frozen=True)
class Build:
    # As torch.version.cuda and torch.cuda.get_arch_list() give them.
    cuda: str
    archs: Sequence[str] = ()

    @property
    def version(self) -> tuple[int, ...]:
        return tuple(int(part) for part in self.cuda.split("."))

    @property
    def oldest_driver(self) -> int:
        return OLDEST_DRIVER.get(self.version[0], max(OLDEST_DRIVER.values()))

    @property
    def command(self) -> str:
        index = f"https://download.pytorch.org/whl/cu{self.cuda.replace('.', '')}"
        return f"pip install --force-reinstall torch --index-url {index}"

    def starts_on(self, driver: str | None) -> bool:
        """A driver of unknown version is taken to be new enough."""
        major = (driver or "").partition(".")[0]
        return not major.isdecimal() or int(major) >= self.oldest_driver

    def has_kernels(self, capability: Capability) -> bool:
        """A build that lists no architectures is trusted."""
        return not self.archs or any(self._runs(arch, capability) for arch in self.archs)

    def _runs(self, arch: str, capability: Capability) -> bool:
        """A cubin runs on later cards of its major version, and PTX on all later cards.

        The suffix `f` holds either to its major version, and `a` to its own capability.
        """
        match = _ARCH.fullmatch(arch)
        if match is None:
            return False
        kind, built, suffix = match[1], (int(match[2]), int(match[3])), match[4]
        if suffix == "a" or (kind == "sm" and capability in _JETSONS and self.version < (13, 2)):
            return capability == built
        if kind == "sm" or suffix == "f":
            return capability[0] == built[0] and capability >= built
        return capability >= built


# In the order of preference. 13.0 and 12.6 are from torch.cuda.PYTORCH_RELEASES_CODE_CC of torch 2.14; 11.0 is in
# the build for Arm only. That release has no 12.8 build, and torch 2.11 has: it serves Blackwell on older drivers.
PUBLISHED = (
    Build("13.0", ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_110", "sm_120")),
    Build("12.6", ("sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90")),
    Build("12.8", ("sm_100", "sm_120")),
)


def advice(capabilities: Sequence[Capability], driver: str | None) -> str:
    """What to install for these cards."""
    if _JETSONS.intersection(capabilities):
        return "install the torch that NVIDIA builds for this Jetson's JetPack"
    builds = [build for build in PUBLISHED if all(map(build.has_kernels, capabilities))]
    if not builds:
        if len(set(capabilities)) > 1:
            return "no published build has kernels for all these cards; choose some with CUDA_VISIBLE_DEVICES"
        return "autofit knows no build that has kernels for this card; see https://pytorch.org/get-started/locally"
    if build := next((build for build in builds if build.starts_on(driver)), None):
        return f"install the CUDA {build.cuda} build: {build.command}"
    build = builds[0]
    return f"update the driver to {build.oldest_driver} or later, and use the CUDA {build.cuda} build: {build.command}"


def why_no_start(build: Build, error: str, capabilities: Sequence[Capability], driver: str | None) -> str:
    """For a CUDA that did not initialise. Only a driver that is too old is mended by another build."""
    if build.starts_on(driver):
        return f"torch's CUDA {build.cuda} does not start ({error}); check the driver with nvidia-smi"
    return (
        f"torch's CUDA {build.cuda} needs driver {build.oldest_driver} or later, and this is {driver}; "
        + advice(capabilities, driver)
    )


def why_no_kernels(build: Build, cards: dict[str, Capability], driver: str | None) -> str | None:
    """`cards` maps the name of each visible card to its capability."""
    for name, (major, minor) in cards.items():
        if not build.has_kernels((major, minor)):
            return (
                f"this torch (CUDA {build.cuda}) has no kernels for {name} (compute capability {major}.{minor}); "
                + advice(list(cards.values()), driver)
            )
    return None
