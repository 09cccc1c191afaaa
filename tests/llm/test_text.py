"""Text through a model."""

from nvfp4.llm import Model

from tests.helpers.models import Toy, byte_tokenizer
from tests.helpers.vocabularies import user

CHAT = [user("é<")]


def test_a_string_and_a_chat_are_the_same_as_their_ids(device, tmp_path):
    folder = Toy(vocab_size=260).save(tmp_path)
    tokenizer = byte_tokenizer(folder, chat_template="{{ bos_token }}{{ messages[0].content }}{{ eos_token }}")
    model = Model(folder, device=device)
    for prompt, text in ("é<", "é<"), (CHAT, "é<</s>"):
        answer = list(model.generate(prompt, max_tokens=30, stop_ids=()))
        assert answer == list(model.generate(tokenizer.encode(text).ids, max_tokens=30))
        assert "".join(token.text for token in answer) == tokenizer.decode([token.id for token in answer]) != ""
