"""What the rewards share: feedback that fits a teacher's prompt, and the two verdicts."""

from l2t.types import Reward


def graded(correct: bool, pred: str, feedback: str, **extras: float) -> Reward:
    """The reward of a response that gave an answer. Only a wrong one gets the feedback."""
    feedback = "" if correct else encodable(feedback)
    return Reward(float(correct), float(correct), encodable(pred), feedback, {"incorrect_format": 0.0, **extras})


def unreadable(feedback: str, **extras: float) -> Reward:
    """The reward of a response in which no answer was found."""
    return Reward(0.0, 0.0, "", encodable(feedback), {"incorrect_format": 1.0, **extras})


def shorten(text: str, limit: int = 300) -> str:
    return text if len(text) <= limit else text[:limit] + "..."


def encodable(text: str) -> str:
    """A JSON escape can spell half a surrogate pair, which neither a tokenizer nor a file accepts."""
    return text.encode(errors="replace").decode()
