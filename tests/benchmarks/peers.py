"""Times another library's product on the values of one of our workloads."""

import numpy as np
import torch

PEER_TOLERANCE = 1e-2  # This bounds ‖error‖ / ‖result‖. Other libraries round weights or sums to bfloat16.


def time_peer(timer, operands, products):
    """Checks a call and returns its µs. `products` has a function of (x, out) for each copy of the weights."""
    x = torch.from_numpy(operands.x[0].astype(np.float32)).to("cuda", torch.bfloat16)
    out = torch.full(operands.expected.values.shape[1:], torch.nan, dtype=torch.bfloat16, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.ExternalStream(timer.stream)):
        products[-1](x, out)
        error = operands.expected.relative_error(out.float().cpu().numpy()[None])
        if not error <= PEER_TOLERANCE:
            raise SystemExit(f"a peer's relative error is {error}")
        return timer.chain([lambda _, product=product: product(x, out) for product in products])


def cublas_products(timer, sample):
    """Returns `products` for `time_peer` that call cuBLAS, with the sample's values as bfloat16 weights."""
    values = torch.from_dlpack(sample.tensor()[0, 0].to("cuda").dequantize(dtype="bfloat16"))
    copies = [values.clone() for _ in range(timer.copies_for(values.nbytes))]
    return [lambda x, out, w=w: torch.mm(x, w.T, out=out) for w in copies]
