"""Defines the errors that a caller may need to tell apart from other bad input."""


class PromptTooLong(ValueError):
    """The prompt does not fit in the context. It has `tokens` tokens, or at least that many unless `is_exact`."""

    __module__ = "nvfp4.llm"

    def __init__(self, message: str, tokens: int = 0, is_exact: bool = False) -> None:
        super().__init__(message)
        self.tokens, self.is_exact = tokens, is_exact


class TemplateError(ValueError):
    """The chat template refused a chat, or failed on it."""

    __module__ = "nvfp4.llm"


class SchemaError(ValueError):
    """A JSON schema or a grammar cannot be enforced."""

    __module__ = "nvfp4.llm"
