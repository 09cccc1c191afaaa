"""Serves OpenAI's and Anthropic's APIs, using only the public interface of `nvfp4.llm`.

    a request of any API → one chat → Model → text → the family's dialect → events → a response of that API

errors, chat, events     define failures, and the API-neutral forms of a request and of an answer
dialects                 parses and forces each family's tool calls; its __init__.py lists the parts
prompts, store           fit a chat to the template, and keep recent responses by their ids
served                   holds the model, and what all requests share
metrics, record          define the metrics, and the line that is logged for each request
answers, turn            track a request's open answers, and turn a chat's answers into events
apis                     has a file for each API; its __init__.py lists the parts
guard, stream            check who may call, and send server-sent events
app, server              handle routes and the queue; and connections, signals and shutdown
"""
