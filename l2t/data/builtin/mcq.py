"""Four-way multiple choice: which word belongs to a category. Guessing in the right format earns 0.25."""

import random
from collections.abc import Iterator

from l2t.types import Row

CATEGORIES = {
    "an animal": "dog cat horse lion tiger rabbit sheep wolf",
    "a fruit": "apple banana cherry mango peach pear grape lemon",
    "a color": "red blue green yellow purple pink brown black",
    "a country": "France Japan Brazil Kenya Canada India Spain Egypt",
    "a vehicle": "car bus truck train bicycle boat van tractor",
    "a tool": "hammer saw drill wrench shovel screwdriver axe pliers",
}
SYSTEM = "Choose the right option, and reply with its letter in answer tags."
EXAMPLES = """\
Which of these is a drink?
A: chair
B: tea
C: cloud
D: shoe
<answer>B</answer>

Which of these is a planet?
A: spoon
B: piano
C: grass
D: Mars
<answer>D</answer>

"""


def rows(draw: random.Random) -> Iterator[Row]:
    questions = {}
    while len(questions) < 1000:
        categories = draw.sample(list(CATEGORIES), 4)
        right = draw.randrange(4)
        words = [draw.choice(CATEGORIES[category].split()) for category in categories]
        options = "\n".join(f"{letter}: {word}" for letter, word in zip("ABCD", words, strict=True))
        questions[f"Which of these is {categories[right]}?\n{options}"] = "ABCD"[right]
    return ({"system": SYSTEM, "prompt": EXAMPLES + text, "answer": letter} for text, letter in questions.items())
