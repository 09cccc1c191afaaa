"""`nvfp4 bench`: picks the benchmark that the arguments ask for."""

import argparse

from ..benchmarks import agent_speed, decode_step, draft_speed, generation_speed, products
from .shapes import workloads_of

_WHOLE_MODELS = {"generate": generation_speed.run, "drafts": draft_speed.run, "agent": agent_speed.run}


def run(arguments: argparse.Namespace) -> None:
    gives_shapes = arguments.shapes or arguments.fp8 or arguments.gated or arguments.experts
    if flag := next((each for each in _WHOLE_MODELS if getattr(arguments, each)), None):
        if arguments.model is None or gives_shapes or arguments.dtype or arguments.kernel or arguments.tokens != 1:
            raise ValueError(f"--{flag} needs --model, and takes no other option but --json")
        _WHOLE_MODELS[flag](arguments.model, as_json=arguments.json)
    elif arguments.model is None:
        products.run(workloads_of(arguments), arguments.kernel, as_json=arguments.json)
    elif gives_shapes or arguments.dtype == "nvfp4":
        raise ValueError("--model sets its own shapes, and takes only dense activations")
    else:
        x_type = arguments.dtype or "bfloat16"
        decode_step.run(arguments.model, arguments.tokens, x_type, arguments.kernel, as_json=arguments.json)
