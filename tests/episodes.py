"""Hand-made groups for the tests of metrics and analysis."""

from l2t.types import End, Episode, Failure, Group, Reward, Task


def episode(outcome, *, prompt=3, length=2, end=End.STOP, response="an answer"):
    """`outcome` is a Reward, a Failure, or a number that is both score and accuracy."""
    if not isinstance(outcome, Reward | Failure):
        outcome = Reward(outcome, outcome)
    sampled = list(range(prompt, prompt + length))
    return Episode([0] * (prompt + length), sampled, [-1.0] * length, response, end, outcome)


def group(outcomes, *, index=0, source="quiz", question="What?"):
    episodes = [item if isinstance(item, Episode) else episode(item) for item in outcomes]
    return Group(Task(index, source, [{"role": "user", "content": question}], {"answer": "A"}), episodes)


def votes(preds, answer="A"):
    return [Reward(float(pred == answer), float(pred == answer), pred) for pred in preds]
