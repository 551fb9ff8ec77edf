"""Tiny random models with a real tokenizer and chat template, built without a download."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

TEMPLATE = (
    "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% if enable_thinking is false %}(brief){% endif %}{% endif %}"
)
ARCHITECTURES = {
    "llama": {"model_type": "llama"},
    "qwen3": {"model_type": "qwen3"},
    "mistral": {"model_type": "mistral", "sliding_window": 5},
    "gemma3": {
        "model_type": "gemma3_text",
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"],
        "final_logit_softcapping": 2.0,
    },
    "moe": {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "hybrid": {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]},
}


def tiny_tokenizer():
    """One token for each byte, after three special ones."""
    special = ["<|eos|>", "<|start|>", "<|end|>"]
    vocabulary = {token: i for i, token in enumerate(special + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", pad_token="<|end|>", chat_template=TEMPLATE
    )


def tiny_model(architecture="llama", seed=0, **changes):
    settings = {
        "vocab_size": 259,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 8192,
        "initializer_range": 0.1,
        "tie_word_embeddings": True,
        "bos_token_id": 1,
        "eos_token_id": [2, 0],
        "pad_token_id": None,
    }
    torch.manual_seed(seed)
    config = AutoConfig.for_model(**settings | ARCHITECTURES[architecture] | changes)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def ornate_model(family):
    """With whichever the family has of biases, sliding windows and scaled angles."""
    windows = {"use_sliding_window": True, "max_window_layers": 1} if family.startswith("qwen") else {}
    model = tiny_model(
        model_type=family,
        attention_bias=True,
        mlp_bias=True,
        rope_parameters={"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0},
        **windows | ({} if family == "llama" else {"sliding_window": 5}),
    )
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)  # biases start at 0, and the norms' weights at 1
    return model


def save_tiny_model(folder, architecture="llama", seed=0, **changes):
    tiny_model(architecture, seed, **changes).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)
