"""What nvfp4.torch.Experts should give."""

import torch


def dense_experts(stacks, x, ids, topk_weights, activation=None):
    """In float64. `stacks` are gate, up and down, or only up and down. An id of -1 adds nothing."""
    first, *up, down = (each[ids] for each in stacks)
    x = x.double()[:, None, :, None]
    hidden = (activation or torch.nn.functional.silu)(first @ x) * (up[0] @ x if up else 1)
    return ((down @ hidden)[..., 0] * (topk_weights * (ids >= 0))[..., None]).sum(1)
