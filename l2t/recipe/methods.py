"""The `method` section: one model for each method, chosen by `name`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from l2t.recipe.base import Plugin, Section

TeacherUpdate = Literal["frozen", "ema", "trust_region"]
FeedbackUse = Literal["never", "without_solution", "always"]


class TeacherConfig(Section):
    """The teacher's weights, and the context that it reads and the student does not."""

    update: TeacherUpdate = "trust_region"
    """`frozen` keeps the initial weights, `ema` follows the student, `trust_region` mixes the two models' logits."""
    rate: float = Field(default=0.1, ge=0, le=1)
    """The move toward the student per step (`ema`), or the student's share of the logits (`trust_region`)."""
    feedback: FeedbackUse = "without_solution"
    """When the teacher reads the reward's feedback on a sample."""
    strip_thinking: bool = True
    """Remove a solution's `<think>` block before the teacher reads it."""
    solution_template: str = Field(
        default="\n\nA correct response to this question:\n{solution}", pattern=r"\{solution\}"
    )
    """Appended to the last user message when the group has another correct sample."""
    feedback_template: str = Field(default="\n\nFeedback on an earlier attempt:\n{feedback}", pattern=r"\{feedback\}")
    """Appended next, when feedback is used."""
    request: str = "\n\nNow give your own correct response to the question."
    """Appended last."""
    max_context_tokens: int = Field(default=8192, ge=1)
    """The most tokens of solution and feedback. More, or more than the model has room for, are cut and counted."""


class EmaTeacherConfig(TeacherConfig):
    """A teacher with the defaults of the published SDPO and SRPO runs."""

    update: TeacherUpdate = "ema"
    rate: float = Field(default=0.05, ge=0, le=1)
    feedback: FeedbackUse = "never"


class MethodConfig(Section):
    """Options of every method."""

    name: str
    """The method. Changing it starts from the new method's defaults."""
    reduction: Literal["sequence_mean", "token_mean"] = "sequence_mean"
    """Average over each sample's tokens and then over samples, or over all tokens of the update at once."""
    sampler_weight_cap: float = Field(default=2.0, ge=1)
    """The cap on the weight that corrects for differences between the sampler and the trainer."""
    kl_coef: float = Field(default=0.0, ge=0)
    """The weight of a KL penalty to the initial model. With a penalty, no sample can be skipped."""


class PolicyGradientConfig(MethodConfig):
    """Options of the clipped policy gradient."""

    normalize_by_std: bool = False
    """Divide advantages by the group's standard deviation."""
    clip_low: float = Field(default=0.2, gt=0, lt=1)
    """The probability ratio is clipped below at 1 minus this."""
    clip_high: float = Field(default=0.28, gt=0)
    """The probability ratio is clipped above at 1 plus this."""
    dual_clip: float = Field(default=3.0, gt=1)
    """The cap on the ratio where the advantage is negative."""


class ReweightingConfig(PolicyGradientConfig):
    """Options of the methods in which a teacher reweights each token's advantage."""

    teacher: TeacherConfig = TeacherConfig()
    """The teacher."""
    mix: float = Field(default=0.5, ge=0, le=1)
    """λ, the reweighted share of the advantage."""
    weight_clip: float = Field(default=0.2, gt=0, le=1)
    """ε: a token's weight is clipped to 1 ± ε."""
    decay_steps: int | None = Field(default=None, ge=1)
    """λ falls linearly to 0 over this many steps."""


class DistillationConfig(MethodConfig):
    """Options of the methods that distil the teacher's distribution."""

    teacher: EmaTeacherConfig = EmaTeacherConfig()
    """The teacher."""
    alpha: float = Field(default=0.5, ge=0, le=1)
    """0 is KL(teacher‖student), 1 is KL(student‖teacher), and between them lies a Jensen-Shannon divergence."""
    top_k: int | None = Field(default=100, ge=1)
    """Compare the student's top k tokens and one bucket for the rest; null compares the whole vocabulary."""
    ratio_cap: float = Field(default=2.0, ge=1)
    """The cap on the probability ratio that multiplies the divergence."""


class GrpoConfig(PolicyGradientConfig):
    """Group relative policy optimisation."""

    name: Literal["grpo"] = "grpo"


class RlsdConfig(ReweightingConfig):
    """GRPO with more credit for the tokens that the teacher agrees with."""

    name: Literal["rlsd"] = "rlsd"


class RlrtConfig(ReweightingConfig):
    """GRPO with more credit for the tokens of a correct sample that the teacher did not expect."""

    name: Literal["rlrt"] = "rlrt"


class SdpoConfig(DistillationConfig):
    """Self-distillation alone."""

    name: Literal["sdpo"] = "sdpo"


class SrpoConfig(DistillationConfig, PolicyGradientConfig):
    """Self-distillation for wrong samples with a context, and GRPO for the rest."""

    name: Literal["srpo"] = "srpo"
    entropy_temperature: float | None = Field(default=1.0, gt=0)
    """τ: a distilled token is weighted by exp(−teacher entropy / τ); null weights all alike."""


class CustomConfig(PolicyGradientConfig):
    """A method in a user's Python file."""

    name: Literal["custom"] = "custom"
    file: Plugin
    """A subclass of `l2t.methods.Method`, as `my_method.py:MyMethod`."""
    teacher: TeacherConfig | None = None
    """The teacher, if the method uses one."""
    options: dict[str, Any] = Field(default={})
    """Keyword arguments for the class."""


AnyMethodConfig = Annotated[
    GrpoConfig | RlsdConfig | RlrtConfig | SdpoConfig | SrpoConfig | CustomConfig, Field(discriminator="name")
]
