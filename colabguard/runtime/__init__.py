"""What machine is this?"""

from __future__ import annotations

from dataclasses import dataclass

from colabguard import units


@dataclass(frozen=True)
class Gpu:
    name: str
    total: int
    used: int = 0


@dataclass(frozen=True)
class Runtime:
    platform: str  # colab, kaggle or local
    tier: str  # "Colab T4", "Kaggle", "this machine"
    cpus: int  # after affinity and quota
    ram: int  # the true limit
    ram_free: int
    shm: int
    shm_free: int
    disk_free: int
    gpus: tuple[Gpu, ...] = ()
    tpu: bool = False

    def __str__(self) -> str:
        parts = [f"{self.cpus} CPU{'s' * (self.cpus != 1)}", f"{units.size(self.ram)} RAM"]
        parts += [f"{units.size(gpu.total)} GPU" for gpu in self.gpus]
        return f"{self.tier} ({', '.join(parts)})"
