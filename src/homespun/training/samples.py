"""A few prompts that are answered before and after training, so that the change can be seen."""

from homespun.callbacks import Callbacks
from homespun.data.examples import Examples
from homespun.evaluation.exact import Question, questions_in
from homespun.generation.generate import answer_all
from homespun.loading.model import Model

ANSWER_TOKENS, OPENING_TOKENS = 40, 24
SHOWN_CHARACTERS = 300


def choose_questions(model: Model, examples: Examples, count: int) -> list[Question]:
    """Of plain text, the opening is the prompt."""
    questions = []
    for example in examples.spread(count):
        if example.first_target == 1:
            example.trained[: min(OPENING_TOKENS, len(example.ids) // 2)] = False
        questions.append(questions_in(example, model.tokenizer, model.stop_tokens)[0])
    return questions


def answer(model: Model, questions: list[Question], callbacks: Callbacks) -> list[str]:
    return answer_all(model, [question.prompt for question in questions], ANSWER_TOKENS, callbacks)


def shown(model: Model, question: Question) -> dict[str, str]:
    prompt, expected = model.decode(question.prompt), question.expected
    if model.prompting.is_chat:
        prompt = model.prompting.chat_template.last_question(prompt)
    return {
        "prompt": "…" * (len(prompt) > SHOWN_CHARACTERS) + prompt[-SHOWN_CHARACTERS:],
        "expected": expected[:SHOWN_CHARACTERS] + "…" * (len(expected) > SHOWN_CHARACTERS),
    }
