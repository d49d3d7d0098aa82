"""Writes a tiny tokenizer and data set to where torchtitan's debug models look for theirs.

Usage: assets.py FOLDER
"""

import json
import sys
from pathlib import Path

LETTERS = "abcdefgh"


def write_assets(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    vocabulary = {word: index for index, word in enumerate([*special.values(), *LETTERS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(list(special.values()))
    texts = (" ".join((LETTERS * 6)[row % 8 : 20 + row % 23]) for row in range(512))
    files = {
        "tokenizer/tokenizer.json": tokenizer.to_str(),
        "tokenizer/tokenizer_config.json": json.dumps(special),
        "c4_test/data.json": "\n".join(json.dumps({"text": text}) for text in texts),
    }
    for name, content in files.items():
        path = Path(folder, "tests/assets", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)


if __name__ == "__main__":
    write_assets(sys.argv[1])
