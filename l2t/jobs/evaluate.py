"""`l2t eval`: a run's validation, without its optimizer."""

from contextlib import closing

from l2t import ranks
from l2t.chat import Chat
from l2t.errors import RunError, UserError
from l2t.jobs.trained import base_of, load_trained
from l2t.learner.models import merged_weights
from l2t.machine import compute_dtype, tune_process
from l2t.metrics.terminal import sample_text
from l2t.metrics.validation import validation_metrics
from l2t.notes import note, note_table
from l2t.recipe.load import plugin_files
from l2t.recipe.schema import Recipe
from l2t.rollout.questions import Questions
from l2t.rollout.rollouts import Rollouts, choose_engine, open_judge, start_sampler
from l2t.runs.checkpoint import Checkpoint
from l2t.types import Metrics


def evaluate(recipe: Recipe, checkpoint: Checkpoint | None) -> Metrics:
    tune_process()
    questions = Questions.load(recipe, with_train=False)
    if not questions.val:
        raise UserError("The recipe has no validation questions. Set data.val.")
    note_table({"engine": choose_engine(recipe.rollout), "python": ", ".join(plugin_files(recipe))})
    standalone = recipe.model_copy(update={"model": base_of(recipe.model, checkpoint)})
    with ranks.job(), open_judge(recipe, questions.val) as judge:
        chat = Chat(standalone.model)
        tasks = questions.usable(recipe, chat).val
        model = load_trained(recipe.model, checkpoint, compute_dtype(recipe.model.dtype))
        with closing(start_sampler(standalone, chat)) as sampler:
            sampler.load_weights(merged_weights(model))
            del model
            groups = Rollouts(recipe, chat, sampler, judge).for_validation(tasks)
    if not any(episode.reward for group in groups for episode in group.episodes):
        raise RunError("the environment failed in every episode, so there is nothing to report.")
    note(sample_text(groups[0], chat.render(groups[0].task)))
    return validation_metrics(groups)
