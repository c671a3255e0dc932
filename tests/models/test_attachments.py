"""Pictures and PDFs on their way to each provider."""

import base64
import io
import random
import sys

import pytest
from PIL import Image, ImageOps

from microcrew import Agent, Attachment, Crew, RunError, _pages
from microcrew._models import local
from tests.documents import pdf, photo, picture, scan
from tests.model_server import Say, error, tool_call
from tests.models.services import objects_in

PICTURE, OTHER = Attachment(picture(seed=1)), Attachment(picture(seed=2, kind="JPEG"))
INVOICE = Attachment(pdf("Total: 40 EUR", None))
READS_PDFS = ("openai", "anthropic", "azure", "openrouter")


@pytest.fixture(autouse=True)
def ocr_only_in_model_tests(request, monkeypatch):
    _pages.for_model.cache_clear()
    if not request.node.get_closest_marker("model"):
        monkeypatch.setitem(sys.modules, "rapidocr", None)


def as_sent(provider, attachment):
    """The object that carries an attachment, or the part of it that matters."""
    if provider == "ollama":
        return {"images": [attachment.base64]}
    if provider == "anthropic":
        source = {"type": "base64", "media_type": attachment.media_type, "data": attachment.base64}
        return {"type": "document" if attachment.is_pdf else "image", "source": source}
    if provider in ("openai", "azure") and attachment.is_pdf:
        return {"type": "input_file", "file_data": attachment.data_url}
    if provider in ("openai", "azure"):
        return {"type": "input_image", "image_url": attachment.data_url}
    if attachment.is_pdf:
        return {"file_data": attachment.data_url}
    return {"type": "image_url", "image_url": {"url": attachment.data_url}}


def holds(request, wanted):
    return any(wanted.items() <= found.items() for found in objects_in(request))


def look_at(service, attachment, *replies, **settings):
    return service.run(*replies, task="Read {page}.", inputs={"page": attachment}, **settings)


def test_a_picture_is_sent_in_each_services_form(provider):
    assert look_at(provider, PICTURE).output == "ok"
    (request,) = provider.requests
    assert holds(request, as_sent(provider.provider, PICTURE)) and str(request).count(PICTURE.base64) == 1


@pytest.mark.parametrize("protocol", ["native", "text"])
def test_a_tools_picture_reaches_the_model_beside_the_other_results(unstreamed, protocol):
    def screenshot() -> Attachment:
        return OTHER

    service, calls = unstreamed, [tool_call("screenshot"), tool_call("add", a=1000, b=234)]
    result = service.run(calls, tools=[screenshot, service.add], llm=service.llm(tool_protocol=protocol))
    assert result.output == "ok" and len(service.requests) == 2
    assert holds(service.requests[1], as_sent(service.provider, OTHER)) and "1234" in str(service.requests[1])


def test_a_pdf_goes_whole_or_else_as_text_with_its_scans_as_pictures(unstreamed):
    assert look_at(unstreamed, INVOICE).output == "ok"
    (request,) = unstreamed.requests
    if unstreamed.provider in READS_PDFS:
        assert holds(request, as_sent(unstreamed.provider, INVOICE)) and "40 EUR" not in str(request)
    else:
        assert "Page 1" in str(request) and "Total: 40 EUR" in str(request)
        assert str(request).count("iVBORw0KGgo") == 1 and INVOICE.base64 not in str(request)


def test_a_pdf_that_the_service_refuses_is_sent_as_text(at):
    service = at("openrouter")
    assert look_at(service, INVOICE, error(400, "Invalid content part type: file")).output == "ok"
    assert "Total: 40 EUR" in str(service.requests[1]) and "text of each PDF" in service.of("retrying")[0].reason


@pytest.mark.parametrize(
    "reply",
    [
        error(400, "messages[1].content must be a string"),
        error(400, "Invalid content type. image_url is only supported by certain models."),
        error(404, "No endpoints found that support image input"),
        error(500, "image input is not supported - hint: you may need to provide the mmproj"),
        error(500, "this model is missing data required for image input"),
        error(400, "test-model is not a multimodal model"),
    ],
)
def test_a_model_that_cannot_see_is_named_after_one_request(at, reply):
    service = at()
    message = look_at(service, PICTURE, reply).error
    assert "test-model" in message and "can't see pictures" in message and "llm=" in message
    assert len(service.requests) == 1


@pytest.mark.parametrize("attachment", [PICTURE, INVOICE])
def test_a_model_that_is_known_not_to_see_gets_no_request(at, attachment):
    service = at("groq")
    assert "can't see pictures" in look_at(service, attachment, llm=service.llm("openai/gpt-oss-120b")).error
    assert not service.requests


@pytest.mark.parametrize(("capabilities", "sent"), [(["completion"], False), (None, True)])
def test_ollama_is_asked_whether_its_model_sees_since_it_would_answer_without_looking(at, capabilities, sent):
    service = at("ollama")
    service.server.capabilities = capabilities
    result = look_at(service, PICTURE)
    assert result.output == "ok" if sent else "can't see pictures" in result.error
    assert len(service.requests) == sent


@pytest.mark.parametrize("known", [True, False])
def test_a_model_that_cannot_see_goes_on_without_the_pictures_that_tools_return(at, known):
    def visit(number: int) -> list:
        return ["Welcome to the shop", OTHER]

    def reply(request):
        if "image_url" in str(request):
            return error(400, "image_url is only supported by certain models.")
        results = [message for message in request["messages"] if message["role"] == "tool"]
        return "Done" if len(results) == 2 else tool_call("visit", number=len(results))

    service = at("groq")
    assert service.run(reply, tools=visit, llm=service.llm("openai/gpt-oss-20b" if known else "m")).output == "Done"
    assert "Welcome to the shop" in service.told and "left out" in service.told
    assert len(service.requests) == (3 if known else 4) and len(service.of("retrying")) == 1


def test_a_picture_that_is_refused_for_its_own_sake_is_not_blamed_on_the_model(at):
    message = look_at(at(), PICTURE, error(400, "You uploaded an unsupported image. Use one of these formats")).error
    assert "attached file" in message and "can't see" not in message


def test_the_embedded_model_is_not_started_for_a_picture(monkeypatch):
    monkeypatch.setattr(local, "start", pytest.fail)
    with pytest.raises(RunError, match="can't see pictures"):
        Agent("Reader", "You read.", "Read {page}.", llm="local").run({"page": PICTURE}, verbose=False)


def test_a_model_that_cannot_see_reads_a_pdfs_text_and_leaves_pictures_to_its_fallback(at):
    service = at("groq")
    models = [service.llm("openai/gpt-oss-120b"), service.llm("qwen")]
    for attachment in (Attachment(pdf("Total: 40 EUR")), PICTURE):
        assert look_at(service, attachment, llm=models).output == "ok"
    assert [request["model"] for request in service.requests] == ["openai/gpt-oss-120b", "qwen"]


def test_pacing_counts_a_picture_by_its_cost_and_not_by_its_bytes(model_server):
    def waits(remaining):
        headers = {"x-ratelimit-limit-tokens": "600000", "x-ratelimit-remaining-tokens": str(remaining)}
        model_server.reply, events = lambda _: Say("ok", headers=headers), []
        with Crew(llm=model_server.llm(f"m{remaining}"), verbose=False, on_event=events.append) as crew:
            Agent("First", "You help.", "Say hello.") >> Agent("Reader", "You read.", "Read {page}.")
        crew.run({"page": Attachment(picture(2_000_000))})
        return sum(event.seconds for event in events if event.kind == "waiting")

    # The bucket gains 10,000 tokens a second. As text, the picture would be 670,000 tokens.
    assert waits(remaining=3000) == 0
    assert waits(remaining=0) < 0.3


def sent_picture(service, data):
    """The bytes that Anthropic gets for a picture, whose label must stay that of the original."""
    attachment = Attachment(data)
    assert look_at(service, attachment).output == "ok"
    assert str(attachment) in str(service.requests[0]) and attachment.data == data
    (source,) = (found for found in objects_in(service.requests[0]) if found.get("type") == "base64")
    sent = base64.b64decode(source["data"])
    assert Image.open(io.BytesIO(sent)).get_format_mimetype() == source["media_type"]
    return sent


@pytest.mark.parametrize(("kind", "orientation"), [*(("JPEG", each) for each in range(2, 9)), ("PNG", 6), ("WEBP", 8)])
def test_a_photo_is_sent_upright(at, kind, orientation):
    image, exif, data = Image.new("RGB", (400, 300), "white"), Image.Exif(), io.BytesIO()
    image.paste("black", (0, 0, 100, 100))
    exif[0x0112] = orientation
    image.save(data, kind, exif=exif)
    sent, upright = Image.open(io.BytesIO(sent_picture(at("anthropic"), data.getvalue()))), Image.open(data)
    assert 0x0112 not in sent.getexif() and sent.size == ((300, 400) if orientation > 4 else (400, 300))
    dark = [
        each.convert("L").point(lambda value: value < 128).getbbox()
        for each in (sent, ImageOps.exif_transpose(upright))
    ]
    assert dark[0] == dark[1]


@pytest.mark.parametrize(("kind", "size"), [("JPEG", (4032, 3024)), ("PNG", (1300, 1300)), ("PNG", (9000, 90))])
def test_a_large_picture_is_shrunk(at, kind, size):
    data = io.BytesIO()
    Image.frombytes("RGB", size, random.Random(0).randbytes(3 * size[0] * size[1])).save(data, kind)
    sent = sent_picture(at("anthropic"), data.getvalue())
    width, height = Image.open(io.BytesIO(sent)).size
    assert len(base64.b64encode(sent)) <= 4_000_000 and 900 < width <= 2000
    assert width / height == pytest.approx(size[0] / size[1], rel=0.01)


def test_a_scan_with_a_typed_footer_is_sent_as_a_picture_too(at):
    service = at("groq")
    assert look_at(service, Attachment(scan())).output == "ok"
    assert "Page 1 of 1" in str(service.requests[0]) and "image_url" in str(service.requests[0])


def test_a_model_that_cannot_see_is_told_of_the_picture_on_a_page_with_text(at):
    service = at("groq")
    assert look_at(service, Attachment(scan()), llm=service.llm("openai/gpt-oss-120b")).output == "ok"
    assert "Page 1 of 1" in service.told and "a picture, which is left out" in service.told


@pytest.mark.model
@pytest.mark.parametrize("make", [photo, scan])
def test_a_model_that_cannot_see_gets_what_ocr_reads(at, make):
    service = at("groq")
    assert look_at(service, Attachment(make()), llm=service.llm("openai/gpt-oss-120b")).output == "ok"
    assert "| Refund |  | 75 |" in service.told and "image_url" not in str(service.requests)
