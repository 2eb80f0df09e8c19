"""Gives SmolLM2-135M long reach with landmarks, on windows of 512 positions. The same command again resumes.

python examples/long_reach.py TEXT... --out runs/long-reach

Running text alone seldom needs what lies far back, so recall exercises are mixed in. They are model-written, and
share no wording, filler or keys with `homespun eval --passkey`.
"""

import argparse
import random
import string
from pathlib import Path

import transformers

import homespun
from homespun.cli.display import Display, show_training

BLOCK, WINDOW = 63, 504
NAMES = "Ada Bram Cleo Dov Edith Farid Greta Hugo Imre Juno Kofi Lena Milo Nadia Otto Priya Rafa Sven Tilda Yusuf"
THINGS = (
    "locker code,ticket number,room number,account number,secret word,order number,gate code,serial number,"
    "lucky number,badge id,call sign,parcel label,safe combination,invoice number,login name,flight number"
)
STATEMENTS = (
    "{Subject} is {value}.",
    "Note that {subject} is {value}.",
    "{Subject} is {value}. Once more: {value}.",
    "Write this down: {subject} is {value}.",
    "{value} is {subject}. So {subject} is {value}.",
)
QUESTIONS = (
    "{Subject} is",
    "As was said, {subject} is",
    "Do you recall {subject}? {Subject} is",
    "Question: Give {subject}.\nAnswer: {Subject} is",
    "Tell me {subject}. It is",
)


class Exercises:
    """Facts are scattered through text, and asked for at its end."""

    def __init__(self, tokenizer, text, seed):
        self.tokenizer, self.text, self.random = tokenizer, text, random.Random(seed)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def value(self):
        """The test's keys have five digits, so these never do."""
        alphabet, lengths = self.random.choice([(string.digits, (3, 4, 6, 7))] * 3 + [(string.ascii_uppercase, (4, 5))])
        return "".join(self.random.choices(alphabet, k=self.random.choice(lengths)))

    def filler(self, length):
        """A stretch of the text or, half the time, a short one over and over."""
        start, period = (
            self.random.randrange(len(self.text) - WINDOW),
            self.random.choice([WINDOW, self.random.randint(12, 60)]),
        )
        return [self.text[start + place % period] for place in range(length)]

    def one(self):
        choose, facts = self.random.choice, []
        for thing in self.random.sample(THINGS.split(","), self.random.randint(1, 4)):
            subject = choose([f"the {thing}", f"{choose(NAMES.split())}'s {thing}"])
            facts.append({"subject": subject, "Subject": subject[0].upper() + subject[1:], "value": self.value()})
        statements = [self.encode(f"\n{choose(STATEMENTS).format(**fact)}\n") for fact in facts]
        asked = [
            (self.encode(f"\n{choose(QUESTIONS).format(**fact)}"), self.encode(f" {fact['value']}."))
            for fact in self.random.sample(facts, len(facts))
        ]
        room = WINDOW - sum(map(len, statements)) - sum(len(question) + len(answer) for question, answer in asked)
        ids = self.filler(room - self.random.randrange(BLOCK))
        # Mostly early, where the oldest of the retrieved blocks will lie.
        places = sorted((int(len(ids) * self.random.random() ** 2) for _ in facts), reverse=True)
        for place, statement in zip(places, statements, strict=True):
            ids[place:place] = statement
        labels = [-100] * len(ids)
        for question, answer in asked:
            ids, labels = ids + question + answer, labels + [-100] * len(question) + answer
        return {"input_ids": ids, "labels": labels}


def examples(model, paths, count, share=0.5, seed=0):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model).backend_tokenizer
    text = [token for path in paths for token in tokenizer.encode(path.read_text("utf-8")).ids]
    exercises = Exercises(tokenizer, text, seed)
    for _ in range(count):
        start = exercises.random.randrange(len(text) - WINDOW)
        yield exercises.one() if exercises.random.random() < share else {"input_ids": text[start : start + WINDOW]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("texts", nargs="+", type=Path, help="varied running text, half a million tokens or more")
    parser.add_argument("--out", required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--plain", action="store_true", help="the same training without landmarks, to compare with")
    arguments = parser.parse_args()
    options = {"steps": arguments.steps, "batch_size": 4, "lr": 1.5e-3, "rank": 32, "schedule": "cosine-floor"}
    options |= {"landmarks": None if arguments.plain else BLOCK, "precision": "int8", "samples": 0}
    data = list(examples(arguments.model, arguments.texts, 4 * arguments.steps + 16))
    with Display(quiet=False) as shown:
        show_training(homespun.train(arguments.model, data, arguments.out, callbacks=shown, **options), arguments.out)


if __name__ == "__main__":
    main()
