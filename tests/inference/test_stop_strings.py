import types

import jax
import numpy as np

from t5x_like.inference.stop_strings import Stops, cut


class Pieces:
    pieces = ("a", "b", "ab", "ba", " a", "\n", "\n\nb", "é", "", "bbbbbbbbbbbbbbbbbbbba")
    vocabulary = types.SimpleNamespace(size=len(pieces))

    def piece(self, token):
        return self.pieces[token]

    def is_special(self, token):
        return token >= len(self.pieces)


def test_the_loop_stops_at_the_token_that_completes_a_string():
    strings = ["aab", "\n\n", "é a", " ab"]
    stops, tokens = Stops.of(Pieces(), strings), np.random.default_rng(0).integers(0, 12, (300, 8))
    tail, texts, running = stops.start(300), [""] * 300, np.ones(300, bool)
    for column in tokens.T:
        tail, found = jax.jit(Stops.read)(stops, tail, column)
        texts = [text + (*Pieces.pieces, "", "")[token] for text, token in zip(texts, column, strict=True)]
        expected = np.array([any(string in text.removeprefix(" ") for string in strings) for text in texts])
        np.testing.assert_array_equal(found[running], expected[running])
        running &= ~expected
    assert 30 < running.sum() < 270


def test_text_is_cut_at_the_string_that_is_completed_first():
    assert cut("one two three", ["three", " "]) == "one"
    assert cut("abcd", ["abcd", "c"]) == "ab"  # However many more tokens the loop wrote.
    assert cut("abcd", ["x"]) == "abcd"
