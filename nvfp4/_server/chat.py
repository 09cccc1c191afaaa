"""POST /v1/chat/completions."""

from collections.abc import AsyncIterator

from ..llm import Answer, Token
from .bodies import ChatBody, Function, Tool
from .calls import MARKERS
from .errors import Json, refusal
from .reply import Reply, finite
from .splitter import END_THINK, THINK, Splitter


class Chat(Reply):
    body: ChatBody
    body_type, id_prefix, whole_object, chunk_object = ChatBody, "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def start(self) -> None:
        body, model = self.body, self.served.model
        if body.top_logprobs and not body.logprobs:
            raise refusal("top_logprobs", "needs logprobs to be true")
        tools = [] if body.tool_choice == "none" else body.tools
        functions = [Tool.model_validate(each).function for each in tools]
        options = {"top_logprobs": body.top_logprobs, **self._constraint(functions)}
        if body.max_completion_tokens is not None:
            options["max_tokens"] = body.max_completion_tokens
        messages = [each.for_template() for each in body.messages]
        ids = model.encode(messages, tools=tools or None, template_options=body.chat_template_kwargs)
        schemas, is_thinking = {each.name: each.parameters for each in functions}, model.is_thinking(ids)
        markers = {each.encode(): each for each in (THINK, END_THINK, *(MARKERS if tools else ()))}
        for number in range(body.n):
            answer = self._generate(ids, number, body.options(number) | options)
            self.choices.append(self._parts(number, answer, Splitter(schemas, is_thinking=is_thinking), markers))

    def joined(self, parts: list[Json]) -> Json:
        texts = {
            name: "".join(each["delta"].get(name, "") for each in parts) for name in ("content", "reasoning_content")
        }
        message: Json = {"role": "assistant", "content": texts["content"]}
        if texts["reasoning_content"]:
            message["reasoning_content"] = texts["reasoning_content"]
        if calls := [call for each in parts for call in each["delta"].get("tool_calls", ())]:
            calls = [{name: value for name, value in call.items() if name != "index"} for call in calls]
            message |= {"content": texts["content"] or None, "tool_calls": calls}
        entries = [entry for each in parts if each["logprobs"] for entry in each["logprobs"]["content"]]
        logprobs = {"content": entries} if self.body.logprobs else None
        last = parts[-1]
        return {
            "index": last["index"],
            "message": message,
            "logprobs": logprobs,
            "finish_reason": last["finish_reason"],
        }

    def _constraint(self, functions: list[Function]) -> Json:
        """As options for `generate`."""
        choice, schema, grammar = self.body.tool_choice, self.body.answer_schema(), self.served.call_grammar
        schemas, is_parallel = {each.name: each.parameters for each in functions}, self.body.parallel_tool_calls
        if len(schemas) < len(functions):
            raise refusal("tools", "has two functions of the same name")
        if isinstance(choice, dict):
            if (name := choice["function"]["name"]) not in schemas:
                raise refusal("tool_choice", f"names {name}, which is not in tools")
            return {"grammar": grammar.forced({name: schemas[name]}, is_parallel=False)}
        if choice == "required":
            if not schemas:
                raise refusal("tool_choice", "is required, and there are no tools")
            return {"grammar": grammar.forced(schemas, is_parallel=is_parallel)}
        if schemas and schema is not None:
            return {"grammar": grammar.or_json(schemas, schema, is_parallel=is_parallel)}
        if any(each.strict for each in functions):
            return {"grammar": grammar.or_text(schemas, is_parallel=is_parallel)}
        return {"json_schema": schema}

    async def _parts(
        self, index: int, answer: Answer, splitter: Splitter, markers: dict[bytes, str]
    ) -> AsyncIterator[Json]:
        """A special token has no text, so those that are `markers` get theirs."""

        def part(delta: Json, logprobs: Json | None = None, reason: str | None = None) -> Json:
            return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}

        yield part({"role": "assistant", "content": ""})
        while tokens := await self._read(answer):
            text = "".join(each.text or markers.get(self.served.token_bytes(each.id), "") for each in tokens)
            logprobs = {"content": list(map(self._logprobs, tokens))} if self.body.logprobs else None
            if (delta := splitter.feed(text)) or logprobs:
                yield part(delta, logprobs)
        delta = splitter.feed("", is_last=True)
        calls = delta.pop("tool_calls", [])[: None if self.body.parallel_tool_calls else 1]
        if delta:
            yield part(delta)
        for number, call in enumerate(calls):
            yield part({"tool_calls": [{"index": number, **call}]})
        yield part({}, reason="tool_calls" if calls and answer.finish_reason == "stop" else answer.finish_reason)

    def _logprobs(self, token: Token) -> Json:
        def entry(token_id: int, logprob: float, shown: str) -> Json:
            spelled = shown.encode() if shown != self.served.spelling(token_id) else self.served.token_bytes(token_id)
            return {"token": shown, "logprob": finite(logprob), "bytes": list(spelled)}

        top = [entry(each, logprob, self.served.spelling(each)) for each, logprob in token.top]
        return entry(token.id, token.logprob, self.served.shown(token)) | {"top_logprobs": top}
