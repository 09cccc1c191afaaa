"""`nvfp4 bench`: picks the benchmark that the arguments ask for."""

import argparse

from ..benchmarks import decode_step, draft_speed, generation_speed, products
from .shapes import workloads_of


def run(arguments: argparse.Namespace) -> None:
    gives_shapes = arguments.shapes or arguments.fp8 or arguments.gated or arguments.experts
    if arguments.generate or arguments.drafts:
        if arguments.model is None or gives_shapes or arguments.dtype or arguments.kernel or arguments.tokens != 1:
            flag = "--generate" if arguments.generate else "--drafts"
            raise ValueError(f"{flag} needs --model, and takes no other option but --json")
        benchmark = generation_speed if arguments.generate else draft_speed
        benchmark.run(arguments.model, as_json=arguments.json)
    elif arguments.model is None:
        products.run(workloads_of(arguments), arguments.kernel, as_json=arguments.json)
    elif gives_shapes or arguments.dtype == "nvfp4":
        raise ValueError("--model sets its own shapes, and takes only dense activations")
    else:
        x_type = arguments.dtype or "bfloat16"
        decode_step.run(arguments.model, arguments.tokens, x_type, arguments.kernel, as_json=arguments.json)
