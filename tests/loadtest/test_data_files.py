"""A data file gives the same requests however it was saved, or a message with the line and the cause."""

import gzip
import json

import pytest

from moeserve_loadtest.errors import BenchError
from moeserve_loadtest.settings import Dataset
from moeserve_loadtest.workloads.rows import read_rows
from moeserve_loadtest.workloads.scripts import file_scripts

EXPECTED = [("Grüße, 世界; hello", 12), ('Two\nlines, "quoted"', 1500)]
OBJECTS = [{"prompt": prompt, "output_tokens": tokens} for prompt, tokens in EXPECTED]
JSONL = "".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in OBJECTS)


def table(header="prompt|output_tokens", mark=",", between=""):
    rows = [header, '"Grüße, 世界; hello"|12', between + '"Two\nlines, ""quoted"""|1500']
    return "\n".join(rows).replace("|", mark) + "\n"


FORMS = {
    "jsonl": JSONL,
    "jsonl with blank lines": "\n" + JSONL.replace("}\n", "}\n \n"),
    "jsonl with other keys": JSONL.replace('"prompt"', '"id": 1, "Prompt"').replace(
        "output_tokens", "maxTokens"
    ),
    "array": json.dumps(OBJECTS),
    "indented array": json.dumps(OBJECTS, indent=2),
    "wrapped array": json.dumps({"version": 1, "data": OBJECTS}),
    "csv": table(),
    "semicolons": table(mark=";"),
    "tabs": table(mark="\t"),
    "spaces after commas": table(mark=", "),
    "other case": table(" PROMPT |Output Tokens"),
    "empty rows": table(between="|\n\n"),
    "title": "Prompts for the test\n\n" + table(),
    "total": table() + "Total,1512\n",
    "subtotal and average": table(mark=";", between="Subtotal:;12\n") + "AVERAGE;756,0\n",
    "total as a formula": table() + "Grand Total,=SUM(B2:B3)\n",
    "code fence": f"```csv\n{table()}```\n",
    "excel hint": "sep=;\n" + table(mark=";"),
    "spreadsheet numbers": table(mark=";").replace(";12", ";12,0").replace("1500", "1\u00a0500"),
}
SAVINGS = {
    "utf-8": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be with no bom": lambda text: text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.fixture
def read(tmp_path):
    def scripts(content, dataset=Dataset()):  # noqa: B008
        (path := tmp_path / "data.txt").write_bytes(content.encode() if isinstance(content, str) else content)
        return file_scripts(read_rows(path, print), dataset, output_len=None)

    return scripts


def requests(scripts):
    return [(turn.messages[0]["content"], turn.output_tokens) for script in scripts for turn in script.turns]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_and_encoding_gives_the_same_requests(read, form):
    for name, save in SAVINGS.items():
        assert requests(read(save(FORMS[form]))) == EXPECTED, name


def test_one_column_keeps_its_commas(read):
    assert requests(read('prompt\nWell, hello; there\n"A, b"\n')) == [
        ("Well, hello; there", 256),
        ("A, b", 256),
    ]


def test_a_total_is_left_out_with_a_note_wherever_its_label_stands(read, capsys):
    scripts = read("id,input_length,output_length\n1,10,2\n2,20,3\nTotal,30,5\n")
    assert [script.turns[0].input_tokens for script in scripts] == [10, 20]
    assert "line 4: left out" in capsys.readouterr().out


def test_a_prompt_about_totals_is_a_request(read):
    found = requests(read("topic,prompt,output_tokens\nTotal,Add these,5\n,Total the bill,6\n"))
    assert found == [("Add these", 5), ("Total the bill", 6)]


def test_half_a_surrogate_pair_is_replaced(read):
    assert requests(read('{"prompt": "cut \\ud83d"}')) == [("cut ?", 256)]


@pytest.mark.parametrize(
    "content",
    [
        "timestamp,input_length\n10,5\n11.5,5\n",
        "Timestamp;Request tokens\n10;5\n11,5;5\n",
        "timestamp_ms,input_length\n2500,5\n1000,5\n",
        "TIMESTAMP,ContextTokens\n2026-01-31 23:59:59.0000000,5\n2026-02-01T00:00:00.5Z,5\n",
    ],
)
def test_timestamps_in_their_usual_forms(read, content):
    assert [script.at for script in read(content, Dataset(self_timed=True))] == [0, 1.5]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"prompt": "a"}\n\n{"prompt": b}\n', "line 3: invalid JSON at column 12"),
        ('[{"prompt": "a"},\n', "line 1: the JSON array is never closed"),
        ('{"prompt": "a"}\n{"query": "b"}\n', "line 2: found no prompt"),
        ('{"prompt": "a"}\n7\n', "line 2: expected an object"),
        ('{"prompt": ["a"]}', "line 1: a prompt must be text"),
        ('{"messages": [{"content": "a"}]}', "line 1: a message has no role"),
        ('prompt,output_tokens\n"a\nb",1\nc,many\n', "line 4: output_tokens is 'many', not a number"),
        ("prompt;output_tokens\na;1.500\n", "line 2: output_tokens is '1.500', which is ambiguous"),
        ("prompt,output_tokens\na,0\n", "line 2: output_tokens is '0', not a whole number above 0"),
        ("prompt,output_tokens\na, b,3\n", "line 2: 3 cells under 2 headers"),
        (
            'prompt,output_tokens\na,1\n"b,2\nc,3\n',
            "line 3: a quotation mark is out of place or never closed",
        ),
        ('{"prompt": "a", "output_tokens": NaN}', "line 1: output_tokens is nan, not a number"),
        ("prompt,Prompt\na,b\n", "line 2: 'Prompt' is given twice"),
        ("name,age\na,1\n", "line 1: found no header with a prompt"),
        ("prompt\nok\ncafé\n".encode("cp1252"), "line 3: the text is not valid UTF-8"),
        (b"PK\x03\x04", "save it as CSV or JSONL"),
        ("prompt\n\n", "holds no requests"),
        ("", "holds no requests"),
    ],
)
def test_a_fault_is_named_with_its_line(read, content, message):
    with pytest.raises(BenchError) as error:
        read(content)
    assert message in str(error.value)
