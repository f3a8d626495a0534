"""What machine is this?"""

from colabguard.runtime.machine import Gpu, Runtime
from colabguard.runtime.profiler import profile

__all__ = ["Gpu", "Runtime", "profile"]
