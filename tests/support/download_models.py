"""Fills Hugging Face's cache with what the slow tests, which run offline, load by name."""

from huggingface_hub import snapshot_download

TOKENIZERS = [
    "openai-community/gpt2",
    "google-t5/t5-small",
    "FacebookAI/xlm-roberta-base",
    "google-bert/bert-base-uncased",
]
MODELS = [
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
]

if __name__ == "__main__":
    for name in TOKENIZERS + MODELS:
        weights = ["model.safetensors"] if name in MODELS else []
        files = ["*.json", "*.txt", "*.model", "*.jinja", *weights]
        snapshot_download(name, allow_patterns=files, ignore_patterns="*/*")
