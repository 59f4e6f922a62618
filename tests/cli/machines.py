"""Facts of machines that the tests do not run on."""

from dataclasses import replace

from exserve.cli.doctor.machine import Driver, Gpu, Machine, Tools, Torch

GIB = 2**30
CARD = Gpu("NVIDIA GeForce RTX 4090", (8, 9), free=23 * GIB, total=24 * GIB)
HEALTHY = Machine(
    python="3.12",
    versions={"torch": "2.11.0+cu130", "triton": "3.6.0", "ray": "2.61.0"},
    driver=Driver("580.65.06", has_card=True),
    torch=Torch("13.0", ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100a"), (CARD,)),
    tools=Tools("python", "pip install", "/usr/bin/gcc", True, None, False),
    free_memory=30 * GIB,
    total_memory=32 * GIB,
)


def machine(*, versions=(), driver=(), torch=(), tools=(), **others):
    """The healthy one, but for these fields of its parts. A version of `None` uninstalls."""
    return replace(
        HEALTHY,
        versions={name: each for name, each in (HEALTHY.versions | dict(versions)).items() if each},
        driver=replace(HEALTHY.driver, **dict(driver)),
        torch=replace(HEALTHY.torch, **dict(torch)),
        tools=replace(HEALTHY.tools, **dict(tools)),
        **others,
    )


def with_gpus(*gpus):
    return machine(torch={"gpus": gpus})


CPU_ONLY = replace(machine(versions={"triton": None}), driver=Driver(), torch=Torch())
