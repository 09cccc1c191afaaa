"""Converts between text and token ids for the decoder.

tokenizer_files   merges a checkpoint's tokenizer files into one tokenizer.json
tiktoken_file     turns a tiktoken file into a vocabulary and merges
byte_level        maps bytes to the letters that a byte-level vocabulary spells them with
tokenizer         encodes text as ids
template          finds the chat template, and starts the child process that renders it
renderer          is that child process, which runs under limits of time and memory
thoughts          finds the markers around a model's thought, and tracks which of an answer's tokens are inside it
writer            detokenizes an answer a token at a time, and ends it at a stop string
grammar           computes the mask of tokens that a JSON schema or a grammar allows
text              puts those together for one model
"""
