"""All of the decoder that concerns text.

tokenizer_files, tokenizer   what a checkpoint's files say of its tokenizer, and text as ids
template, renderer           its chat template, and the child process that runs it within limits
thoughts                     how the template marks a thought, and which of an answer's tokens belong to one
writer                       ids as text, a token at a time, up to a stop string
grammar                      which tokens a JSON schema or a grammar allows
text                         those together, for one model
"""
