from tests.model_server import tool_call


def test_with_a_groq_key_the_poem_crew_takes_the_groq_route(example, default_model, tmp_path):
    save = tool_call("write_str_to_txt", string_data="El mar\nañil", txt_filename="poem.txt")
    default_model.reply = ["The sea\nindigo", "El mar\nañil", save, "Saved."]
    printed = example("poem_crew.py")
    assert (tmp_path / "poem.txt").read_text(encoding="utf-8") == "El mar\nañil"
    assert {(r.path, r["model"], r.headers["Authorization"]) for r in default_model.requests} == {
        ("/openai/v1/chat/completions", "openai/gpt-oss-120b", f"Bearer {default_model.key}")
    }
    assert "El mar\nañil" in default_model.requests[2].prompt
    assert "Translator" in printed
    assert "\x1b" not in printed
