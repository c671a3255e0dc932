import openai
import pytest

from microcrew import Agent, Crew, ModelError, When
from microcrew.serve import service
from microcrew.toolkits import ask_user
from tests.model_server import ModelServer, Raw
from tests.serve.serving import Gate, Refunds, booking, crew_of, eventually, recall

both_ways = pytest.mark.parametrize("stream", [False, True])


def connect(http):
    return openai.OpenAI(base_url=f"{http.url}/v1", api_key="secret")


def user(content):
    return {"role": "user", "content": content}


def pieces(client, messages):
    chunks = client.chat.completions.create(model="any", messages=messages, stream=True)
    return [chunk.choices[0].delta.content for chunk in chunks if chunk.choices[0].delta.content]


def chat(client, messages, text, stream=False):
    """Send a message as a front end does, and add both sides to its history."""
    messages.append(user(text))
    if stream:
        reply = "".join(pieces(client, messages))
    else:
        reply = client.chat.completions.create(model="any", messages=messages).choices[0].message.content
    messages.append({"role": "assistant", "content": reply})
    return reply


def test_the_crew_is_listed_as_a_model_and_reports_its_usage(serve):
    client = connect(serve(crew_of(recall), token="secret"))
    assert [model.id for model in client.models.list()] == ["helper"]
    asked = {"model": "helper", "messages": [user("two words")], "temperature": 0}
    assert client.chat.completions.create(**asked).usage.total_tokens == 4
    *_, stop, last = client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    assert (stop.choices[0].finish_reason, last.usage.total_tokens) == ("stop", 4)


@both_ways
def test_the_history_that_a_front_end_sends_reaches_the_agents(serve, stream):
    history = [
        {"role": "system", "content": "Be brief."},
        user([{"type": "text", "text": "I am"}, {"type": "text", "text": "Ada"}]),
        {"role": "assistant", "content": [{"type": "text", "text": "Hello"}]},
    ]
    reply = chat(connect(serve(crew_of(recall))), history, [{"type": "text", "text": "Who?"}], stream)
    assert reply == "Be brief.|I am\nAda|Hello|Who?"


@both_ways
def test_questions_and_approvals_work_and_two_chats_that_read_alike_stay_apart(serve, store, stream):
    crew, booked = booking(store=store)
    client, mine, yours = connect(serve(crew)), [], []
    for history in (mine, yours):
        assert chat(client, history, "book", stream).startswith("Which city?")
    for history, city in ((mine, "Oslo"), (yours, "Rome")):
        assert chat(client, history, city, stream).startswith(f'Allow book with {{"city": "{city}"}}? (yes/no)')
    assert "refused" in chat(client, yours, "no", stream)
    assert chat(client, mine, "yes", stream) == "Booked Oslo" and booked == ["Oslo"]
    assert chat(client, mine, "thanks", stream) == "book||Oslo||Booked Oslo|Booked Oslo|thanks"


def test_an_edited_answer_is_not_taken_for_the_answer_to_a_later_question(serve):
    crew, booked = booking()
    client, history = connect(serve(crew)), []
    chat(client, history, "book")
    chat(client, history, "Oslo")
    assert chat(client, history[:2], "yes") == "book|Which city?|yes" and not booked


def test_only_the_last_agent_is_streamed_word_by_word(serve):
    with ModelServer(["b", "one two three"]) as model, Crew(llm=model.llm()) as crew:
        router = Agent("Router", "", "Pick.")
        for name in "ab":
            router >> When(name) >> Agent(name, "", "Count.")
        assert pieces(connect(serve(crew)), [user("hi")]) == ["one", " two", " three"]


@pytest.mark.parametrize(("again", "shown"), [("one two", "one two"), ("uno dos", "one\n\nuno dos")])
def test_a_stream_ends_in_the_whole_answer_even_if_the_model_starts_again(serve, again, shown):
    broken = Raw(events=[{"choices": [{"index": 0, "delta": {"content": "one"}}]}], broken=True)
    with ModelServer([broken, again]) as model, Crew(llm=model.llm()) as crew:
        Agent("Counter", "", "Count.")
        assert chat(connect(serve(crew)), [], "hi", stream=True) == shown


@both_ways
def test_a_failed_run_is_an_error_that_the_client_does_not_repeat(serve, stream):
    crew = crew_of(lambda request: ModelError("no credit"))
    with pytest.raises(openai.APIError, match="no credit"):
        chat(connect(serve(crew)), [], "hi", stream)
    assert len(crew.llm.requests) == 1


def test_what_a_crew_cannot_read_is_refused(serve):
    client = connect(serve(crew_of(recall)))
    with pytest.raises(openai.UnprocessableEntityError, match="only text"):
        chat(client, [], [{"type": "text", "text": "See"}, {"type": "image_url", "image_url": {"url": "data:,"}}])
    with pytest.raises(openai.UnprocessableEntityError, match="nothing to answer"):
        chat(client, [], "")


def test_a_client_that_leaves_a_stream_leaves_no_work_and_no_place_taken(serve, monkeypatch):
    monkeypatch.setattr(service, "MAX_RUNS", 1)
    gate = Gate()
    client = connect(serve(gate.crew))
    with client.chat.completions.create(model="any", messages=[user("go")], stream=True):
        eventually(lambda: gate.entered)
    eventually(lambda: gate.cancelled)
    gate.open = True
    assert chat(client, [], "again") == "again"


def test_the_listed_model_can_be_retrieved(serve):
    client = connect(serve(crew_of(recall, name="team/helper")))
    assert client.models.retrieve("team/helper") == client.models.list().data[0]
    with pytest.raises(openai.NotFoundError, match="team/helper"):
        client.models.retrieve("another")


@both_ways
def test_an_agent_remembers_its_calls_but_a_branch_of_the_chat_does_not_see_the_other(serve, store, stream):
    client = connect(serve(Refunds(store=store).crew))
    history = [user("earlier"), {"role": "assistant", "content": "elsewhere"}]
    chat(client, history, "refund", stream)
    branch = list(history)
    assert chat(client, history, "and?", stream) == "earlier|elsewhere|refund||Refunded.|Refunded.|and?"
    assert chat(client, branch, "or?", stream) == "earlier|elsewhere|refund|Refunded.|or?"


def test_two_chats_that_read_alike_never_get_each_others_calls(serve):
    client, chats = connect(serve(Refunds().crew)), [[], []]
    for history in chats:
        chat(client, history, "refund")
    assert [chat(client, history, "and?") for history in chats] == ["refund|Refunded.|and?"] * 2


@both_ways
@pytest.mark.parametrize(
    "chore",
    [
        "### Task:\nName this chat.\n### Chat History:\n<chat_history>\nUSER: refund\n</chat_history>",
        "### Task:\nGenerate 1-3 tags for the chat history.\nUSER: refund",
        "Provide a concise, short title for the conversation.\nUser: refund",
    ],
)
def test_a_front_ends_chore_gets_the_model_alone(serve, chore, stream):
    crew = crew_of(lambda request: f"{len(request.tools)} tools", ask_user)
    client = connect(serve(crew))
    assert chat(client, [], chore, stream) == "0 tools"
    assert chat(client, [], "### Task:\nRespond to the user query.\n<context>x</context>", stream) == "1 tools"
