"""A conversation in the terminal."""

import json
import sys
from collections.abc import Callable, Generator
from contextlib import closing
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.key_binding import KeyBindings

from homespun.cli import display
from homespun.data.messages import read_messages
from homespun.errors import HomespunError, SettingsError
from homespun.formats.files import read_json, write_bytes
from homespun.generation.conversation import Conversation
from homespun.generation.drafting import open_draft
from homespun.loading.model import load
from homespun.settings import GenerateSettings, ModelSettings, Sampling

COMMANDS = {
    "/retry": "answer the last message again",
    "/undo": "take back the last message and its answer",
    "/reset": "start a new conversation",
    "/system": "TEXT: set the system message",
    "/set": "NAME VALUE: change a setting, as in /set temperature 0.7",
    "/save": "FILE: write the conversation, as a row of training data",
    "/load": "FILE: go on with a saved conversation",
    "/help": "show this",
    "/quit": "or Ctrl-D. Ctrl-C stops an answer, and Alt-Enter starts a new line.",
}


def converse(name: str, settings: GenerateSettings, shown: display.Display) -> None:
    model = load(name, ModelSettings.of(settings), callbacks=shown)
    conversation = Conversation(model, Sampling.of(settings), open_draft(model, settings.draft, settings, shown))
    read = _terminal() if sys.stdin.isatty() else input
    shown.on_message("Type a message, or /help.")
    while True:
        try:
            if (line := read()).strip() in ("/quit", "/exit"):
                return
            word, _, rest = line.strip().partition(" ")
            if word[:1] == "/" and word[1:].isalpha():
                _obey(conversation, word, rest.strip(), shown)
            elif word:
                _show(conversation, conversation.say(line), shown)
        except EOFError:
            return
        except KeyboardInterrupt:
            print()
        except HomespunError as error:
            shown.on_warning(str(error))


def _terminal() -> Callable[[], str]:
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    completer = WordCompleter(list(COMMANDS), meta_dict=COMMANDS, sentence=True)
    session: PromptSession[str] = PromptSession(
        [("bold ansicyan", "> ")], key_bindings=keys, completer=completer, reserve_space_for_menu=0
    )
    return session.prompt


def _show(conversation: Conversation, pieces: Generator[str, None, None], shown: display.Display) -> None:
    forgotten = conversation.forgotten
    with closing(pieces):
        for piece in pieces:
            display.show_text(piece)
    print("\n")
    if conversation.forgotten > forgotten:
        shown.on_message(
            f"The context is full, so the model no longer sees the first {conversation.forgotten} messages."
        )
    if conversation.was_cut:
        shown.on_message("The answer was cut at the limit. /set max_tokens allows more.")


def _obey(conversation: Conversation, command: str, argument: str, shown: display.Display) -> None:
    if COMMANDS.get(command, "").partition(" ")[0] in ("FILE:", "NAME") and not argument:
        raise SettingsError(f"Write it as {command} {COMMANDS[command]}.")
    match command:
        case "/retry":
            _show(conversation, conversation.say(conversation.undo()), shown)
        case "/undo":
            conversation.undo()
        case "/reset":
            conversation.messages, conversation.forgotten = [], 0
        case "/system":
            conversation.system = argument or None
        case "/set":
            name, _, value = argument.partition(" ")
            conversation.change(**{name.replace("-", "_"): value.strip()})
        case "/save":
            if (path := Path(argument).expanduser()).exists():
                raise SettingsError(f"{path} exists already. Choose another name.")
            write_bytes(path, json.dumps({"messages": conversation.whole()}, ensure_ascii=False).encode() + b"\n")
            shown.on_message(f"Wrote {path}.")
        case "/load":
            conversation.restore(read_messages(read_json(Path(argument).expanduser()).get("messages"), "messages"))
        case "/help":
            print("\n".join(f"{name:8} {meaning}" for name, meaning in COMMANDS.items()) + "\n")
        case _:
            raise SettingsError(f"There is no command {command}. See /help.")
