"""The blog crew as a web page.

pip install ".[web,local]" streamlit
streamlit run examples/blog_app.py --server.address 127.0.0.1
"""

import streamlit as st
from blog_crew import build

from microcrew import LLM, MicrocrewError, events

st.set_page_config(page_title="Blog crew")
st.title("Blog crew")
model = st.sidebar.text_input("Model", placeholder="groq:openai/gpt-oss-120b", help="Left empty, it is the default.")
key = st.sidebar.text_input("API key", type="password", help="Left empty, the provider's usual variable is read.")

with st.form("ask"):
    topic = st.text_input("Topic", placeholder="tidal power")
    wanted = st.form_submit_button("Write the post")


def show_round(event: events.NodeFinished) -> None:
    _, number, _ = event.path
    with st.container(border=True):
        st.markdown(f"**{event.node}, round {number}** · {event.seconds:.1f} s")
        if event.node == "Researcher":
            st.text(event.output)
        else:
            st.text("The research is sufficient." if event.output.sufficient else f"Next: {event.output.new_query}")


def write_post() -> None:
    llm = LLM(model.strip() or "groq:", api_key=key) if model.strip() or key else None
    with st.spinner("Working…"):
        for event in build(llm, verbose=False).stream({"topic": topic}):
            if isinstance(event, events.NodeFinished) and event.status == "done" and len(event.path) == 3:
                show_round(event)
    # A picture in a model's Markdown would make the browser fetch an address that a web page may have dictated.
    st.markdown(event.result.output.replace("![", "!\u200b["))


if wanted and not topic.strip():
    st.warning("Type a topic first.")
elif wanted:
    try:
        write_post()
    except MicrocrewError as error:
        st.error("The crew could not finish.")
        st.text(str(error))
