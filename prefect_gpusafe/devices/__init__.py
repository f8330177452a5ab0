"""A node's GPUs, their health and their masks. Runs in the agent, and never starts a GPU runtime there."""

import os

from .amd import Amd
from .gpu import Environment, Vendor
from .nvidia import Nvidia


def vendor_here(inherited: Environment) -> Vendor:
    # An AMD processor's built-in graphics gives a machine /dev/kfd too.
    amd = os.path.exists("/dev/kfd") and not os.path.exists("/dev/nvidiactl")
    return Amd(inherited) if amd and not Nvidia.present() else Nvidia(inherited)
