"""Each API reads its own requests and writes its own responses. None of them knows a dialect.

bodies, reply         hold what all requests have in common, and what all responses do
choices               holds what Chat Completions and Completions have in common
chat_completions      POST /v1/chat/completions
completions           POST /v1/completions
responses             POST /v1/responses; responses_body reads its requests
messages              POST /v1/messages; messages_body reads its requests
"""
