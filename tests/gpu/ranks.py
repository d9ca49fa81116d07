"""Run as each rank of a DDP test: does several fits in one launch, since starting a rank is slow.

Its argument is a JSON file that maps each run's folder to its flags.
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch

from tests.gpu.runs import activity_of_each_step
from tests.running import TINY, wdd
from tests.simulated_gpu.tensors import activity


def main(plan):
    rank, report = int(os.environ.get("LOCAL_RANK", 0)), {}
    for name, flags in json.loads(Path(plan).read_text()).items():
        graph = mock.Mock(side_effect=MemoryError) if (name, rank) == ("one_fails", 1) else torch.cuda.graph
        with mock.patch.object(torch.cuda, "graph", graph), activity_of_each_step(activity) as steps:
            status = wdd("fit", *TINY, *flags, "--trainer.devices", 2, "--run_dir", name.partition(":")[0])
        torch.distributed.barrier()  # rank 0 has written the folder that the next run may read
        report[name] = {"status": status, "steps": steps}
    Path(f"rank{rank}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1])
