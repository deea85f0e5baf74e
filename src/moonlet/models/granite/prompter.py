"""Granite's prompts."""

from moonlet.models.prompter import Prompter


class GranitePrompter(Prompter):
    # The model opens its calls with this token, and a system prompt has to name it to ask for them.
    typeable = ("<|tool_call|>",)
