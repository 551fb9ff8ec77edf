"""`l2t eval`: a run's validation, without its optimizer."""

from contextlib import closing

from l2t import ranks
from l2t.chat import Chat
from l2t.errors import UserError
from l2t.jobs.trained import base_of, load_trained
from l2t.learner.models import merged_weights
from l2t.machine import compute_dtype, tune_process
from l2t.metrics.terminal import sample_text
from l2t.metrics.validation import validation_metrics
from l2t.notes import note, note_table
from l2t.recipe.load import plugin_files
from l2t.recipe.schema import Recipe
from l2t.rewards import Scorer
from l2t.rollout.questions import Questions
from l2t.rollout.rollouts import Rollouts, choose_engine, start_sampler
from l2t.runs.checkpoint import Checkpoint
from l2t.types import Metrics


def evaluate(recipe: Recipe, checkpoint: Checkpoint | None) -> Metrics:
    tune_process()
    questions = Questions.load(recipe, with_train=False)
    if not questions.val:
        raise UserError("The recipe has no validation questions. Set data.val.")
    note_table({"engine": choose_engine(recipe.rollout), "python": ", ".join(plugin_files(recipe))})
    standalone = recipe.model_copy(update={"model": base_of(recipe.model, checkpoint)})
    with ranks.job(), Scorer(recipe.reward, questions.val) as scorer:
        chat = Chat(standalone.model)
        tasks = questions.usable(recipe, chat).val
        model = load_trained(recipe.model, checkpoint, compute_dtype(recipe.model.dtype))
        with closing(start_sampler(standalone, chat)) as sampler:
            sampler.load_weights(merged_weights(model))
            del model
            groups = Rollouts(recipe, chat, sampler, scorer).for_validation(tasks)
    note(sample_text(groups[0], chat.render(groups[0].task)))
    return validation_metrics(groups)
