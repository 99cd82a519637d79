"""DistributedDataParallel over Towline: torchrun --standalone --nproc-per-node 2 ddp.py"""

import torch
import torch.distributed as dist

import towline.torch  # noqa: F401 (it registers the backend)


def main() -> None:
    dist.init_process_group("towline")
    torch.manual_seed(dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    truth = torch.tensor([[1.0], [2.0], [3.0], [4.0]])
    for _ in range(200):
        inputs = torch.randn(32, 4)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), inputs @ truth).backward()
        optimizer.step()
    if dist.get_rank() == 0:
        print("the weights are", [round(weight, 2) for weight in model.module.weight[0].tolist()])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
