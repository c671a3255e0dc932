import csv
import io
import random
from decimal import Decimal

import pytest

from microcrew import Agent, Crew, ToolError
from microcrew.testing import ScriptedLLM, call
from microcrew.toolkits import Data

CLEAN = "region,amount\nNorth,1250.50\nSouth,-40\nNorth,0.1\n"
SUMS = ["sum of amount for North: 1250.6", "sum of amount for South: -40"]


@pytest.fixture
def sheet(tmp_path):
    def save(text, encoded="utf-8", **settings):
        (tmp_path / "a.csv").write_bytes(text.encode(encoded))
        return Data(tmp_path, **settings)

    return save


def total(data, group_by=""):
    return data.aggregate_csv("a.csv", "sum", "amount", group_by).splitlines()


def test_a_file_is_described_column_by_column(sheet):
    assert sheet("region,amount,note\nNA,10,\nEU,n/a,\nNA,2.5,\n").describe_csv("a.csv").splitlines() == [
        "3 rows",
        "region: text; 2 different, such as 'NA' (2), 'EU' (1)",
        "amount: numbers; sum 12.5, mean 6.25, median 6.25, min 2.5, max 10; 1 empty",
        "note: empty",
    ]


@pytest.mark.parametrize(
    ("operation", "figure"),
    [
        ("sum", "1210.6"),
        ("mean", "403.533333333"),
        ("median", "0.1"),
        ("min", "-40"),
        ("max", "1250.5"),
        ("count", "3"),
    ],
)
def test_each_operation_gives_its_figure(sheet, operation, figure):
    assert sheet(CLEAN).aggregate_csv("a.csv", operation, "Amount") == f"{operation} of Amount: {figure}"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n"),
        "sep=;\nregion;amount\nNorth;1.250,50\nSouth;-40\n;\nNorth;0,1\n",
        "region\tamount\t\nNorth \t1\u202f250,50\t\nSouth\t−40\t\nNorth\t0,1\t\n",
        'region,amount,note\nNorth,"1,250.50","a;b\r\nc"\nSouth,(40.00)\nNorth,1E-1,""""\n',
        "region;amount\nNorth;1’250.50\nregion;amount\nSouth;40-\nNorth;.1",
    ],
)
def test_a_file_as_a_spreadsheet_saves_it_gives_the_clean_result(sheet, text):
    assert total(sheet(text), "region") == SUMS


@pytest.mark.parametrize("footer", ["Total,1210.6", "Grand total:,1210.6", ",1210.6"])
def test_titles_totals_and_notes_are_left_out_and_named(sheet, footer):
    lines = total(sheet(f"Sales 2024,\n,\n{CLEAN}{footer}\n,\nSource: shop,\n"), "region")
    assert [line.partition(":")[0] for line in lines[:3]] == [
        "Left out line 1, a note",
        "Left out line 7, a total",
        "Left out line 9, a note",
    ]
    assert lines[3:] == SUMS


@pytest.mark.parametrize("label", ["Итого", "合計", "Totalt", "Total 2024"])
def test_a_total_with_a_known_label_is_left_out(sheet, label):
    lines = total(sheet(f"city,amount\nOslo,100\nLima,250\nPune,40\n{label},390\n"))
    assert lines == [f"Left out line 5, a total: {label} 390", "sum of amount: 390"]


@pytest.mark.parametrize(
    ("rows", "lines", "without"),
    [
        ("Oslo,100 Lima,250 Pune,40 Jumla,390", [5], "390"),
        ("Jumla,390 Oslo,100 Lima,250 Pune,40", [2], "390"),
        ("a,1 b,4 Nusu,5 c,7 d,9 Nusu,16 Jumla,21", [4, 7, 8], "21"),
        ("a,10 b,20 c,30 d,5 Jumla,65", [6], "65"),
        ("a,33.33 b,33.33 c,33.33 Jumla,100.00", [5], "99.99"),
    ],
)
def test_a_total_in_any_language_is_named_with_the_figure_without_it(sheet, rows, lines, without):
    data = sheet("\n".join(["city,amount", *rows.split()]))
    *named, alternative, _ = total(data)
    assert [int(note.split()[2].rstrip(",")) for note in named] == lines
    assert alternative == f"Without such lines, the sum of amount is {without}."
    assert "Jumla" in named[-1]
    assert named[-1] in data.describe_csv("a.csv")
    assert named[-1] in data.aggregate_csv("a.csv", "count", "city")


def test_a_row_that_is_a_sum_by_chance_still_counts(sheet):
    assert total(sheet("city,amount\na,10\nb,20\nc,30\n"))[-1] == "sum of amount: 60"
    assert total(sheet("city,amount\na,10\nb,20\nc,30\nd,7\n")) == ["sum of amount: 67"]


def test_every_doubt_is_told_with_the_figure(sheet):
    assert total(sheet("firm,land,amount\nTotal,FR,$5\nAcme,fr,$1\nBest,UK,\n"), "land") == [
        "Counted line 2, though it may be a total: Total FR $5",
        "Rows left out for having no amount: 1",
        "sum of amount for FR / fr: 6 $",
        "sum of amount for UK: no values",
    ]


@pytest.mark.parametrize(
    ("text", "settings", "figure"),
    [
        ("amount;rate\n1.234;0,5\n", {}, "1234"),
        ("amount;rate\n1.234;0.5\n", {}, "1.234"),
        ("amount,rate\n1.234,5\n", {}, "1.234"),
        ("amount;rate\n1.234;5\n", {"decimal": ","}, "1234"),
        ("amount\n1,5\n2,25\n", {}, "3.75"),
        ("amount\n1\n\n2\n", {}, "3"),
    ],
)
def test_the_file_or_a_setting_settles_the_decimal_mark(sheet, text, settings, figure):
    assert total(sheet(text, **settings)) == [f"sum of amount: {figure}"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("region;amount\nNorth;1.234\n", "Line 2 has '1.234'.*decimal="),
        ('region,amount\nNorth,"1,234"\n', "Line 2 has '1,234'.*decimal="),
        ("region;amount\nNorth;1,5\nSouth;2,5\nEast;2.5\n", "Line 4 has '2.5'"),
        ('region,amount\n"Far\nNorth",1\nSouth,#DIV/0!\n', "Line 4 has '#DIV/0!'"),
        ("region,amount\nNorth,1,250.50\n", "Line 2 has more cells"),
        ("region,amount\nNorth,1\nSouth,1,2,3,4,5\nEast,2\n", "Line 3 has more cells"),
        ('region,amount\n"North,1\nSouth,2\n', "line 2 .* quotation marks"),
        ("region,amount\nNorth,5 €\nSouth,$5\n", "mixes units"),
        ("region,amount\nNorth,5%\nSouth,0.05\n", "mixes units"),
        ("amount,amount\n1,2\n", "2 columns are called"),
        ("region,cost\nNorth,2\n", "The columns are: region, cost"),
        ("North,2.5\nSouth,3\n", "row of names"),
        ("\n", "empty"),
    ],
)
def test_a_file_that_could_give_a_wrong_number_names_the_cause(sheet, text, cause):
    with pytest.raises(ToolError, match=cause):
        total(sheet(text))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named_as_the_cause_and_can_be_set(sheet, encoding):
    text = "region;amount\nSüd;2,5 €\n"
    with pytest.raises(ToolError, match="UTF-8.*`encoding`"):
        total(sheet(text, encoding))
    assert total(sheet(text, encoding, encoding=encoding), "region") == ["sum of amount for Süd: 2.5 €"]


def test_random_tables_in_any_locale_sum_exactly(sheet):
    chance = random.Random(6)
    for _ in range(200):
        group, mark = chance.choice([("", "."), (",", "."), ("'", "."), ("", ","), (".", ","), ("\xa0", ",")])
        amounts = [
            Decimal(chance.randint(-(10 ** chance.randint(1, 9)), 10**6)) / 100 for _ in range(chance.randint(1, 6))
        ]
        text = io.StringIO()
        writer = csv.writer(
            text, delimiter=chance.choice(",;\t|"), quoting=chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        )
        writer.writerow(["name", "amount"])
        for amount in amounts:
            name = "x" + "".join(chance.choices('ab ,;"\n', k=4))
            writer.writerow([name, f"{amount:,.2f}".translate({ord(","): group, ord("."): mark})])
        (line,) = total(sheet(text.getvalue()))
        assert Decimal(line.split()[-1]) == sum(amounts), text.getvalue()


def summarising(folder, text):
    (folder / "log.txt").write_text(text)

    def reply(request):
        if request.agent == "Piece summariser":
            return " ".join(word for word in request.prompt.split() if word.startswith("day"))
        if request.agent == "Summary joiner":
            return request.prompt
        last = request.messages[-1]
        return last.content if last.role == "tool" else call("summarise_file", message="log.txt")

    with Crew(verbose=False) as crew:
        llm = ScriptedLLM(reply)
        Agent("Reader", "You read.", "Summarise log.txt.", tools=Data(folder, piece_size=100), llm=llm)
    return crew, llm


def test_long_text_is_summarised_in_pieces_on_the_callers_model_and_journal(tmp_path):
    crew, llm = summarising(tmp_path, "".join(f"day{n} had {{rain}} and some wind.\n" for n in range(9)))
    result = crew.run()
    assert [node.name for node in crew.agents] == ["Reader"]
    assert '["day0 day1 day2", "day3 day4 day5", "day6 day7 day8"]' in result.output
    assert result.usage.requests == len(llm.requests) == 6
    assert crew.run(resume=result).usage.requests == 0


@pytest.mark.parametrize(("text", "cause"), [("x" * 4001, "41 pieces, over the limit of 40"), ("\n", "is empty")])
def test_text_that_cannot_be_summarised_costs_no_request_and_the_model_is_told(tmp_path, text, cause):
    crew, llm = summarising(tmp_path, text)
    assert cause in crew.run().output
    assert {request.agent for request in llm.requests} == {"Reader"}


def test_a_firm_called_total_and_last_rows_with_one_cell_count(sheet):
    assert total(sheet("firm,amount\nShell,4\nTotal,12\nBP,7\n"))[-1] == "sum of amount: 23"
    assert total(sheet("firm,amount\na,4\nb,1\nSubtotal,5\nc,7\n"))[-1] == "sum of amount: 12"
    assert sheet("company,note\nAlpha,call\nBeta,write\nGamma\nDelta\n").describe_csv("a.csv").startswith("4 rows\nc")
