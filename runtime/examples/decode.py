"""Decodes with an encoder and a decoder, token by token, taking the likeliest each time.

The encoder maps ids to the state of one GRU. The decoder maps the ids so far to logits, by one GRU.
"""

import argparse
from collections.abc import Sequence

import compressproj_runtime as rt
import numpy as np


def decode(
    encoder: rt.Model, decoder: rt.Stream, ids: Sequence[int], start: int, end: int, longest: int
) -> list[int]:
    """The tokens after `start`, up to and with `end`, or else `longest` of them."""
    decoder.state = encoder(np.array([ids], np.int32))
    tokens: list[int] = []
    last = np.array([[start]], np.int32)
    while len(tokens) < longest and end not in tokens[-1:]:
        last[0, 0] = token = int(decoder(last).argmax())
        tokens.append(token)
    return tokens


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("encoder")
    parser.add_argument("decoder")
    parser.add_argument("ids", type=int, nargs="+")
    parser.add_argument("--start", type=int, required=True, help="the token that begins an output")
    parser.add_argument("--end", type=int, required=True, help="the token that ends one")
    parser.add_argument("--longest", type=int, default=100)
    given = parser.parse_args()
    try:
        models = rt.load(given.encoder), rt.load(given.decoder).stream()
        print(*decode(*models, given.ids, given.start, given.end, given.longest))
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
