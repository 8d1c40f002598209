"""Texts on which tokenizer libraries may disagree."""

import random

PIECES = [
    *" \t\n\r\x0b\x0c\x1c\x1f\x00\x04\x7f\x85\xa0\xad\u1680\u180e\u2003\u2009\u2028\u2029\u202f",
    *"\u3000\u200b\u200d\u200f\ufeff\ufffd\ufe0f\u0301\u0308\u0345\u2581\u0120\u010a\U0010ffff",
    *"\u017f\u212a\u0130\u0131\u1e9e\u01c5\u02b0\u03a3\ufb01\u2460\xb2\xbd\u2167\u0663\uff11\uff21",
    *"\u2019\u201c\u2014\u2026\u1112\u1161\u11ab\U0001f600\U0001f3fd\U0001f1e9\U00020000",
    *["  ", "   ", " " * 17, "\r\n", "\n\n", " \n", "\n ", "\t\t", " ", " ", " ", " "],
    *["'", "'s", "'S", "'t", "'ll", "'LL", "'Ve", "'re", "'m", "'d", "''", "n't", "'\u017f"],
    *["a", "I", "the", "The", "HTTPServer", "camelCase", "snake_case", "##ing", "é", "e\u0301"],
    *["0", "12", "345", "67890", "3.14", "1,000", "x86", *'./-_=!?<>|[]#$\\"', "...", "://"],
    *[
        "中文",
        "日本語のテキスト",
        "한국어",
        "Привет",
        "مرحبا",
        "हिन्दी",
        "ภาษาไทย",
        "ΟΔΟΣ",
        "a" * 120,
    ],
]


def awkward_texts(count, special_tokens=(), seed=0):
    rng = random.Random(seed)
    halves = [part for token in special_tokens for part in (token[:-1], token[1:], token.upper())]
    pieces = [*PIECES, *list(special_tokens) * 3, *halves]
    mixed = ("".join(rng.choices(pieces, k=rng.choice([2, 3, 5, 12, 40]))) for _ in range(count))
    return ["", *pieces, *mixed]
