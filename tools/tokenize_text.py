#!/usr/bin/env python3
"""Turns UTF-8 text into a .npy of token ids for `chunktide train`, with a model's own tokenizer."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer

# Tokenizers need about a hundred bytes of memory for each character.
BLOCK_CHARACTER_COUNT = 1 << 20


def read_text_blocks(path: Path) -> Iterator[str]:
    """Splits the text before unindented lines, since tokens seldom span those boundaries."""
    lines: list[str] = []
    size = 0
    with path.open(encoding="utf-8-sig") as file:
        for line in file:
            if "\0" in line:
                raise ValueError("this is not UTF-8 text")
            if size >= BLOCK_CHARACTER_COUNT and not line[0].isspace():
                yield "".join(lines)
                lines, size = [], 0
            lines.append(line)
            size += len(line)
    yield "".join(lines)


def pack_rows(tokens: np.ndarray, length: int, tokenizer: Any) -> np.ndarray:
    """Each row is [CLS], text tokens and [SEP]. The last row is padded."""
    cls_id, sep_id, pad_id = tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.pad_token_id
    if None in (cls_id, sep_id, pad_id):
        raise ValueError("--max_seq_length needs a tokenizer with [CLS], [SEP] and [PAD]")
    row_count, remainder = divmod(len(tokens), length - 2)
    result = np.full((row_count + (remainder > 0), length), pad_id, tokens.dtype)
    result[:, 0] = cls_id
    result[:row_count, 1:-1] = tokens[: len(tokens) - remainder].reshape(row_count, length - 2)
    result[:row_count, -1] = sep_id
    if remainder:
        result[-1, 1 : remainder + 2] = [*tokens[-remainder:], sep_id]
    return result


def load_tokenizer(model: str) -> Any:
    """Without tokenizer files, transformers builds a tokenizer that has only special tokens."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    special_tokens = {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()}
    # SentencePiece vocabularies have a word-boundary token even then.
    if len(tokenizer.get_vocab().keys() - special_tokens) <= 1:
        raise ValueError("there is no tokenizer vocabulary, such as tokenizer.json or vocab.txt")
    return tokenizer


def tokenize_file(path: Path, tokenizer: Any, lower_case: bool) -> np.ndarray:
    dtype = np.min_scalar_type(max(tokenizer.get_vocab().values()))
    arrays = []
    has_text = False
    for block in read_text_blocks(path):
        text = block.lower() if lower_case else block
        has_text |= bool(text.strip())
        ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        arrays.append(np.array(ids, dtype))
    tokens = np.concatenate(arrays)
    # GPT-2's unknown token is its end-of-text token, which a text may well contain.
    can_be_unknown = tokenizer.unk_token_id not in (None, tokenizer.eos_token_id)
    unknown_count = np.count_nonzero(tokens == tokenizer.unk_token_id) if can_be_unknown else 0
    if has_text and 2 * unknown_count >= tokens.size:
        raise ValueError(
            f"the tokenizer does not cover this text: {unknown_count} of {tokens.size} tokens "
            "are unknown"
        )
    if unknown_count:
        print(f"{path}: {unknown_count} of {tokens.size} tokens are unknown", file=sys.stderr)
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a Hugging Face model directory or name")
    parser.add_argument("--output", required=True, type=Path, help="the .npy to write")
    parser.add_argument("texts", nargs="+", type=Path, help="joined by the end-of-text token")
    parser.add_argument(
        "--do_lower_case", action="store_true", help="convert the text to lower case"
    )
    parser.add_argument(
        "--max_seq_length",
        type=int,
        help="write rows of this length, with the special tokens that BERT needs",
    )
    args = parser.parse_args()
    if args.max_seq_length is not None and args.max_seq_length < 3:
        parser.error("--max_seq_length must be at least 3")
    if args.output.suffix != ".npy":
        parser.error("--output must end in .npy")

    source = args.model
    try:
        tokenizer = load_tokenizer(args.model)
        arrays: list[np.ndarray] = []
        for source in args.texts:
            if arrays and tokenizer.eos_token_id is not None:
                arrays.append(np.array([tokenizer.eos_token_id], arrays[0].dtype))
            arrays.append(tokenize_file(source, tokenizer, args.do_lower_case))
        tokens = np.concatenate(arrays)
        if tokens.size == 0:
            raise ValueError("there is no text")
        source = args.output
        if args.max_seq_length:
            tokens = pack_rows(tokens, args.max_seq_length, tokenizer)
        np.save(args.output, tokens)
    except (OSError, ValueError) as error:
        sys.exit(f"tokenize_text: {source}: {error}")
    print(f"Wrote {tokens.size} tokens to {args.output}")


if __name__ == "__main__":
    main()
