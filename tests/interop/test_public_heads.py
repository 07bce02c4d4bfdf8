"""Public finetuned checkpoints, from raw text: tokens, pairs, cuts, words and windows are compared too."""

import numpy as np
import pytest

import t5x_like
from t5x_like.interop.files import locate

pytestmark = pytest.mark.oracle
STORY = (
    "The Eiffel Tower was built for the World's Fair of 1889 by the firm of Gustave Eiffel. It is 330 metres tall, and "
    "was the tallest building in the world until the Chrysler Building opened in New York in 1930. About seven million "
    "people climb it every year. It is painted every seven years, which takes sixty tonnes of paint."
)
PAIRS = [
    ("How tall is the Eiffel Tower?", STORY),
    ("A naïve café owner plays the guitar.", "Nobody makes music."),
    (STORY, "The tower is in France, and it's old."),
]
SHORT = 40  # Tokens. STORY takes about 70.


@pytest.fixture
def both(transformers):
    torch = pytest.importorskip("torch")

    def opened(name, auto, *texts, **options):
        """Runs theirs first and lets it go, so that one copy of the weights is in memory at a time."""
        folder = locate(name, weights=True)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        encoded = tokenizer(*texts, padding=True, return_tensors="pt", **options)
        with torch.no_grad():
            inputs = {name: encoded[name] for name in tokenizer.model_input_names if name in encoded}
            outputs = getattr(transformers, auto).from_pretrained(folder)(**inputs)
        return t5x_like.load(name, mesh="data=1"), encoded, outputs

    return opened


def assert_near(what, ours, theirs):
    difference = abs(np.array(ours) - np.array(theirs)).max()
    print(f"{what}: {difference:.1e}")
    assert difference < 1e-4


def test_bart_large_mnli(both):
    columns, cut = map(list, zip(*PAIRS, strict=True)), {"truncation": True, "max_length": SHORT}
    model, _, theirs = both("facebook/bart-large-mnli", "AutoModelForSequenceClassification", *columns, **cut)
    ours = t5x_like.predict(model, PAIRS, input_length=SHORT)
    assert ours[1]["label"] == "contradiction"
    chances = [[row["probabilities"][name] for name in ("contradiction", "neutral", "entailment")] for row in ours]
    assert_near("mnli probabilities", chances, theirs.logits.softmax(-1).numpy())


def test_ms_marco(both):
    pairs = [*PAIRS, (STORY, STORY[::-1]), (STORY[::-1], STORY), (STORY, STORY)]
    columns, cut = map(list, zip(*pairs, strict=True)), {"truncation": True, "max_length": SHORT}
    model, _, theirs = both(
        "cross-encoder/ms-marco-MiniLM-L6-v2", "AutoModelForSequenceClassification", *columns, **cut
    )
    assert model.task.kind == "reranking"
    ours = t5x_like.predict(model, pairs, input_length=SHORT)
    assert_near("ms-marco scores", [row["score"] for row in ours], theirs.logits[:, 0].numpy())


def test_all_minilm(both):
    texts = [*PAIRS[1], "", STORY * 5]
    name, cut = "sentence-transformers/all-MiniLM-L6-v2", {"truncation": True, "max_length": 256}
    model, encoded, theirs = both(name, "AutoModel", texts, **cut)
    assert encoded.attention_mask[-1].sum() == 256
    sums = (theirs.last_hidden_state * encoded.attention_mask[..., None]).sum(1).numpy()
    assert_near("MiniLM vectors", t5x_like.embed(model, texts), sums / np.linalg.norm(sums, axis=1, keepdims=True))


def test_bert_base_ner(both):
    sentences = [text.split() for text in ("Wolfgang Schäuble didn't fly from Reykjavik to the U.N. .", STORY[:86])]
    model, encoded, theirs = both(
        "dslim/bert-base-NER", "AutoModelForTokenClassification", sentences, is_split_into_words=True
    )
    ours, chances, tags = t5x_like.predict(model, [{"tokens": words} for words in sentences]), [], []
    for row, words in enumerate(sentences):
        firsts = [encoded.word_ids(row).index(word) for word in range(len(words))]
        best = theirs.logits[row, firsts].softmax(-1).max(-1)
        chances += best.values.tolist()
        tags.append([model.task.labels[tag] for tag in best.indices])
    assert [row["tags"] for row in ours] == tags
    assert tags[0][:2] == ["B-PER", "I-PER"]
    assert_near("NER probabilities", [chance for row in ours for chance in row["probabilities"]], chances)


def test_distilbert_squad(both):
    questions = ["How tall is the tower?", "Who built it?", "How much paint does it take?"]
    windows = {"truncation": "only_second", "max_length": SHORT, "stride": 8, "return_overflowing_tokens": True}
    name, auto = "distilbert/distilbert-base-cased-distilled-squad", "AutoModelForQuestionAnswering"
    model, encoded, theirs = both(name, auto, questions, [STORY] * 3, return_offsets_mapping=True, **windows)
    assert len(encoded.input_ids) > 6

    spans = [[] for _ in questions]
    for window, question in enumerate(encoded.overflow_to_sample_mapping):
        context = [place for place, part in enumerate(encoded.sequence_ids(window)) if part == 1]
        starts, ends, offsets = (x[window].tolist() for x in (*theirs[:2], encoded.offset_mapping))
        for i in context:
            spans[question] += [(starts[i] + ends[j], offsets[i][0], offsets[j][1]) for j in context if 0 <= j - i < 30]
    best = list(map(max, spans))
    ours = t5x_like.predict(model, [(question, STORY) for question in questions], input_length=SHORT, stride=8)
    assert [(row["start"], row["end"]) for row in ours] == [span[1:] for span in best]
    assert ours[0]["answer"] == "330 metres"
    assert_near("SQuAD scores", [row["score"] for row in ours], [span[0] for span in best])
