import re

import pytest


def test_the_drafter_revises_until_the_critic_accepts(example, default_model):
    no, yes = '{"comment": "Say when.", "accepted": false}', '{"comment": "Good.", "accepted": true}'
    default_model.reply = ["We close.", no, "We close at noon.", yes]
    assert example("reflection.py").endswith("Accepted after round 2:\nWe close at noon.\n")
    assert "Say when." in default_model.requests[2].prompt


@pytest.mark.model
@pytest.mark.timeout(600)
def test_the_embedded_model_writes_the_notice(example):
    assert re.search(r"ccepted after round \d:\n.*Friday", example("reflection.py", "--llm", "local"), re.DOTALL)
