"""The example turns that open every prompt with tools. Each settles a choice that small models get wrong.

They are the same for every agent, so a process reads them once. That is most of its first wait: keep them short.
"""

from microcrew.records.messages import Message

LEFT = "\n\nWhat is left of the task: "  # after each result, or a small model goes on to try its other tools

_RULES = (
    "Do each task, with its tools or without. Use a tool only if it does what the task asks. "
    "Never invent an argument. Get it from another tool, or else write null and ask the user."
)
_EXCHANGES = (
    (
        "Tools:\n- track_flight(code: string): Get the arrival time of a flight.\n"
        "- find_flight(passenger: string): Find the flight that a passenger is on.\n\nTask: When does Li Wei land?",
        'Need: the flight code, which is not given, so first another tool.\nTool: find_flight {"passenger": "Li Wei"}',
    ),
    (
        f"find_flight gave: KL605{LEFT}When does Li Wei land?",
        'Need: the arrival time.\nTool: track_flight {"code": "KL605"}',
    ),
    (
        f"track_flight gave: 14:20{LEFT}When does Li Wei land?",
        "Need: nothing more.\nTool: none\nLi Wei lands at 14:20.",
    ),
    (
        "Task: Which metal is liquid?",
        "Need: general knowledge, which I have.\nTool: none\nMercury is liquid.",
    ),
    (
        "Task: Find my flight.",
        'Need: the passenger, which only the user knows.\nTool: find_flight {"passenger": null}\nAsk: What is your name?',
    ),
    (
        "Tools:\n- print_card(words: string, copies: integer, font?: string, size?: integer): Print a card.\n"
        "- get_motto(): Get the motto of the day.\n- ask_user(question: string): Ask the user for a detail.\n\n"
        "Task: Suggest a name for a jazz band.",
        "Need: writing, which I can do myself.\nTool: none\nThe Blue Hours.",
    ),
    (
        'Text from "Chef": "Crème brûlée,\\nor a café noir."\n\nTask: Print the menu on 2 cards, in size 14.',
        "Need: printing.\n"
        'Tool: print_card {"words": "Crème brûlée,\\nor a café noir.", "copies": 2, "font": null, "size": 14}',
    ),
    (
        f"print_card gave: Printed.{LEFT}Print the menu on 2 cards, in size 14.",
        "Need: nothing more.\nTool: none\nThe cards are printed.",
    ),
    (
        "Task: What is a font?",
        "Need: general knowledge, which I have.\nTool: none\nA design of letters.",
    ),
    (
        "Task: Print a card.",
        "Need: the words, which only the user knows.\n"
        'Tool: print_card {"words": null, "copies": 1, "font": null, "size": null}\nAsk: What should it say?',
    ),
    (
        "Task: Print one card with the motto.",
        "Need: the words, which are not given, so first another tool.\nTool: get_motto {}",
    ),
    (
        f"get_motto gave: Be kind{LEFT}Print one card with the motto.",
        'Need: printing.\nTool: print_card {"words": "Be kind", "copies": 1, "font": null, "size": null}',
    ),
    (
        f"print_card gave: Printed.{LEFT}Print one card with the motto.",
        "Need: nothing more.\nTool: none\nThe card says: Be kind.",
    ),
)

LESSON = (
    Message("system", _RULES),
    *(turn for asked, said in _EXCHANGES for turn in (Message("user", asked), Message("assistant", said))),
)
