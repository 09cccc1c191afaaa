"""Parses each family's format of tool call (its "dialect") as it streams, and forces it with a grammar.

cursor                     reads text that is still arriving
schemas, lark              interpret a tool's schema, and turn it into a grammar
dialect                    defines what every dialect provides
json_text, typed_values    read arguments that are written as JSON, and values that are written as bare text
qwen3, qwen3_5, llama, mistral, gemma    are the dialects; qwen3_5_values finds where a value ends in Qwen3.5's
choice                     finds which of them a template uses
parser                     turns an answer's text into events
"""
