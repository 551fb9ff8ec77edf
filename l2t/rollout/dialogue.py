"""Between an environment's text and the policy's tokens. What was sampled is never rendered or encoded again."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from l2t.chat import THINKING, Chat
from l2t.envs import Action, Opening, Tool
from l2t.errors import UserError
from l2t.notes import note
from l2t.rollout import calls
from l2t.types import Message, Task

MARK = "l2tPlaceholder"  # stands for text that a template is to put its own around
CALL_ID = "call00001"  # some templates insist on nine letters or digits


@dataclass(frozen=True)
class Dialogue:
    chat: Chat
    plain_calls: bool = False  # even where the template has tools

    def open(self, task: Task, opening: Opening) -> Task:
        """The task with the opening's messages and tools."""
        native = self._native(opening.tools)
        instructions = calls.plain_instructions(opening.tools) if opening.tools and not native else ""
        system = "\n\n".join(filter(None, [opening.system, instructions, task.advice]))
        messages: list[Message] = [{"role": "system", "content": system}] if system else []
        called = None
        for page, action in opening.examples:
            messages += [_page(page, called), _turn(action, native)]
            called = action.tool if native else None
        messages.append(_page(opening.user, None))
        tools = [calls.tool_schema(tool) for tool in opening.tools] if native else None
        return replace(task, messages=self._defused(messages), tools=self._defused(tools))

    def text(self, tokens: list[int], tools: Sequence[Tool]) -> str:
        """Of one turn. A template's calls may be marked with special tokens, so there these stay."""
        own = [token for token in tokens if token not in self.chat.stop_tokens]
        return self.chat.decode(own, keep_special=self._native(tools))

    def action(self, text: str, tools: Sequence[Tool]) -> Action:
        """Raises FormatError if there are tools and the turn is not one valid call."""
        text = THINKING.sub("", text).strip()
        if not tools:
            return Action(text)
        if template := self._response_template:
            return calls.only_call(calls.template_calls(text, self.chat.tokenizer, template), tools, text)
        return calls.only_call(calls.plain_calls(text, tools), tools, text)

    def answer(self, task: Task, last_token: int, tool: str | None, page: str) -> tuple[Message, list[int]]:
        """The message that holds `page`, and the tokens from the end of the policy's turn to the start of its next.

        They come from rendering a stand-in for the turn, so it does not matter what the template makes of history.
        """
        tool = tool if task.tools else None
        message = _page(self.chat.defuse(page), tool)
        stand_in = _turn(Action("", tool, {"text": MARK}) if tool else Action(MARK), native=True)
        tokens = self.chat.tokenize(self._after_mark(task, [_page("Hello", None), stand_in, message]))
        close = next((at for at, token in enumerate(tokens) if token in self.chat.stop_tokens), 0)
        return message, tokens[close + (tokens[close] == last_token) :]

    def _native(self, tools: Sequence[Tool]) -> bool:
        return bool(tools and self._response_template)

    @functools.cached_property
    def _response_template(self) -> dict[str, Any] | None:
        """What reads a call as the chat template writes it. None means calls in plain text."""
        tokenizer, action = self.chat.tokenizer, Action("", "look_up", {"query": "red shoes", "shop": "any"})
        schema = calls.tool_schema(Tool("look_up", "Finds things.", dict.fromkeys(action.arguments, "Some words.")))
        probe = Task(0, "", [_page(MARK, None)], {}, tools=[schema])
        with suppress(UserError):
            if self.plain_calls or "look_up" not in self.chat.render(probe):
                return None
            whole = self._after_mark(probe, [*probe.messages, _turn(action, True), _page("Found.", action.tool)])
            turn = THINKING.sub("", whole.partition("Found.")[0].removeprefix(self._after_mark(probe, probe.messages)))
            closed = not self.chat.stop_tokens.isdisjoint(self.chat.tokenize(turn))
            for template in filter(None, [getattr(tokenizer, "response_template", None), *calls.RESPONSE_TEMPLATES]):
                if closed and calls.template_calls(turn, tokenizer, template) == [(action.tool, action.arguments)]:
                    return template
        note("l2t cannot read tool calls as this model's chat template writes them, so calls are in plain text.")
        return None

    def _after_mark(self, task: Task, messages: list[Message]) -> str:
        _, found, after = self.chat.render(replace(task, messages=messages)).partition(MARK)
        if not (found and after):
            raise UserError("model.path: the model's chat template leaves out earlier turns, so it cannot play an env.")
        return after

    def _defused(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._defused(key): self._defused(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._defused(inner) for inner in value]
        return self.chat.defuse(value) if isinstance(value, str) else value


def _page(text: str, tool: str | None) -> Message:
    if tool is None:
        return {"role": "user", "content": text}
    return {"role": "tool", "name": tool, "tool_call_id": CALL_ID, "content": text}


def _turn(action: Action, native: bool) -> Message:
    if action.tool is None:
        return {"role": "assistant", "content": action.text}
    if not native:
        return {"role": "assistant", "content": calls.plain_call(action.tool, action.arguments)}
    call = {"id": CALL_ID, "type": "function", "function": {"name": action.tool, "arguments": action.arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}
