from tests.inference.conftest import mask_tokenizer, random_model, uncached  # noqa: F401
