"""The blog crew as a web page.

pip install ".[web,local]" streamlit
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


class Post:
    """One post, from its topic to its text."""

    def __init__(self, topic: str) -> None:
        self.topic = topic
        self.doing = "Starting…"
        self.research: list[tuple[str, str]] = []  # each entry's heading and text
        self.search_failed = False
        self.waiting_until = 0.0
        self.text = self.error = ""
        self.ended = False

    def write(self, model: str, key: str) -> None:
        try:
            llm = LLM(model or "groq:", api_key=key or None) if model or key else None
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


def as_markdown(text: str) -> str:
    """A picture would fetch an address that a web page may have dictated, and a $ would start a formula."""
    return text.replace("![", "!\u200b[").replace("$", r"\$")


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
        st.markdown(as_markdown(post.text))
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
model = st.sidebar.text_input("Model", placeholder="groq:openai/gpt-oss-120b", help="Left empty, it is the default.")
key = st.sidebar.text_input("API key", type="password", help="Left empty, the provider's usual variable is read.")
with st.form("ask"):
    topic = st.text_input("Topic", placeholder="tidal power").strip()
    wanted = st.form_submit_button("Write the post")

if wanted and not topic:
    st.warning("Type a topic first.")
elif wanted:
    post_id = st.query_params["post"] = secrets.token_urlsafe(12)
    posts()[post_id] = Post(topic)
    threading.Thread(target=posts()[post_id].write, args=(model.strip(), key), daemon=True).start()

post = posts().get(st.query_params.get("post"))
if post and post.ended:
    show(post)
elif post:
    show_progress(post)
elif "post" in st.query_params:
    st.warning("That post is gone, since the server was started again.")
