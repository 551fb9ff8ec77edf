"""Text to tokens and back. A prompt is tokenised once, and the sampler and the trainer get the same ids."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

import jinja2
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from l2t.errors import UserError
from l2t.recipe.schema import ModelConfig
from l2t.text import encodable
from l2t.types import Message, Task

THINKING = re.compile(r"\A.*</think>\s*", re.DOTALL)  # some templates open the block in the prompt


@contextlib.contextmanager
def loading(path: str) -> Iterator[None]:
    """Reports a model that cannot be read as the user's mistake."""
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        cause = " ".join(str(error).split())
        if "trust_remote_code" in cause:
            cause = "it comes with Python code of its own. If you trust that code, set model.trust_remote_code=true."
        raise UserError(f"model.path: cannot load {path}: {cause}") from error


class Chat:
    """A model's tokenizer, chat template and limits, without its weights."""

    def __init__(self, model: ModelConfig) -> None:
        self.options = model.chat_template_options
        with loading(model.path):
            self.config = AutoConfig.from_pretrained(model.path, trust_remote_code=model.trust_remote_code)
            self.tokenizer = AutoTokenizer.from_pretrained(model.path, trust_remote_code=model.trust_remote_code)
        text = self.config.get_text_config()
        declared: list[Any] = [self.tokenizer.eos_token_id, getattr(text, "eos_token_id", None)]
        with contextlib.suppress(OSError):  # a model need not have a generation config
            declared.append(GenerationConfig.from_pretrained(model.path).eos_token_id)
        self.stop_tokens = frozenset(
            token for ids in declared for token in (ids if isinstance(ids, list) else [ids]) if token is not None
        )
        self.max_length: int = getattr(text, "max_position_embeddings", None) or 2**31

    def render(self, task: Task, appendix: str = "") -> str:
        """The prompt's text, with `appendix` at the end of the last user message."""
        if not task.messages:  # an env's task that has not opened
            return ""
        messages = _appended(task.messages, appendix) if appendix else task.messages
        if self.tokenizer.chat_template is None:  # a base model continues plain text
            return (self.tokenizer.bos_token or "") + "".join(f"{message['content']}\n\n" for message in messages)
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=task.tools, tokenize=False, add_generation_prompt=True, **self.options
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise UserError(f"{task.origin}: the model's chat template refuses this prompt: {error}") from error

    def encode(self, task: Task, appendix: str = "") -> list[int]:
        return self.tokenize(self.render(task, appendix))

    def tokenize(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, tokens: list[int], keep_special: bool = False) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=not keep_special, clean_up_tokenization_spaces=False)

    def defuse(self, text: str) -> str:
        """Puts a space into whatever spells a control token, so that the text can only ever be read as text."""
        return self._control_start.sub(r"\g<0> ", encodable(text))

    @functools.cached_property
    def _control_start(self) -> re.Pattern[str]:
        """The first character of a token that is special or that the template writes, such as Qwen's <tool_call>."""
        added, template = self.tokenizer.added_tokens_decoder.values(), str(self.tokenizer.chat_template)
        controls = [t.content for t in added if t.content.strip() and (t.special or t.content in template)]
        return re.compile(f"(?={'|'.join(map(re.escape, controls)) or '(?!)'}).", re.DOTALL)

    def lengths(self, texts: list[str]) -> list[int]:
        """Token counts, on all cores, a slice at a time to bound memory."""
        slices = (texts[start : start + 1024] for start in range(0, len(texts), 1024))
        encoded = (self.tokenizer(part, add_special_tokens=False, verbose=False).input_ids for part in slices)
        return [len(ids) for part in encoded for ids in part]


def _appended(messages: list[Message], text: str) -> list[Message]:
    last = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=len(messages) - 1)
    content = messages[last]["content"]
    content = content + text if isinstance(content, str) else [*content, {"type": "text", "text": text}]
    return [*messages[:last], messages[last] | {"content": content}, *messages[last + 1 :]]
