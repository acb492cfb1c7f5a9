"""Text to tokens and back. Nothing is ever truncated."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from steerguard.core import limits
from steerguard.core.errors import InputError, first_line
from steerguard.core.hashing import digest
from steerguard.core.prompt import Prompt

Tokens = tuple[int, ...]


class Row(NamedTuple):
    prompt: Tokens
    answers: tuple[Tokens, ...]


class Codec:
    """Tokenises for one model. With `chat` None, the chat template is used where there is one."""

    def __init__(self, tokenizer: Any, context: int | None, stops: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._stops = set(stops)
        self.context = min(context or limits.PROMPT_TOKENS, limits.PROMPT_TOKENS)
        self.has_chat = bool(tokenizer.chat_template)
        self._bos = tokenizer.bos_token_id if tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id] else None

    @property
    def template(self) -> str:
        """A name for the way in which prompts are laid out."""
        return f"chat:{digest(self._tokenizer.chat_template)[:12]}" if self.has_chat else "plain"

    def prompt(self, prompt: Prompt, room: int = 0, chat: bool | None = None) -> Tokens:
        """The prompt's tokens, with `room` left in the context for a reply."""
        chat = self.has_chat if chat is None else chat
        tokens = self._encode(self._render(prompt, chat), chat)
        self._check(len(tokens), room)
        return tokens

    def row(self, prompt: Prompt, answers: Sequence[str], chat: bool | None = None) -> Row:
        """Tokenise prompt and answer together, and split where they part.

        After a chat template an answer loses its leading space. With `chat` False the two are joined as given; with
        None and no template, a space is put between them.
        """
        spaced, chat = chat is None, self.has_chat if chat is None else chat
        text = self._render(prompt, chat)
        if chat and not prompt.prefix:
            answers = [answer.lstrip(" ") for answer in answers]
        elif spaced and not text[-1:].isspace():
            answers = [answer if answer[:1].isspace() else f" {answer}" for answer in answers]
        whole = [self._encode(text + answer, chat) for answer in answers]
        # One split for all the answers, so that they are scored from the same context.
        alone = self._encode(text, chat)
        split = len(os.path.commonprefix([alone, *whole]))
        if not whole or any(tokens == alone for tokens in whole):
            raise InputError("an answer is empty")
        self._check(split, max(map(len, whole)) - split)
        return Row(alone[:split], tuple(tokens[split:] for tokens in whole))

    def text(self, tokens: Sequence[int]) -> str:
        kept = [token for token in tokens if token not in self._stops]
        return str(self._tokenizer.decode(kept, skip_special_tokens=True))

    def ended(self, reply: Tokens) -> bool:
        return reply[-1] in self._stops

    def body(self, reply: Tokens) -> Tokens:
        """A reply without its stop token."""
        return reply[:-1] if self.ended(reply) else reply

    def vocabulary(self) -> list[str]:
        return list(self._tokenizer.batch_decode([[token] for token in range(len(self._tokenizer))]))

    def _render(self, prompt: Prompt, chat: bool) -> str:
        turns = [*prompt.context, ("user", prompt.text)]
        if not chat:
            return "\n\n".join(content for _, content in turns) + (f"\n{prompt.prefix}" if prompt.prefix else "")
        if not self.has_chat:
            raise InputError("chat=True, but this model has no chat template")
        messages = [{"role": role, "content": content} for role, content in turns]
        try:
            text = self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except Exception as error:  # templates raise what they like, for a role or an order that they don't take
            raise InputError(f"the model's chat template refuses these messages ({first_line(error)})") from None
        return str(text) + prompt.prefix

    def _encode(self, text: str, chat: bool) -> Tokens:
        if len(text) > 64 * self.context:
            raise InputError(f"the prompt's {len(text):,} characters are longer than the context of {self.context:,}")
        tokens = tuple(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
        if chat or self._bos is None or tokens[:1] == (self._bos,):
            return tokens
        return (self._bos, *tokens)

    def _check(self, prompt: int, reply: int) -> None:
        if not prompt:
            raise InputError("the prompt is empty")
        if prompt + reply > self.context:
            raise InputError(
                f"the prompt's {prompt:,} tokens and {reply:,} for the reply are longer than the context of "
                f"{self.context:,} tokens; nothing is truncated, so shorten it"
            )
