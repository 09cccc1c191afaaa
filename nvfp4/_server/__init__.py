"""OpenAI's and Anthropic's APIs, on the public interface of `nvfp4.llm`.

    a request of any API → one chat → Model → text → the family's dialect → events → a response of that API

errors, chat, events     failures, a request in no API's terms, and an answer likewise
dialects                 how each family marks its calls; its __init__.py lists the parts
prompts, store           a chat fitted to the template, and recent responses by their ids
served                   the model, with what all requests share
metrics, record          what is counted, and the line that is logged for each request
answers, turn            a request's open answers, and a chat's answers as events
apis                     a file for each API; its __init__.py lists the parts
guard, stream            who may call, and server-sent events
app, server              routes and the queue; connections, signals and the end of the process
"""
