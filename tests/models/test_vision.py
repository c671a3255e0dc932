"""A real vision model, SmolVLM-256M, on a real Ollama: by its own format and by the chat format."""

import io

import pytest
from PIL import Image, ImageDraw, ImageFont

from microcrew import LLM, Agent, Attachment, Crew, Map, RunError
from tests.models.ollama_server import ollama_server

pytestmark = [pytest.mark.model, pytest.mark.long, pytest.mark.timeout(600), pytest.mark.xdist_group("ollama")]

TEMPLATE = """<|im_start|>{{ range .Messages }}{{ if eq .Role "user" }}User{{ else }}System{{ end }}: \
{{ .Content }}<end_of_utterance>
{{ end }}Assistant:"""


@pytest.fixture(scope="module")
def host(program, tmp_path_factory):
    from tests.models import smolvlm

    ollama, folder = program("ollama"), tmp_path_factory.mktemp("vision")
    words, eyes = smolvlm.convert(folder)
    blind = f'FROM {words}\nTEMPLATE """{TEMPLATE}"""\n'
    with ollama_server(ollama, folder, {"seeing": f"{blind}FROM {eyes}\n", "blind": blind}) as address:
        yield f"http://{address}"


def sign(word, kind):
    image, data = Image.new("RGB", (512, 512), "white"), io.BytesIO()
    ImageDraw.Draw(image).text((256, 256), word, "black", ImageFont.load_default(90), anchor="mm")
    image.save(data, kind)
    return Attachment(data.getvalue())


def read(llm, *signs):
    with Crew(llm=llm, verbose=False) as crew, Map(over="signs"):
        Agent("Reader", "You read signs.", "What word is written in {item}?")
    return crew.run({"signs": signs}).output


@pytest.mark.parametrize(("model", "path"), [("ollama:seeing", ""), ("seeing", "/v1")])
def test_a_crew_reads_a_word_from_each_picture(host, model, path):
    llm = LLM(model, base_url=host + path, temperature=0, max_tokens=40)
    first, second = read(llm, sign("HARBOUR", "PNG"), sign("LEMON", "JPEG"))
    assert "HARBOUR" in first.upper() and "LEMON" in second.upper()


def test_a_model_that_cannot_see_is_given_the_pictures_words(host):
    assert (
        "LEMON"
        in read(LLM("ollama:blind", base_url=host, temperature=0, max_tokens=40), sign("LEMON", "PNG"))[0].upper()
    )


def test_with_no_words_in_the_picture_that_is_an_error_and_gives_no_answer(host):
    with pytest.raises(RunError, match="can't see pictures"):
        read(LLM("ollama:blind", base_url=host, max_tokens=40), sign("", "PNG"))
