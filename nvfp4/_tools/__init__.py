"""The command line, and what it checks and times with. Each folder's __init__.py lists its parts.

cli               the entry point, which runs a command and turns its errors into one line and an exit status
arguments         the options of every command
terminal          reading text, and printing it safely
commands/         a module for each command
benchmarks/       what `nvfp4 bench` and `nvfp4 tune` time, and how
reference/        the right answers, which `nvfp4 check`, the benchmarks and the tests compare results with
random_models/    language models with random weights

They use the decoder only through its public interface and `nvfp4.llm._workbench`.
"""
