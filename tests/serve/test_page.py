"""The page at `/` and `/docs`, in a real browser."""

import asyncio
import io
import random
import socket

import pytest
from fastapi import FastAPI, Response
from PIL import Image
from playwright.sync_api import expect

from microcrew import Agent, Attachment, Crew, Map, ModelError, step, tool
from microcrew.serve import create_app
from microcrew.testing import ScriptedLLM, call
from tests.browser import page  # noqa: F401
from tests.serve.half_spoken import HalfSpoken
from tests.serve.serving import Gate, Refunds, booking, crew_of, eventually, recall, refunding, served

# ruff: noqa: F811

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)


def send(page, text):
    page.get_by_label("Message").fill(text)
    press(page, "Send")


def press(page, name):
    page.get_by_role("button", name=name).click()


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    press(page, "Sign in")


def replies(page):
    return page.locator(".reply")


def test_a_conversation_outlives_a_reload_until_a_new_one_is_begun(serve, page, store):
    page.goto(serve(crew_of(recall, store=store)).url)
    send(page, "one")
    expect(replies(page)).to_have_text(["one"])
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    page.reload()
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    page.get_by_label("Message").fill("two")
    page.keyboard.press("Enter")
    expect(replies(page)).to_have_text(["one", "one|one|two"])
    expect(page.locator(".said")).to_have_text(["one", "two"])
    press(page, "New conversation")
    expect(replies(page)).to_have_count(0)
    send(page, "three")
    expect(replies(page)).to_have_text(["three"])


def test_the_answer_streams_and_a_reload_in_the_middle_goes_on_with_the_same_run(serve, page):
    with HalfSpoken("The first half", " and the second.") as model:
        with Crew(llm=ScriptedLLM(["notes"])) as crew:
            Agent("Reader", "", "{message}") >> Agent("Writer", "", "Write.", llm=model.llm)
        page.goto(serve(crew).url)
        send(page, "Go")
        for _ in range(2):
            expect(replies(page)).to_have_text("The first half")
            expect(page.locator(".progress li")).to_have_text(["doneReader", "runningWriter"])
            page.reload()
        model.go_on.set()
        expect(replies(page)).to_have_text("The first half and the second.")
    assert model.requests == 1


def test_a_map_is_one_row_that_counts_its_items(serve, page):
    held = {"c"}

    async def shout(item):
        while item in held:
            await asyncio.sleep(0.01)
        return item.upper()

    with Crew() as crew:
        letters = step(lambda *, message: list(message), name="letters")
        with Map(name="each") as each:
            step(shout)
        letters >> each
    page.goto(serve(crew).url)
    send(page, "abc")
    expect(page.locator(".progress li")).to_have_text(["doneletters", "runningeach2 of 3", "runningshout"])
    held.clear()
    expect(page.locator(".reply pre")).to_have_text('[ "A", "B", "C" ]')


@pytest.mark.parametrize(("button", "cities"), [("Approve", ["Oslo"]), ("Refuse", [])])
def test_a_question_and_an_approval_are_answered_also_after_a_reload(serve, page, button, cities):
    crew, booked = booking()
    page.goto(serve(crew).url)
    send(page, "book")
    expect(replies(page).last).to_contain_text("Which city?")
    send(page, "Oslo")
    expect(replies(page).last).to_contain_text("needs your approval")
    page.reload()
    press(page, button)
    expect(replies(page).nth(2)).to_contain_text("Booked Oslo" if cities else "refused")
    expect(page.get_by_role("button", name="Approve")).to_be_hidden()
    assert booked == cities


def test_a_run_that_is_stopped_or_fails_is_tried_again_without_a_second_refund(serve, page):
    shop = Refunds()
    shop.open, shop.failures = False, 1
    page.goto(serve(shop.crew).url)
    send(page, "refund")
    eventually(lambda: shop.held)
    press(page, "Stop")
    expect(replies(page).last).to_have_text("The run was cancelled.")
    shop.open = True
    press(page, "Try again")
    expect(replies(page).last).to_contain_text("no credit")
    send(page, "refund")
    expect(replies(page).last).to_have_text("Refunded.")
    assert shop.refunded == [1]


def test_a_message_whose_response_is_lost_is_sent_again_and_done_once(serve, page):
    gate = Gate()
    gate.open = True

    def lose(route):
        route.fetch()
        route.abort()

    page.goto(serve(gate.crew).url)
    page.route("**/runs", lose, times=1)
    send(page, "once")
    expect(replies(page)).to_have_text("once")
    assert gate.prepared == ["once"]


def test_the_page_waits_for_a_service_that_restarts(page, tmp_path):
    crew, booked = booking(store=tmp_path / "runs.db")
    with served(create_app(crew)) as http:
        page.goto(http.url)
        send(page, "book")
        expect(replies(page).last).to_contain_text("Which city?")
    send(page, "Oslo")
    expect(page.get_by_role("status")).to_contain_text("can't be reached")
    with served(create_app(crew), (socket.create_server(("127.0.0.1", http.base_url.port)), http.url)):
        press(page, "Approve")
        expect(replies(page).last).to_have_text("Booked Oslo")
    assert booked == ["Oslo"]


def png(side=30):
    picture = io.BytesIO()
    Image.frombytes("RGB", (side, side), random.Random(0).randbytes(side * side * 3)).save(picture, "PNG")
    return picture.getvalue()


def test_a_double_click_approves_one_refund(serve, page):
    crew, paid = refunding(5, 9000)
    page.goto(serve(crew).url)
    send(page, "refund")
    page.get_by_role("button", name="Approve").hover()
    expect(page.get_by_role("button", name="Approve")).to_be_enabled()
    page.mouse.down()
    page.mouse.up()
    expect(replies(page).last).to_contain_text("9000")
    box = page.get_by_role("button", name="Approve").bounding_box()
    page.mouse.move(box["x"] + 9, box["y"] + 9)
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    press(page, "Refuse")
    expect(page.locator(".calls li")).to_have_text(['donerefund{"euros":5}', 'refusedrefund{"euros":9000}'])
    assert paid == [5]


def test_a_tool_that_fails_is_shown_as_failed(serve, page):
    def look_up() -> str:
        raise KeyError("order")

    page.goto(serve(crew_of([call("look_up"), "Sorry."], look_up)).url)
    send(page, "Where is it?")
    expect(replies(page)).to_have_text("Sorry.")
    expect(page.locator(".calls li")).to_have_text(["failedlook_up{}"])


def test_a_change_of_user_in_an_open_tab_mixes_nothing(serve, page):
    crew = crew_of(recall)
    url = serve(crew, identify=lambda request: request.cookies.get("user")).url
    page.context.add_cookies([{"name": "user", "value": "ada", "url": url}])
    page.goto(url)
    send(page, "I am ada")
    expect(replies(page)).to_have_text(["I am ada"])
    page.context.add_cookies([{"name": "user", "value": "bob", "url": url}])
    with page.expect_navigation():
        send(page, "meant for ada's chat")
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    send(page, "I am bob")
    expect(replies(page)).to_have_text(["I am bob"])
    assert "ada" not in page.locator("body").inner_text() and len(crew.llm.requests) == 2


def test_after_stop_the_page_and_the_agent_know_what_was_done(serve, page, store):
    shop = Refunds(store=store)
    shop.open = False
    page.goto(serve(shop.crew).url)
    send(page, "refund")
    eventually(lambda: shop.held)
    press(page, "Stop")
    expect(replies(page).last).to_have_text("The run was cancelled.")
    expect(page.locator(".calls li")).to_have_text(["donerefund{}"])
    send(page, "Did it work?")
    expect(replies(page).last).to_contain_text("Refunded.")


def test_each_input_has_a_field_and_a_picture_can_be_attached(serve, page):
    with Crew(llm=ScriptedLLM(["A poem.", "Another."])) as crew:
        Agent("Poet", "", "Write about {topic}.")
    page.goto(serve(crew).url)
    page.get_by_label("topic").fill("the sea")
    press(page, "Send")
    expect(replies(page)).to_have_text("A poem.")
    page.locator("#files").set_input_files({"name": "wave.png", "mimeType": "image/png", "buffer": png()})
    expect(page.get_by_role("button", name="wave.png")).to_be_visible()
    send(page, "Like this")
    expect(replies(page).last).to_have_text("Another.")
    first, second = crew.llm.requests
    assert first.prompt == "Write about the sea." and second.messages[-1].attachments[0].data == png()


def test_a_silent_connection_and_a_500_lose_neither_the_approval_nor_the_answer(serve, page):
    crew, paid = refunding(5)
    app, faults = create_app(crew), {}

    async def faulty(scope, receive, send):
        fault = faults.pop(scope.get("path", "").rpartition("/")[2], None)
        if fault == "silence":
            await send({"type": "http.response.start", "status": 200, "headers": []})
            while (await receive())["type"] != "http.disconnect":
                pass
        else:
            await (Response(status_code=fault) if fault else app)(scope, receive, send)

    with served(faulty) as http:
        page.goto(http.url)
        send(page, "refund")
        expect(replies(page)).to_contain_text("needs your approval")
        (run_id,) = page.evaluate("JSON.parse(sessionStorage['microcrew /']).turns.map(turn => turn.run)")
        faults.update({"answers": 500, "events": "silence", run_id: 500})
        press(page, "Approve")
        expect(replies(page).last).to_have_text("Finished.")
    assert (paid, faults) == ([5], {})


def test_a_large_picture_outlives_a_reload_and_earlier_conversations_are_listed(serve, page, store):
    with Crew(store=store) as crew:
        step(lambda *, message: Attachment(png(1300)) if message == "Draw" else message, name="draw")
    page.goto(serve(crew, identify=lambda request: request.headers.get("authorization")).url)
    sign_in(page, "ada")
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    send(page, "Draw")
    for _ in range(2):
        expect(page.locator(".reply img")).to_have_js_property("naturalWidth", 1300)
        page.reload()
    for user, listed in (("bob", []), ("ada", ["Draw"])):
        press(page, "Sign out")
        sign_in(page, user)
        expect(page.get_by_role("button", name="Send")).to_be_enabled()
        expect(page.locator("option")).to_have_text(["Earlier conversations", *listed])
        expect(replies(page)).to_have_count(0)
    page.get_by_label("Earlier conversations").select_option(label="Draw")
    expect(page.locator(".reply img")).to_have_js_property("naturalWidth", 1300)


def test_two_final_agents_streamed_markdown_and_errors_are_readable(serve, page):
    with HalfSpoken("**Bold** first", " and more.") as model:
        with Crew() as crew:
            Agent("Poet", "", "{message}", llm=model.llm)
            Agent("Critic", "", "{message}", llm=ScriptedLLM(["*Fine*", ModelError("No credit. Set llm= to another.")]))
        page.goto(serve(crew).url)
        send(page, "Go")
        expect(page.locator(".reply strong")).to_have_text("Bold")
        model.go_on.set()
        expect(page.locator(".reply h2")).to_have_text(["Poet", "Critic"])
        expect(page.locator(".reply em")).to_have_text("Fine")
        send(page, "Again")
        expect(replies(page).last).to_contain_text("Something went wrong")
        expect(replies(page).last).not_to_contain_text("llm=")


def test_the_page_asks_for_the_token_once(serve, page):
    page.goto(serve(crew_of(recall), token="sécret").url)
    sign_in(page, "wrong")
    expect(page.get_by_role("status")).to_have_text("That token was not accepted.")
    sign_in(page, "sécret")
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    page.reload()
    send(page, "hello")
    expect(replies(page)).to_have_text("hello")
    assert "cret" not in page.url


def test_the_next_user_of_a_tab_does_not_see_the_last_ones_conversation(serve, page):
    url = serve(crew_of(recall), identify=lambda request: request.cookies.get("user")).url
    for user in ("ada", "bob"):
        page.context.add_cookies([{"name": "user", "value": user, "url": url}])
        page.goto(url)
        send(page, f"I am {user}")
        expect(replies(page)).to_have_text([f"I am {user}"])


def test_text_stays_text_and_nothing_is_loaded_from_elsewhere(serve, page):
    elsewhere = serve(crew_of(recall)).url
    markup = f'<img src="{elsewhere}/a" onerror="window.ran=1"><script>window.ran=1</script>'
    answer = f"**Bold** {markup} ![x]({elsewhere}/b) [link](javascript:window.ran=1)"

    @tool(approve=True)
    def post(text: str) -> str:
        return text

    with Crew(f"</title>{markup}", llm=ScriptedLLM([call("post", text=f"{markup}\u202e"), answer])) as crew:
        Agent("<i>Helper", "", "{message}", tools=post)
    url, requested = serve(crew).url, []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(url)
    send(page, markup)
    expect(replies(page).last).to_contain_text("</script>\\u202e")
    press(page, "Approve")
    expect(page.locator(".reply strong")).to_have_text("Bold")
    page.reload()
    expect(replies(page).last).to_contain_text(markup)
    expect(page.locator(".said").first).to_have_text(markup)
    expect(page.locator("header h1")).to_have_text(crew.name)
    expect(page.locator("img, i, main script, a[href^=javascript]")).to_have_count(0)
    assert page.evaluate("window.ran") is None
    assert [address for address in requested if not address.startswith(url)] == []


def test_on_a_dark_phone_a_long_answer_fits_and_ends_in_view(serve, page):
    answer = "\n\n".join(["x" * 300, "```\n" + "code " * 60 + "\n```", *["More."] * 60, "The end."])
    page.set_viewport_size({"width": 360, "height": 640})
    page.emulate_media(color_scheme="dark")
    page.goto(serve(crew_of([answer], name="a crew with a name that is too long for a phone")).url)
    send(page, "y" * 200)
    expect(page.get_by_text("The end.", exact=True)).to_be_in_viewport()
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    expect(page.locator("body")).to_have_css("background-color", "rgb(11, 17, 32)")
    assert page.evaluate("[document.body, document.querySelector('main')].map(e => e.scrollWidth)") == [360, 360]


@pytest.mark.timeout(400)
def test_the_page_and_the_docs_work_offline_where_the_crew_is_mounted(page):
    site, requested = FastAPI(), []
    site.mount("/helper", create_app(crew_of(recall), token="secret"))
    page.on("request", lambda request: requested.append(request.url))
    with served(site) as http:
        page.goto(f"{http.url}/helper")
        sign_in(page, "secret")
        send(page, "hello")
        expect(replies(page)).to_have_text("hello")
        page.get_by_role("link", name="API").click(timeout=0)  # its script is large, and slow on a busy machine
        expect(page.get_by_text("/v1/chat/completions")).to_be_visible(timeout=300_000)
    assert [address for address in requested if not address.startswith((http.url, "data:"))] == []
