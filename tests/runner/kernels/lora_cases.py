"""What every kernel for adapters must get right."""

import torch

from runner.kernels.lora import NO_ADAPTER, LoraStack, adapter_routes

RANKS = (3, 20, 16, 1)  # The third adapter leaves the first part alone.
# With no adapter at all; one token; a crowd with a prompt's chunk among it.
INDICES = ([NO_ADAPTER] * 2, [1], [2, NO_ADAPTER, 0, 3, 0, *[1] * 19, 2, NO_ADAPTER, 2])


def check_lora(kernel, inputs, widths, dtype=torch.float32, device="cpu", cases=INDICES):
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return (torch.randn(shape, generator=generator) / shape[-1] ** 0.25).to(dtype)

    stack = LoraStack(inputs, widths, count=4, max_rank=20, dtype=dtype, device=torch.device(device))
    changes = torch.zeros((5, inputs, stack.outputs), dtype=torch.float64)  # The last is NO_ADAPTER's.
    for index, rank in enumerate(RANKS):
        for part, width in enumerate(widths):
            stack.write(index, part, random(20, inputs), random(20, width))  # an earlier adapter
        stack.clear(index)
        for part, width in list(enumerate(widths))[index == 2 :]:
            down, up = random(rank, inputs), random(rank, width)
            stack.write(index, part, down, up)
            changes[index, :, stack.columns[part]] = down.double().T @ up.double()

    for indices in cases:
        x, base = random(len(indices), inputs), random(len(indices), stack.outputs)
        expected = base + torch.einsum("ti,tio->to", x.double(), changes[indices])
        is_base = torch.tensor(indices) == NO_ADAPTER
        x[is_base] = torch.nan  # as a padding row may be
        out = base.to(device, copy=True)
        kernel.add(x.to(device), out, stack, adapter_routes(torch.tensor(indices).to(device), 4))
        out = out.cpu()
        assert out[is_base].equal(base[is_base])
        errors = (out - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() < max(1e-5, 2 * torch.finfo(dtype).eps)
