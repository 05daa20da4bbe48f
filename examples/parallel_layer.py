"""Runs one MoE layer over several processes, and compares their sum with the whole layer.

torchrun --nproc-per-node 2 examples/parallel_layer.py CHECKPOINT --layer 3 --parallelism expert
"""

import argparse
import os

import billfish
import torch
import torch.distributed as distributed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--layer", type=int, default=0)
    parser.add_argument("--parallelism", choices=["tensor", "expert"], default="tensor")
    parser.add_argument("--cpu", action="store_true", help="use gloo even if there are GPUs")
    parser.add_argument("--rendezvous", default="env://", help="torch.distributed's init_method")
    options = parser.parse_args()

    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    on_gpu = torch.cuda.is_available() and not options.cpu
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", rank))) if on_gpu else torch.device("cpu")
    distributed.init_process_group(
        "nccl" if on_gpu else "gloo", options.rendezvous, rank=rank, world_size=ranks
    )

    own, whole = (rank, ranks), (0, 1)
    tensor, expert = (own, whole) if options.parallelism == "tensor" else (whole, own)
    part = billfish.load_moe(
        options.checkpoint, options.layer, device=device, tensor_parallel=tensor, expert_parallel=expert
    )

    torch.manual_seed(0)  # every rank has the same tokens
    tokens = torch.randn(16, part.router.weight.shape[1]).to(device, torch.bfloat16)
    token_ids = torch.arange(16, device=device)
    output = part(tokens, token_ids).float()
    distributed.all_reduce(output)

    if rank == 0:
        expected = billfish.load_moe(options.checkpoint, options.layer, device=device)(
            tokens, token_ids
        ).float()
        error = ((output - expected).norm(dim=-1) / expected.norm(dim=-1)).max()
        print(f"{ranks} ranks on {part.experts.backend}; the worst row of their sum is off by {error:.1e}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
