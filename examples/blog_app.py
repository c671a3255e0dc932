"""The blog crew as a web page.

pip install ".[web,local,markdown]" streamlit
streamlit run examples/blog_app.py --server.address 127.0.0.1

Streamlit runs this file again at every click. So the crew works in a thread, and the page only shows how far it has
got. A post is kept, under the id in the page's address, until the server stops.
"""

import math
import secrets
import threading
import time

import streamlit as st
from blog_crew import build

from microcrew import LLM, events
from microcrew.views.pages import markdown


class Post:
    """One post, from its topic to its text."""

    def __init__(self, topic: str, model: str) -> None:
        self.topic, self.model = topic, model
        self.doing = "Starting…"
        self.research: list[tuple[str, str]] = []  # each entry's heading and text
        self.search_failed = False
        self.waiting_until = 0.0
        self.text = self.error = ""
        self.began, self.ended = time.time(), False

    def write(self, key: str) -> None:
        try:
            llm = LLM(self.model or "groq:", api_key=key or None) if self.model or key else None
            for event in build(llm, verbose=False).stream({"topic": self.topic}):
                self.follow(event)
            self.text = event.result.output
        except Exception as error:  # in a thread, nobody else would tell the reader
            self.error = str(error)
        finally:
            self.ended = True

    def follow(self, event: events.Event) -> None:
        match event:
            case events.NodeStarted(node="Researcher"):
                self.doing = "Searching the web…"
            case events.NodeStarted(node="Editor"):
                self.doing = "The editor is reading the research…"
            case events.NodeStarted(node="Writer"):
                self.doing = "Writing the post…"
            case events.ToolFinished(failed=True):
                self.search_failed = True
                self.research.append(("A search that failed", event.result))
            case events.NodeFinished(node="Researcher", status="done"):
                self.research.append(("What the researcher found", event.output))
            case events.NodeFinished(node="Editor", status="done", output=verdict):
                said = "That is enough." if verdict.sufficient else f"Search next for: {verdict.new_query}"
                self.research.append(("What the editor said", said))
            case events.Notice():  # such as that a model is being downloaded
                self.research.append(("Note", event.text))
            case events.Waiting() | events.Retrying():
                self.waiting_until = time.time() + event.seconds
                self.text = ""  # the reply starts again
            case events.TextDelta(node="Writer"):
                self.text += event.text


@st.cache_resource
def posts() -> dict[str, Post]:
    return {}


def start(topic: str, model: str, key: str) -> str:
    """The id of the post. A click for the one that is being written, such as a double click, starts no other."""
    post_id = st.session_state.get("post") or st.query_params.get("post")
    post = posts().get(post_id)
    is_fresh = post and not post.error and (not post.ended or time.time() < post.began + 3)
    if is_fresh and (post.topic, post.model) == (topic, model):
        return post_id
    # A second click can stop this script at any use of `st`, so the id is noted before anything is paid for.
    post_id = st.session_state["post"] = secrets.token_urlsafe(12)
    post = posts()[post_id] = Post(topic, model)
    threading.Thread(target=post.write, args=(key,), daemon=True).start()
    return post_id


def show(post: Post) -> None:
    st.text(f"Topic: {post.topic}")
    if post.search_failed:
        st.warning("A search failed, so the post may lack facts. The research says why.")
    if post.research:
        with st.expander("Research", expanded=not post.text):
            for heading, text in post.research:
                st.caption(heading)
                st.text(text)
    if post.error:
        st.error("The crew could not finish.")
        st.text(post.error)
    else:
        st.html(f"<article>{markdown(post.text)}</article>")  # `st.markdown` would fetch pictures, and typeset $…$.
    if post.ended and not post.error:
        st.download_button("Download the post", post.text, "post.md", "text/markdown")


@st.fragment(run_every=0.5)
def show_progress(post: Post) -> None:
    if post.ended:
        st.rerun()
    wait = math.ceil(post.waiting_until - time.time())
    st.info(f"The model's service is busy, or at its rate limit. Going on in {wait} s…" if wait > 0 else post.doing)
    show(post)


st.set_page_config(page_title="Blog crew")
st.title("Blog crew")
st.session_state.setdefault("model", st.query_params.get("model", ""))  # The address outlasts a reload.
model = st.sidebar.text_input(
    "Model", key="model", placeholder="groq:openai/gpt-oss-120b", help="Left empty, it is the default."
).strip()
if model != st.query_params.get("model", ""):
    st.query_params["model"] = model
key = st.sidebar.text_input("API key", type="password", help="Left empty, the provider's usual variable is read.")
with st.form("ask"):
    topic = st.text_input("Topic", placeholder="tidal power").strip()
    wanted = st.form_submit_button("Write the post")

if wanted and not topic:
    st.warning("Type a topic first.")
elif wanted:
    st.query_params["post"] = start(topic, model, key)

post = posts().get(st.query_params.get("post"))
if post and post.ended:
    show(post)
elif post:
    show_progress(post)
elif "post" in st.query_params:
    st.warning("That post is gone, since the server was started again.")
