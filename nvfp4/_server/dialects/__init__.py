"""How each family marks its tool calls: reading them as they stream, and forcing them with a grammar.

cursor                     reads text that is still arriving
schemas, lark              what a tool's schema says of its parameters, and that as a grammar
dialect                    what every dialect provides
json_text, typed_values    arguments written as JSON, and values written as bare text
qwen3, qwen3_5, llama, mistral, gemma    the dialects; qwen3_5_values finds where a value of that one ends
choice                     which of them a template uses
parser                     an answer's text as events
"""
