"""Conversations, and TRL's own preparation of them to compare with."""

import json

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def smollm2_tokenizer():
    import transformers

    return transformers.AutoTokenizer.from_pretrained(SMOLLM2)


def turns(**contents):
    return [{"role": role.rstrip("_"), "content": text} for role, text in contents.items()]


MESSAGES = [
    {"messages": turns(user="Hi", assistant="Hello.")},
    {"messages": turns(system="Be brief.", user="Größe? 🙂", assistant="  大きい\n\n")},
    {"messages": turns(user="1+1?", assistant="2", user_="And <|im_end|>?", assistant_="No.")},
    {"messages": turns(user="Count. " * 20, assistant="one two " * 20)},
    {"messages": turns(system="Go.", user="Go", assistant="on and " * 40, user_="Thanks")},
]
COMPLETIONS = [
    {"prompt": turns(user="Hi"), "completion": turns(assistant="Hello.")},
    {
        "prompt": turns(system="Add.", user="1+1?", assistant="2", user_="2+2?"),
        "completion": turns(assistant="\n4", user="Sure?", assistant_="Yes."),
    },
]
STRINGS = [
    {"prompt": "The sky is", "completion": " blue."},
    # A token spans the prompt's end.
    {"prompt": "The sky is ", "completion": "blue.<|im_end|>"},
]
_CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
_TOOL = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}
WITH_TOOLS = [
    {
        "messages": [
            *turns(user="1+2?"),
            {"role": "assistant", "content": "", "tool_calls": [_CALL]},
            *turns(tool="3", assistant="It is 3."),
        ],
        "tools": json.dumps([_TOOL]),
    }
]


def tiny_llama(tokenizer):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config)


def trl_config(kind, folder, **options):
    quiet = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}
    return kind(str(folder), save_strategy="no", **quiet | options)


def as_trl_prepares(rows, tokenizer, folder, **options):
    import datasets
    import trl

    config, data = trl_config(trl.SFTConfig, folder, **options), datasets.Dataset.from_list(rows)
    made = trl.SFTTrainer(tiny_llama(tokenizer), config, None, data, None, tokenizer)
    return [{name: row[name] for name in ("input_ids", "labels")} for row in made.train_dataset]
