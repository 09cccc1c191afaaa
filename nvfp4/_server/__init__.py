"""The OpenAI API, on the public interface of `nvfp4.llm.Model`.

errors, guard          failures in OpenAI's shape, and who may call
bodies                 what a request may say
calls, call_grammar    tool calls in the forms that models write: reading them, and forcing them
splitter               an answer's text as reasoning, content and calls
reply                  what the two endpoints share
chat, completions      the two endpoints
app                    routes, the queue, streaming, and the end of the process
"""
