import threading

import pytest

from runner import GenerationError, InvalidRequestError, LoadOptions
from runner.images.reader import ImageReader, Requester
from runner.text.prompt.encoder import PromptEncoder
from tests.families import FAMILIES, real, tokenizer_for
from tests.images import flag, image_part, text_part

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}<end>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
SEEING = {"template": TEMPLATE, "ends": ["<end>"], "special": ["<image>"]}
READER = ImageReader(LoadOptions(max_images=4))
CALL = {"id": "call00001", "type": "function", "function": {"name": "look", "arguments": "{}"}}
BROKEN = image_part(b"nonsense")


def picture(width):
    return image_part(flag((width, 8)))


def say(role, *content, **more):
    return {"role": role, "content": list(content), **more}


def looked(*result):
    return [
        say("user", "Look."),
        say("assistant", tool_calls=[CALL]),
        say("tool", *result, tool_call_id=CALL["id"]),
    ]


def encoding(family):
    """From messages to the prompt's text and its images' widths."""
    tokenizer = tokenizer_for(family)
    encoder = PromptEncoder(tokenizer, vocab_size=len(tokenizer), max_model_len=20_000, images=READER)

    def encode(messages, **options):
        prompt = encoder.encode(messages, **options)
        encode.token_ids = prompt.token_ids
        return tokenizer.decode(prompt.token_ids), [image.size[0] for image in prompt.images]

    encode.tokenizer = tokenizer
    return encode


@pytest.fixture(scope="module")
def encode():
    return encoding(SEEING)


def test_images_keep_their_places_and_their_order(encode):
    pillow = {"type": "image", "image": flag((3, 8))}
    messages = [
        say("user", picture(2), "a", "b", pillow),
        say("assistant", "c"),
        say("user", "d", picture(4)),
    ]
    text = "<user><image>a\nb<image><end><assistant>c<end><user>d<image><end><assistant>"
    assert encode(messages) == (text, [2, 3, 4])


def test_a_typed_placeholder_is_only_text(encode):
    encode([say("user", "<image>", picture(2))])
    assert encode.token_ids.count(encode.tokenizer.convert_tokens_to_ids("<image>")) == 1
    with pytest.raises(InvalidRequestError, match="surrogate"):
        encode([say("user", "\udfff", picture(2))])


def test_a_bad_image_is_refused_in_the_question_and_is_a_note_anywhere_else(encode):
    with pytest.raises(InvalidRequestError, match=r"messages\[0\].content has an image that is not a PNG"):
        encode([say("user", BROKEN)])
    note = "[image left out: it is not a PNG, JPEG, WebP or GIF file]"
    histories = [
        [say("user", BROKEN), say("user", picture(2))],
        looked(BROKEN, picture(2)),
        [*looked("Attached."), say("user", BROKEN, picture(2))],
    ]
    for history in histories:
        text, widths = encode(history)
        assert (text.count(note), text.count("<image>"), widths) == (1, 1, [2])


def test_only_users_and_tools_show_images(encode):
    text, widths = encode([say("system", picture(2)), say("assistant", picture(3)), say("user", "Hi")])
    assert (text.count("[image left out"), widths) == (2, [])


def test_a_long_history_loses_its_oldest_images_several_at_a_time(encode):
    history, kept = [], []
    for width in range(1, 10):
        history += looked(picture(width))
        kept.append(encode(history)[1])
    assert kept[3:] == [[1, 2, 3, 4], [3, 4, 5], [3, 4, 5, 6], [5, 6, 7], [5, 6, 7, 8], [7, 8, 9]]


def test_the_question_keeps_all_its_images_or_is_refused(encode):
    earlier = [say("user", picture(9)), say("assistant", "Yes")]
    assert encode([*earlier, say("user", *map(picture, range(1, 5)))])[1] == [1, 2, 3, 4]
    with pytest.raises(InvalidRequestError, match=r"5 images, over MAX_IMAGES \(4\)"):
        encode([say("user", *[BROKEN] * 5)])


def test_no_image_is_read_for_a_request_that_was_cancelled(encode):
    cancelled = threading.Event()
    cancelled.set()
    with pytest.raises(GenerationError, match="cancelled"):
        encode([say("user", picture(77))], requester=Requester(cancelled=cancelled))


def test_a_template_without_a_place_for_images_reads_only_text():
    template = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    with pytest.raises(InvalidRequestError, match="reads only text"):
        encoding(SEEING | {"template": template})([say("user", picture(2))])


PLACEHOLDERS = {
    "gemma3": "<start_of_image>",
    "gemma4": "<|image|>",
    "qwen3.5": "<|vision_start|><|image_pad|><|vision_end|>",
    "mistral-small-3.2": "[IMG]",
    "ministral3-reasoning": "[IMG]",
}


@real(*PLACEHOLDERS)
def test_the_makers_templates_write_each_image_as_they_do_for_transformers(name):
    encode = encoding(FAMILIES[name])
    for content in ([picture(2), text_part("What?")], [text_part("What?"), picture(2)], [picture(2)]):
        theirs = [part if part["type"] == "text" else {"type": "image"} for part in content]
        expected = encode.tokenizer.apply_chat_template(
            [say("user", *theirs)], tokenize=False, add_generation_prompt=True
        )
        assert encode([say("user", *content)]) == (expected, [2])
    history = [
        say("system", "Be brief."),
        *looked("Taken.", picture(2)),
        say("user", picture(3), "And this?"),
    ]
    text, widths = encode(history)
    assert (text.count(PLACEHOLDERS[name]), widths) == (2, [2, 3])
    assert "Taken." in text
