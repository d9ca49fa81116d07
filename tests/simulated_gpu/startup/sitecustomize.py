"""Python runs this at its start when this folder is on PYTHONPATH.

The simulation waits until the process imports torch, since a sweep's worker first chooses its GPU and its
threads, and other processes never need torch.
"""

import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader

_kept_open = []


class _TorchLoader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        from tests import simulated_gpu

        _kept_open.append(simulated_gpu.installed(int(os.environ[simulated_gpu.DEVICES_VARIABLE])))
        _kept_open[0].__enter__()


class _TorchFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = _TorchLoader(name, spec.origin)
        return spec


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _TorchFinder)
