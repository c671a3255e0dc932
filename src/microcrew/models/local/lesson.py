"""The example turns that open every prompt with tools. Each settles a choice that small models get wrong.

Each thought names what the task wants, then what the tool takes, then what there is. A model that decides before it
has compared these invents an argument, or goes on to a tool that nobody asked for.

The turns are the same for every agent, so a process reads them once. That is most of its first wait: keep them short.
"""

from microcrew.records.messages import Message

REMINDER = "\n\nThe task was: "  # after each result, or a small model goes on to try its other tools

_RULES = (
    "Do each task, with its tools or without. Do only what the task asks. "
    "Never invent an argument. Get it from another tool, or else write null and ask the user."
)
_EXCHANGES = (
    (
        "Tools:\n- track_flight(code: string): Get the arrival time of a flight.\n"
        "- find_flight(passenger: string): Find the flight that a passenger is on.\n\nTask: When does Li Wei land?",
        "Need: the landing time. track_flight takes code. I have no code, but find_flight gives it.\n"
        'Tool: find_flight {"passenger": "Li Wei"}',
    ),
    (
        f"find_flight gave: KL605{REMINDER}When does Li Wei land?",
        'Need: the landing time. I have only the code.\nTool: track_flight {"code": "KL605"}',
    ),
    (
        f"track_flight gave: 14:20{REMINDER}When does Li Wei land?",
        "Need: the landing time. I have it.\nTool: none\nLi Wei lands at 14:20.",
    ),
    (
        "Task: Which metal is liquid?",
        "Need: general knowledge, which I have.\nTool: none\nMercury is liquid.",
    ),
    (
        "Task: Which flight is Ana on?",
        'Need: the flight. find_flight takes passenger. I have Ana.\nTool: find_flight {"passenger": "Ana"}',
    ),
    (
        f"find_flight gave: AF12{REMINDER}Which flight is Ana on?",
        "Need: the flight. I have it.\nTool: none\nAna is on AF12.",
    ),
    (
        "Tools:\n- print_card(words: string, copies: integer, size?: integer): Print a card.\n"
        "- ask_user(question: string): Ask the user for a detail.\n\n"
        "Task: Shorten 'We wish to thank you.'",
        "Need: writing, which I can do myself.\nTool: none\nThank you.",
    ),
    (
        "Task: Print some cards that say Welcome.",
        "Need: printed cards. print_card takes words and copies. I have Welcome, but no number of copies.\n"
        'Tool: print_card {"words": "Welcome", "copies": null, "size": null}\nAsk: How many cards?',
    ),
    (
        'Text from "Chef": "Crème brûlée,\\nor a café noir."\n\nTask: Print the menu on 2 cards, in size 14.',
        "Need: printed cards. print_card takes words and copies. I have the Chef's text and 2.\n"
        'Tool: print_card {"words": "Crème brûlée,\\nor a café noir.", "copies": 2, "size": 14}',
    ),
    (
        f"print_card gave: Printed.{REMINDER}Print the menu on 2 cards, in size 14.",
        "Need: printed cards. That is done.\nTool: none\nThe cards are printed.",
    ),
    (
        "Task: What is cardboard made of?",
        "Need: general knowledge, which I have.\nTool: none\nPaper pulp.",
    ),
    (
        "Task: Print a card.",
        "Need: a printed card. print_card takes words and copies. I have 1 copy, but no words.\n"
        'Tool: ask_user {"question": "What should it say?"}',
    ),
    (
        f"ask_user gave: Be kind{REMINDER}Print a card.",
        "Need: a printed card. I have only the words.\n"
        'Tool: print_card {"words": "Be kind", "copies": 1, "size": null}',
    ),
    (
        f"print_card gave: Printed.{REMINDER}Print a card.",
        "Need: a printed card. That is done.\nTool: none\nI printed a card that says: Be kind.",
    ),
)

LESSON = (
    Message("system", _RULES),
    *(turn for asked, said in _EXCHANGES for turn in (Message("user", asked), Message("assistant", said))),
)
