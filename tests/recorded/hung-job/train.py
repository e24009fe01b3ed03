"""The job that py-spy 0.4.2 dumped here, with paths shortened. At step 3, rank 2 waits for its data loader."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

RANK = int(os.environ["RANK"])


class Samples(Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        if (RANK, index) == (2, 3):
            time.sleep(600)
        return torch.ones(8)


def main():
    dist.init_process_group("gloo")
    batches = iter(DataLoader(Samples(), num_workers=1))
    for step in range(100):
        if step == 3:
            Path(f"reached-{RANK}").touch()
        batch = next(batches)
        dist.all_reduce(batch)


main()
