"""Four-way multiple choice: which category a word belongs to. Guessing in the right format earns 0.25."""

from collections.abc import Iterator
from itertools import product

from l2t.data.builtin.conversation import conversation
from l2t.types import Row

WORDS = {
    "animal": "dog cat horse lion tiger rabbit sheep wolf bear goat mouse monkey zebra deer fox cow pig camel",
    "building": "house castle church school tower barn hotel museum palace temple factory library cabin hospital",
    "color": "red blue green yellow purple pink brown black white gray violet beige crimson indigo teal maroon",
    "drink": "tea coffee juice milk water wine beer soda lemonade cider cocoa whiskey espresso champagne",
}
QUESTIONS = ("What kind of word is {}?", "Choose the category of this word: {}", "Which group holds the word {}?")
SYSTEM = "Choose the right option, and reply with its letter in answer tags."


def rows() -> Iterator[Row]:
    """The first word of each category is its worked example, and is never asked."""
    options = "".join(f"\n{letter}: {category}" for letter, category in zip("ABCD", WORDS, strict=True))
    words = {letter: listed.split() for letter, listed in zip("ABCD", WORDS.values(), strict=True)}
    examples = [(QUESTIONS[0].format(words[letter][0]) + options, f"<answer>{letter}</answer>") for letter in "CADB"]
    for letter, listed in words.items():
        for word, question in product(listed[1:], QUESTIONS):
            yield {"prompt": conversation(SYSTEM, examples, question.format(word) + options), "answer": letter}
